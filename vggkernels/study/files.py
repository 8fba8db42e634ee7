"""Reading a file, and writing one whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vggkernels.study.errors import StudyError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StudyError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """An empty file in the folder where `path` really lies, which is gone afterwards."""
    try:
        if path.exists() and not path.is_file():
            raise StudyError(f"cannot write {path}: it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise StudyError(f"cannot write {path}: it is read-only")
        draft = Path(os.path.realpath(path)).with_name(f".vggkernels-{os.getpid()}.tmp")
        draft.touch()
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StudyError(f"cannot write {path}: {error.strerror}") from error


def require_writable(path: Path) -> None:
    """Fail now, and not after the measurements, if `write_atomically` would."""
    with _draft_beside(path):
        pass


def write_atomically(path: Path, content: bytes) -> None:
    with _draft_beside(path) as draft:
        draft.write_bytes(content)
        draft.replace(os.path.realpath(path))


def require_distinct(*paths: Path | None) -> None:
    """No output may take the place of an input, or of another output."""
    seen = set()
    for path in filter(None, paths):
        if (place := os.path.realpath(path)) in seen:
            raise StudyError(f"{path} is named twice, and would be overwritten")
        seen.add(place)

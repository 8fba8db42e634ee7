"""Reading a file, and writing one whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vggkernels.bench.errors import StudyError

PROBE_BYTES = 4096  # a full disk still takes an empty file


def read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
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
        try:
            draft.touch()
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StudyError(f"cannot write {path}: {error.strerror}") from error


def _fill(draft: Path, content: bytes) -> None:
    """Some file systems report a full disk only when the data is sent there."""
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def require_writable(path: Path) -> None:
    """Fail now, and not after the measurements, if `write_atomically` would."""
    with _draft_beside(path) as draft:
        _fill(draft, bytes(PROBE_BYTES))


def write_atomically(path: Path, content: bytes) -> None:
    with _draft_beside(path) as draft:
        if path.exists():
            shutil.copymode(path, draft)
        _fill(draft, content)
        draft.replace(os.path.realpath(path))

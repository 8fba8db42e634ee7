"""A file appears whole or not at all, if it is written under another name first."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft_beside(path: Path, content: bytes) -> Iterator[Path]:
    """A file with that content in the folder where `path` really lies. It is removed unless the caller renames it."""
    draft = Path(os.path.realpath(path)).with_name(f".vggkernels-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only when the data is sent there
        yield draft
    finally:
        draft.unlink(missing_ok=True)

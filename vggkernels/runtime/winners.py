"""The results of tuning, saved by card and version.

Each result has a file of its own, which appears whole. So processes need no lock, and none overwrites another's work.
"""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import torch

from vggkernels.runtime.drafts import draft_beside
from vggkernels.runtime.version import DIGEST


class Winner(msgspec.Struct, frozen=True):
    name: str
    microseconds: Annotated[float, msgspec.Meta(gt=0)]


_known: dict[Path, Winner] = {}


def recalled(card: str, contest: object, run: Callable[[], Winner]) -> Winner:
    """The saved winner of the `contest`, or else the one that `run` finds. Contests are told apart by their `repr`."""
    path = _folder(card) / f"{hashlib.blake2b(repr(contest).encode(), digest_size=16).hexdigest()}.json"
    if path not in _known:
        _known[path] = _read(path) or _saved(run(), path)
    return _known[path]


def _folder(card: str) -> Path:
    versions = f"{card} torch {torch.__version__} cudnn {torch.backends.cudnn.version()} {DIGEST}"
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches / "vggkernels" / re.sub(r"[^\w.]+", "-", versions)


def _read(path: Path) -> Winner | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Winner)
    except OSError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError):
        warnings.warn(f"a damaged result of tuning in {path.parent} is ignored, and timed again", stacklevel=1)
        return None


def _saved(winner: Winner, path: Path) -> Winner:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft_beside(path, msgspec.json.encode(winner)) as draft:
            draft.replace(path)
    except OSError as error:
        warnings.warn(f"the results of tuning cannot be saved in {path.parent}: {error.strerror}", stacklevel=1)
    return winner

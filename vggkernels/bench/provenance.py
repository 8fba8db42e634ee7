"""The commit that a measurement is of."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

import vggkernels as vk

CHECKOUT = Path(vk.__file__).resolve().parents[1]
MEASURED_SOURCES = ("vggkernels", "csrc", "setup.py")


def commit() -> str | None:
    """From VGGKERNELS_COMMIT, or else from the package's own checkout, with "-dirty" if its sources are edited."""
    if given := os.environ.get("VGGKERNELS_COMMIT", "").strip():
        return given
    try:
        if 'name = "vggkernels"' not in _git("show", "HEAD:pyproject.toml").splitlines():
            return None  # the package was copied to the top of another project
        edited = _git("status", "--porcelain", "--", *MEASURED_SOURCES)
        return _git("rev-parse", "--short", "HEAD") + "-dirty" * bool(edited)
    except (OSError, subprocess.CalledProcessError):
        return None


def _git(*arguments: str) -> str:
    """With its folder named, git does not search upwards, where it might find a project that installed this one."""
    git = ["git", "--no-optional-locks", "--git-dir=.git", "--work-tree=.", *arguments]
    return subprocess.check_output(git, cwd=CHECKOUT, stderr=subprocess.DEVNULL, errors="replace").strip()

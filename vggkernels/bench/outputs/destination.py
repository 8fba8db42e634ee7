"""Where results go, and the one rule for what they may replace."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from vggkernels.bench.contents import Content, Kind, content_of
from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import require_writable
from vggkernels.bench.layers import Case
from vggkernels.bench.records import Environment, read_report

PICTURE = Content(Kind.PICTURE)
PICTURE_FORMATS = ("png", "pdf", "svg", "eps", "jpg", "jpeg")
FAILED_SUFFIX = ".failed.json"

_NOT_THE_MODEL = re.compile(r"nvidia|geforce|tesla|\d+gb|hbm\w*")

Output = tuple[Path | None, Content]


def require_outputs(outputs: Iterable[Output], inputs: Iterable[Path | None] = ()) -> None:
    """Every command calls this before its work, with all that it will write. A path of None is a flag left out."""
    taken = [_identity(path) for path in inputs if path]
    for path, content in outputs:
        if path is None:
            continue
        if content == PICTURE:
            picture_format(path)
        if (identity := _identity(path)) in taken:
            raise StudyError(f"{path} is named twice, and would be overwritten")
        taken.append(identity)
        require_writable(path)
        if not _may_replace(content, stored := content_of(path)):
            raise StudyError(f"{path} holds {stored}, which this command will not replace: name another file")


def _may_replace(new: Content, stored: Content) -> bool:
    """What took a GPU or a person to make gives way only to its own kind. The host's timings give way to a GPU's."""
    if stored.kind in (Kind.OTHER, Kind.PREDICTIONS) or new == stored:
        return True
    return new.gpu and not stored.gpu and stored.kind not in (Kind.NEWER, Kind.MACHINE, Kind.LAYER_LIST)


def _identity(path: Path) -> object:
    """The same for two names of one file, through links too."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def picture_format(path: Path) -> str:
    if (name := path.suffix.lower().removeprefix(".") or "png") not in PICTURE_FORMATS:
        raise StudyError(f"cannot draw {path}: its suffix must be one of .{', .'.join(PICTURE_FORMATS)}")
    return name


def failed_path(path: Path) -> Path:
    """Where a script puts a result with a mismatch, so that the stored one stays."""
    return path.parent / (path.stem + FAILED_SUFFIX)


def require_stores(paths: Iterable[Path], content: Content, inputs: Iterable[Path | None] = ()) -> None:
    """`require_outputs` for a script's results, each of which goes to its path or to the failed one."""
    require_outputs([(each, content) for path in paths for each in (path, failed_path(path))], inputs)


def require_no_loss(path: Path, cases: Iterable[Case]) -> None:
    """A file that the user did not name is replaced only by a run that covers all its cases."""
    if content_of(path).kind not in (Kind.RUN, Kind.COMPARISON):
        return
    covered = {case.key for case in cases}
    if any(measurement.case not in covered for measurement in read_report(path).measurements):
        raise StudyError(f"{path} holds cases that this run would drop: name a file with --output")


def report_name(environment: Environment) -> str:
    """h100.json for an "NVIDIA H100 80GB HBM3", and host.json without a GPU."""
    words = re.findall(r"[a-z0-9]+", environment.device.lower()) if environment.gpu else ["host"]
    return "-".join(word for word in words if not _NOT_THE_MODEL.fullmatch(word)) + ".json"


def suite_path(folder: Path, environment: Environment, suite: str, suffix: str = ".json") -> Path:
    """Such as h100-ladder.json."""
    return folder / f"{Path(report_name(environment)).stem}-{suite}{suffix}"

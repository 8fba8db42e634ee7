"""Where a report goes, and which stored reports it may not replace."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from vggkernels.study.errors import StudyError
from vggkernels.study.files import require_writable
from vggkernels.study.layers import Case
from vggkernels.study.records import Environment, read_report

_NOT_THE_MODEL = re.compile(r"nvidia|geforce|tesla|\d+gb|hbm\w*")


def report_name(environment: Environment) -> str:
    """h100.json for an "NVIDIA H100 80GB HBM3", and host.json without a GPU."""
    words = re.findall(r"[a-z0-9]+", environment.device.lower()) if environment.gpu else ["host"]
    return "-".join(word for word in words if not _NOT_THE_MODEL.fullmatch(word)) + ".json"


def suite_paths(folder: Path, environment: Environment, suites: Iterable[str], suffix: str) -> dict[str, Path]:
    """Such as h100-ladder.json, each known to be writable."""
    card = Path(report_name(environment)).stem
    paths = {suite: folder / f"{card}-{suite}{suffix}" for suite in suites}
    for path in paths.values():
        require_writable(path)
    return paths


def _stored(path: Path) -> Environment | None:
    try:
        return read_report(path).environment
    except StudyError:
        return None


def require_destination(path: Path, environment: Environment) -> None:
    """The path must be writable, and host timings never replace a GPU's."""
    require_writable(path)
    if not environment.gpu and (stored := _stored(path)) and stored.gpu:
        raise StudyError(f"{path} holds measurements from a GPU, which a run on the host will not replace")


def require_no_measurements(path: Path) -> None:
    if _stored(path):
        raise StudyError(f"{path} holds measurements, which predictions will not replace")


def require_no_loss(path: Path, cases: Iterable[Case]) -> None:
    """A file that the user did not name is replaced only by a run that covers all its cases."""
    if not path.exists():
        return
    covered = {case.key for case in cases}
    if any(measurement.case not in covered for measurement in read_report(path).measurements):
        raise StudyError(f"{path} holds cases that this run would drop: name a file with --output")

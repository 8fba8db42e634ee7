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


def require_destination(path: Path, environment: Environment) -> None:
    """The path must be writable, and host timings never replace a GPU's."""
    require_writable(path)
    if environment.gpu:
        return
    try:
        stored = read_report(path).environment
    except StudyError:
        return
    if stored.gpu:
        raise StudyError(f"{path} holds measurements from a GPU, which a run on the host will not replace")


def require_no_loss(path: Path, cases: Iterable[Case]) -> None:
    """A file that the user did not name is replaced only by a run that covers all its cases."""
    if not path.exists():
        return
    covered = {(case.layer.name, case.batch, case.precision.name, case.layout) for case in cases}
    if any(measurement.case not in covered for measurement in read_report(path).measurements):
        raise StudyError(f"{path} holds cases that this run would drop: name a file with --output")

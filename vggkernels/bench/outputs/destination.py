"""Where results go, and the one rule for what they may replace."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import Format, read_bytes, require_writable
from vggkernels.bench.inputs.machine_file import MACHINE_FILE
from vggkernels.bench.layers import Case
from vggkernels.bench.measuring.survey import LAYER_LIST, SURVEY
from vggkernels.bench.model.predictions import PREDICTIONS
from vggkernels.bench.networks.decodes import DECODES
from vggkernels.bench.networks.learning import LEARNING
from vggkernels.bench.networks.network import NETWORK, NETWORKS
from vggkernels.bench.records import MEASUREMENTS, Environment, read_report

SEARCHED_BYTES = 2**24
HOST_DEVICE = re.compile(r" host, \d+ threads")
PICTURE_FORMATS = ("png", "pdf", "svg", "eps", "jpg", "jpeg")
FAILED_SUFFIX = ".failed.json"
_NOT_THE_MODEL = re.compile(r"nvidia|geforce|tesla|\d+gb|hbm\w*")


class Kind(Enum):
    RUN = "measurements"
    COMPARISON = "a full comparison's measurements"
    TRIALS = "measurements of trials"
    SURVEY = "a survey's measurements"
    NETWORK = "a network's measurements"
    NETWORKS = "measurements of several networks"
    LEARNING = "loss curves"
    DECODES = "measurements of decoded pictures"
    COUNTERS = "hardware counters"
    MACHINE = "a machine's constants"
    LAYER_LIST = "a list of layers"
    PREDICTIONS = "predictions"
    PICTURE = "a picture"
    OTHER = "other content"
    NEWER = "a newer release's format"


@dataclass(frozen=True)
class Content:
    kind: Kind
    gpu: bool = False  # whether it was measured on one
    csv: bool = False

    def __str__(self) -> str:
        return f"{self.kind.value}{' from a GPU' * self.gpu}{' as CSV' * self.csv}"


PICTURE = Content(Kind.PICTURE)
_KINDS: dict[Format[Any], Kind] = {
    MEASUREMENTS: Kind.RUN,
    SURVEY: Kind.SURVEY,
    NETWORK: Kind.NETWORK,
    NETWORKS: Kind.NETWORKS,
    LEARNING: Kind.LEARNING,
    DECODES: Kind.DECODES,
    MACHINE_FILE: Kind.MACHINE,
    LAYER_LIST: Kind.LAYER_LIST,
    PREDICTIONS: Kind.PREDICTIONS,
}

Output = tuple[Path | None, Content]


def content_of(path: Path) -> Content:
    """What a file holds is told from its content, since its name is the user's choice."""
    if not path.is_file():
        return Content(Kind.OTHER)
    # All that tells our files apart is ASCII, which survives this in every encoding that an editor saves.
    text = read_bytes(path, SEARCHED_BYTES).decode("ascii", "ignore").replace("\0", "")
    return _document(text) or _table(text) or Content(Kind.OTHER)


def _document(text: str) -> Content | None:
    """Members are searched for, not parsed, so that a cut-off or badly merged file is still known for what it is."""

    def members(name: str, value: str) -> list[str]:
        return re.findall(rf'"{name}"\s*:\s*{value}', text)

    if not (names := members("format", r'"(vggkernels-[\w-]+)"')):
        return None
    kind, known = next(((_KINDS[each], each.version) for each in _KINDS if each.name == names[0]), (Kind.NEWER, 0))
    if any(float(version) > known for version in members("version", r'"?(\d+(?:\.\d+)?)')):
        return Content(Kind.NEWER)
    if kind is Kind.RUN and members("contender", '"trial"'):
        kind = Kind.TRIALS
    elif kind is Kind.RUN and members("ceilings", "{"):
        kind = Kind.COMPARISON
    return Content(kind, gpu=bool(members("gpu", "true")))


def _table(text: str) -> Content | None:
    """A spreadsheet may have saved the file again with another delimiter."""
    lines = text.splitlines()
    if not lines or not (delimiter := re.search("[,;\t]", lines[0])):
        return None
    reader = csv.DictReader(lines, delimiter=delimiter[0], restval="")
    try:
        columns = set(reader.fieldnames or ())
        if {"Trial", "gpu__time_duration.sum"} <= columns:
            return Content(Kind.COUNTERS, gpu=True, csv=True)
        if {"burst_us", "peak_bytes"} <= columns:  # the host has no figure for peak memory
            return Content(Kind.NETWORK, gpu=any(row["peak_bytes"] for row in reader), csv=True)
        if {"device", "contender", "time_us"} <= columns:
            rows = list(reader)
            kind = Kind.TRIALS if any(row["contender"] == "trial" for row in rows) else Kind.RUN
            return Content(kind, gpu=not all(HOST_DEVICE.search(row["device"]) for row in rows), csv=True)
    except csv.Error:
        pass  # a cell is longer than any that we write
    return None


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

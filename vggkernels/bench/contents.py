"""What a file holds, told from its content, since its name is the user's choice."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from vggkernels.bench.files import read_bytes
from vggkernels.bench.inputs.machine_file import MACHINE_FILE
from vggkernels.bench.measuring.survey import LAYER_LIST, SURVEY
from vggkernels.bench.model.predictions import PREDICTIONS_FORMAT, PREDICTIONS_VERSION
from vggkernels.bench.networks.network import NETWORK, NETWORKS
from vggkernels.bench.records import MEASUREMENTS
from vggkernels.study import counters

SEARCHED_BYTES = 2**24
HOST_DEVICE = re.compile(r" host, \d+ threads")


class Kind(Enum):
    RUN = "measurements"
    COMPARISON = "a full comparison's measurements"
    TRIALS = "measurements of trials"
    SURVEY = "a survey's measurements"
    NETWORK = "a network's measurements"
    NETWORKS = "measurements of several networks"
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


_FORMATS = {
    MEASUREMENTS.name: (Kind.RUN, MEASUREMENTS.version),
    SURVEY.name: (Kind.SURVEY, SURVEY.version),
    NETWORK.name: (Kind.NETWORK, NETWORK.version),
    NETWORKS.name: (Kind.NETWORKS, NETWORKS.version),
    MACHINE_FILE.name: (Kind.MACHINE, MACHINE_FILE.version),
    LAYER_LIST.name: (Kind.LAYER_LIST, LAYER_LIST.version),
    PREDICTIONS_FORMAT: (Kind.PREDICTIONS, PREDICTIONS_VERSION),
}


def content_of(path: Path) -> Content:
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
    kind, known = _FORMATS.get(names[0], (Kind.NEWER, 0))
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
        if {counters.TRIAL, counters.TIME} <= columns:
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

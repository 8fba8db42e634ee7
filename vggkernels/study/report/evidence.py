"""One card's stored measurements."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from vggkernels.bench.errors import StudyError
from vggkernels.bench.measuring.survey import SURVEY, Survey
from vggkernels.bench.networks.decodes import DECODES, Decodes
from vggkernels.bench.networks.learning import LEARNING, Learning
from vggkernels.bench.networks.network import NETWORKS, Networks
from vggkernels.bench.outputs.destination import Content, Kind, content_of
from vggkernels.bench.records import Measurement, Report, read_report
from vggkernels.study.counters import Counters, label, read_counters
from vggkernels.study.suites import CHOSEN, RIVAL

CONVS = ("Conv1", "Conv2")


class NotMeasured(Exception):
    """The message says what to run."""


@dataclass(frozen=True)
class Evidence:
    folder: Path
    card: str = "h100"
    _reports: dict[str, Report] = field(default_factory=dict)
    _counters: dict[str, dict[str, Counters]] = field(default_factory=dict)

    def _path(self, suffix: str, command: str, kind: Kind) -> Path:
        """Anything else under the file's name, such as predictions or the host's timings, counts as nothing."""
        path = self.folder / f"{self.card}{suffix}"
        stored = content_of(path)
        if stored.kind is Kind.NEWER:
            raise StudyError(f"{path} holds {stored}: upgrade vggkernels")
        if stored != Content(kind, gpu=True, csv=path.suffix == ".csv"):
            raise NotMeasured(f"Not measured: `python perf/{command}` on an {self.card.upper()} writes `{path.name}`.")
        return path

    def _report(self, suffix: str, command: str, kind: Kind) -> Report:
        if suffix not in self._reports:
            self._reports[suffix] = read_report(self._path(suffix, command, kind))
        return self._reports[suffix]

    def comparison(self) -> Report:
        return self._report(".json", "compare.py", Kind.COMPARISON)

    def trials(self, suite: str) -> Report:
        return self._report(f"-{suite}.json", f"trials.py --suite {suite}", Kind.TRIALS)

    def survey(self) -> Survey:
        return SURVEY.read(self._path("-layers.json", "layers.py", Kind.SURVEY))

    def networks(self) -> Networks:
        return NETWORKS.read(self._path("-networks.json", "networks.py", Kind.NETWORKS))

    def learning(self) -> Learning:
        return LEARNING.read(self._path("-learning.json", "learning.py", Kind.LEARNING))

    def fp8(self) -> Report:
        return self._report("-fp8.json", "fp8.py", Kind.RUN)

    def decodes(self) -> Decodes:
        return DECODES.read(self._path("-decodes.json", "decodes.py", Kind.DECODES))

    def counters(self, suite: str, row: Measurement) -> Counters:
        if suite not in self._counters:
            path = self._path(f"-{suite}.csv", f"counters.py --suite {suite}", Kind.COUNTERS)
            self._counters[suite] = read_counters(path)
        if (name := label(*row.case, row.step)) not in self._counters[suite]:
            raise NotMeasured(f"Not measured: there are no counters for {name}.")
        return self._counters[suite][name]

    def rung(self, layer: str, step: str, batch: int = 1, precision: str | None = None) -> Measurement:
        for row in self.trials("ladder").measurements:
            if (row.layer, row.step, row.batch) == (layer, step, batch) and precision in (None, row.precision):
                return row
        raise NotMeasured(f"Not measured: the ladder has no step '{step}' for {layer} at batch {batch}.")

    def predicted(self) -> list[Measurement]:
        """The validation's trials, without the rivals: those serve only to judge the choice of plan."""
        return [row for row in self.trials("validation").measurements if row.prediction and row.step != RIVAL]

    def times(self) -> list[tuple[Measurement, float, float]]:
        """Each with its measured and its predicted value."""
        return [(row, row.time.median_us, row.prediction.time_us) for row in self.predicted() if row.prediction]

    def dram_reads(self) -> list[tuple[Measurement, float, float]]:
        return [
            (row, self.counters("validation", row).dram_read, row.prediction.dram_read_bytes)
            for row in self.predicted()
            if row.prediction
        ]

    def regrets(self, suite: str) -> dict[Measurement, float]:
        """How much slower each chosen plan is than the fastest that was tried."""
        rows = self.trials(suite).measurements
        return {
            chosen: chosen.time.median_us / min(row.time.median_us for row in rows if row.case == chosen.case) - 1
            for chosen in rows
            if chosen.step == CHOSEN
        }


def median_error(points: list[tuple[Measurement, float, float]]) -> float:
    return statistics.median(abs(predicted / measured - 1) for _, measured, predicted in points)

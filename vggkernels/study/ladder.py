"""The optimisation ladder: from the study's kernel to ours, changing one thing at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from vggkernels.bench.layers import Case, Layer, channels_last
from vggkernels.bench.measuring.trials import VENDOR, Trial
from vggkernels.bench.outputs import text
from vggkernels.bench.records import Measurement, Prediction, Report
from vggkernels.planner import selection
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, ceil_div
from vggkernels.planner.sm80 import mma
from vggkernels.planner.study.cost import work_items
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.planner.study.product import ProductPlan

STUDY, FULL_GRID, PRODUCTS = "the study's launch", "a grid that fills the chip", "accumulated matrix products"
SWITCHES = {
    "vectors": "vector loads",
    "shared_weights": "weights in shared memory",
    "taps_inside": "taps inside the channel loop",
    "zero_line": "a line of zeros, no branch",
}
TENSOR_CORES = {"tf32": "tensor cores by mma.sync", "fp16": "16-bit operands"}
HOPPER = "the Hopper kernel"


def ladder(layer: Layer, batch: int, machine: Machine) -> Iterator[Trial]:
    """The steps that apply to the layer and that the machine can run, and the vendor in each precision."""
    case = channels_last(layer, batch)
    yield Trial(case, STUDY, StudyLaunch())
    yield Trial(case, FULL_GRID, _filling_launch(case, machine))
    plan = ProductPlan()
    yield Trial(case, PRODUCTS, plan)
    for switch, step in SWITCHES.items():
        if layer.is_conv or switch in ("vectors", "shared_weights"):  # a linear layer has one tap and no border
            plan = replace(plan, **{switch: True})
            yield Trial(case, step, plan)
    yield Trial(case, VENDOR, None)
    for precision, step in TENSOR_CORES.items():
        case = channels_last(layer, batch, precision)
        if fastest := selection.fastest_of(mma.KERNEL, case.problem, machine):
            yield Trial(case, step, fastest)
            yield Trial(case, VENDOR, None)
    if machine.hopper:
        yield Trial(case, HOPPER, selection.choose(case.problem, machine))


def _filling_launch(case: Case, machine: Machine) -> StudyLaunch:
    """Smaller blocks, and then lower tiles, until every multiprocessor has a few blocks or neither can shrink."""
    launch, kernel = StudyLaunch(), case.layer.study_kernel or ""
    while ceil_div(work_items(kernel, launch, case.problem), launch.block) < 3 * machine.multiprocessors:
        if launch.block > WARP:
            launch = replace(launch, block=launch.block // 2)
        elif kernel == "Conv2" and launch.ty > 1:
            launch = replace(launch, ty=launch.ty // 2)
        else:
            break
    return launch


class Rung(NamedTuple):
    step: str
    precision: str
    prediction: Prediction | None
    measured: Measurement | None = None
    vendor_us: float | None = None

    @property
    def time_us(self) -> float:
        """Measured if it was, and otherwise modelled."""
        return self.measured.time.median_us if self.measured else getattr(self.prediction, "time_us", 0.0)


Ladders = dict[tuple[str, int], list[Rung]]  # by layer and batch


def measured_ladders(report: Report) -> Ladders:
    ladders: Ladders = {}
    for row in report.of("trial"):
        vendor = report.vendor_for(row)
        rung = Rung(row.step or "", row.precision, row.prediction, row, vendor.time.median_us if vendor else None)
        ladders.setdefault((row.layer, row.batch), []).append(rung)
    return ladders


def modelled_ladders(trials: Iterable[Trial], machine: Machine) -> Ladders:
    ladders: Ladders = {}
    for trial in trials:
        if prediction := trial.prediction(machine):
            case = trial.case
            rung = Rung(trial.step, case.precision.name, prediction)
            ladders.setdefault((case.layer.name, case.batch), []).append(rung)
    return ladders


def ladder_table(rungs: Sequence[Rung]) -> list[list[str]]:
    """With its header. The gain is over the step before."""
    measured = ["Time (us)", "Of vendor", "Error", "Check"] if rungs[0].measured else []
    rows = [["Step", "Precision", "Modelled bottleneck", "Modelled (us)", "Gain", *measured]]
    for before, rung in zip([None, *rungs], rungs, strict=False):
        model = rung.prediction
        row = [rung.step, rung.precision]
        row += [model.bottleneck, text.microseconds(model.time_us)] if model else [text.ABSENT] * 2
        row.append(text.ratio(before and before.time_us / rung.time_us, "x"))
        if rung.measured:
            row += [text.microseconds(rung.time_us), text.ratio(rung.vendor_us and rung.vendor_us / rung.time_us, "x")]
            row += [text.error(rung.measured.error.norm), "ok" if rung.measured.passed else "FAIL"]
        rows.append(row)
    return rows

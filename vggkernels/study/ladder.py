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
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.sm80 import mma
from vggkernels.planner.study.cost import work_items
from vggkernels.planner.study.hopper import HopperPlan
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.planner.study.product import ProductPlan
from vggkernels.planner.study.winograd import WinogradPlan
from vggkernels.study import steps


def ladder(layer: Layer, batch: int, machine: Machine) -> Iterator[Trial]:
    """The steps that apply to the layer and that the machine can run, and the vendor in each precision."""
    case = channels_last(layer, batch)
    if layer.study_kernel:
        yield Trial(case, steps.STUDY, StudyLaunch())
        yield Trial(case, steps.FULL_GRID, _filling_launch(case, machine))
    if layer.groups == 1 and _in_vectors(case, layer.inputs):
        yield from _products(case)
    yield Trial(case, VENDOR, None)
    for precision, step in steps.TENSOR_CORES.items():
        case = channels_last(layer, batch, precision)
        if fastest := selection.fastest_of(mma.KERNEL, case.problem, machine):
            yield Trial(case, step, fastest)
            yield Trial(case, VENDOR, None)
    if not machine.hopper:
        return
    if _like_vgg(layer) and _in_vectors(case, layer.inputs, layer.outputs):
        for option, step in steps.HOPPER_STEPS.items():
            yield Trial(case, step, HopperPlan.of(option, case.problem, machine))
    yield Trial(case, steps.TUNED, selection.choose(case.problem, machine))


def _like_vgg(layer: Layer) -> bool:
    return layer.is_conv and layer.study_kernel is not None


def _in_vectors(case: Case, *channels: int) -> bool:
    return all(count * case.precision.dtype.itemsize % VECTOR_BYTES == 0 for count in channels)


def _products(case: Case) -> Iterator[Trial]:
    """A linear layer has one tap and no border, so it lacks the steps that concern those."""
    plan = ProductPlan(register_tiles=False)
    yield Trial(case, steps.COALESCED, plan)
    for switch, step in steps.SWITCHES.items():
        if case.layer.is_conv or step not in (steps.TAPS_INSIDE, steps.ZERO_LINE):
            plan = replace(plan, **{switch: True})
            yield Trial(case, step, plan)
    if _like_vgg(case.layer):
        yield Trial(case, steps.WINOGRAD, WinogradPlan())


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


def foundations(rungs: Sequence[Rung]) -> dict[str, Rung | None]:
    """For each step, the rung that it builds on."""
    found: dict[str, Rung | None] = {}
    last = None
    for rung in rungs:
        found[rung.step] = last
        if rung.step not in steps.SIDE_STEPS:
            last = rung
    return found


def ladder_table(rungs: Sequence[Rung]) -> list[list[str]]:
    """With its header. A step's gain is over the one that it builds on."""
    measured = ["Time (us)", "Of vendor", "Error", "Check"] if rungs[0].measured else []
    rows = [["Step", "Source", "Precision", "Modelled bottleneck", "Modelled (us)", "Gain", *measured]]
    for rung, before in zip(rungs, foundations(rungs).values(), strict=True):
        model = rung.prediction
        row = [rung.step, steps.SOURCES[rung.step].path, rung.precision]
        row += [model.bottleneck, text.microseconds(model.time_us)] if model else [text.ABSENT] * 2
        row.append(text.ratio(before and before.time_us / rung.time_us, "x"))
        if rung.measured:
            row += [text.microseconds(rung.time_us), text.ratio(rung.vendor_us and rung.vendor_us / rung.time_us, "x")]
            row += [text.error(rung.measured.error.norm), "ok" if rung.measured.passed else "FAIL"]
        rows.append(row)
    return rows

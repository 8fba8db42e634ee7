"""Convolutions of real networks, of any rank and transposed too, checked and raced against cuDNN."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

import vggkernels as vk
from vggkernels import runtime
from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import Format
from vggkernels.bench.layers import PRECISIONS
from vggkernels.bench.measuring import checking, hardware, switches
from vggkernels.bench.measuring.measure import counted, today
from vggkernels.bench.measuring.memory import allocating
from vggkernels.bench.outputs import text
from vggkernels.bench.records import Environment, Error, Timing
from vggkernels.planner.arguments import dense
from vggkernels.runtime import timing

ALGORITHMS = 10  # that cuDNN tries: PyTorch's default


class Mode(NamedTuple):
    precision: str
    channels_last: bool
    gradients: bool


MODES = {
    "bf16 NHWC, forward": Mode("bf16", True, False),
    "tf32 NCHW, forward": Mode("tf32", False, False),
    "bf16 NHWC, forward and both gradients": Mode("bf16", True, True),
}


@dataclass(frozen=True)
class RealLayer:
    name: str
    batch: int
    inputs: int
    outputs: int
    size: list[int]
    filter: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int = 1
    output_padding: list[int] | None = None  # of a transposed layer

    def __post_init__(self) -> None:
        if not 1 <= len(self.size) <= 3:
            raise ValueError("size must have one to three sides")
        if min(self.batch, self.inputs, self.outputs, self.groups) < 1:
            raise ValueError("batch, inputs, outputs and groups must be positive")

    @property
    def transposed(self) -> bool:
        return self.output_padding is not None

    def function(self, library: Any) -> Callable[[Tensor, Tensor], Tensor]:
        names = ["stride", "padding", "dilation", "groups", *["output_padding"] * self.transposed]
        convolve = getattr(library, f"conv{'_transpose' * self.transposed}{len(self.size)}d")
        return partial(convolve, **{name: getattr(self, name) for name in names})

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the input, the weight and the output."""
        first, second = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        shapes = [(self.batch, self.inputs, *self.size), (first, second // self.groups, *self.filter)]
        try:
            output = self.function(torch.nn.functional)(*(torch.empty(shape, device="meta") for shape in shapes))
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError) as error:
            raise StudyError(f"the layer {self.name!r} is no convolution: {error}") from error
        return [*shapes, tuple(output.shape)]


@dataclass(frozen=True)
class LayerList:
    layers: list[RealLayer]


@dataclass(frozen=True)
class Duel:
    layer: RealLayer
    mode: str
    kernels: list[str]
    ours: Timing
    vendor: Timing
    errors: list[Error]  # of the output, or of each gradient
    error_limit: float

    @property
    def speedup(self) -> float:
        return self.vendor.median_us / self.ours.median_us

    @property
    def passed(self) -> bool:
        return all(error.within(self.error_limit) for error in self.errors)


@dataclass(frozen=True)
class Survey:
    date: str
    environment: Environment
    duels: list[Duel]


LAYER_LIST = Format("vggkernels-layer-list", 1, "layer list", LayerList)
SURVEY = Format("vggkernels-survey", 1, "survey", Survey)


def survey(layers: Sequence[RealLayer], device: torch.device, progress: Callable[[str], None]) -> Survey:
    for layer in layers:
        layer.shapes()
    torch.manual_seed(0)
    duels = []
    for position, (mode, layer) in counted(list(product(MODES, layers))):
        progress(f"{position} {layer.name}: {mode}")
        precision = PRECISIONS[MODES[mode].precision]
        with (
            allocating(f"the layer {layer.name!r}"),
            switches.computing_in(precision),
            switches.autotuning(True, ALGORITHMS),
        ):
            duels.append(_duel(layer, mode, device))
    return Survey(today(), hardware.environment(device), duels)


def _duel(layer: RealLayer, name: str, device: torch.device) -> Duel:
    mode, precision = MODES[name], PRECISIONS[MODES[name].precision]
    ours, vendor = (partial(_step, layer.function(library)) for library in (vk, torch.nn.functional))
    sets = _operand_sets(layer, mode, device)
    with runtime.recording() as plans:
        results = ours(*sets[0])
    with switches.autotuning(False):
        exact = vendor(*(operand.double() for operand in sets[0]))
    errors = list(map(checking.error_of, results, exact))
    timer: Any = timing.GraphTimer if device.type == "cuda" else timing.wall_timer
    times = timing.race({step: timer(step, sets) for step in (ours, vendor)})
    return Duel(layer, name, list(map(str, plans)), times[ours], times[vendor], errors, precision.error_limit)


def _step(convolve: Callable[..., Tensor], x: Tensor, w: Tensor, upstream: Tensor | None = None) -> Sequence[Tensor]:
    if upstream is None:
        return [convolve(x, w)]
    operands = [operand.detach().requires_grad_() for operand in (x, w)]
    return torch.autograd.grad(convolve(*operands), operands, upstream)


def _operand_sets(layer: RealLayer, mode: Mode, device: torch.device) -> list[tuple[Tensor, ...]]:
    shapes, dtype, count = layer.shapes(), PRECISIONS[mode.precision].dtype, 1
    if device.type == "cuda":
        traffic = sum(map(math.prod, shapes)) * dtype.itemsize
        count = timing.sets_for_cold_cache(traffic, hardware.card(device).l2_bytes)
    operands = [dense(shape, len(layer.size), mode.channels_last) for shape in shapes[: 2 + mode.gradients]]
    return [
        tuple(torch.empty_strided(*operand[:2], dtype=dtype, device=device).normal_() for operand in operands)
        for _ in range(count)
    ]


Table = list[list[str]]  # the header first


def by_mode(survey: Survey) -> dict[str, list[Duel]]:
    modes = dict.fromkeys(duel.mode for duel in survey.duels)
    return {mode: [duel for duel in survey.duels if duel.mode == mode] for mode in modes}


def summary(survey: Survey) -> Table:
    rows = [["Speed-up over cuDNN", "Layers", "Geometric mean", "Worst", "Median", "Best", "Lost"]]
    for mode, duels in by_mode(survey).items():
        ratios = [duel.speedup for duel in duels]
        figures = (figure(ratios) for figure in (statistics.geometric_mean, min, statistics.median, max))
        rows.append([mode, str(len(ratios)), *map(text.ratio, figures), str(sum(ratio < 1 for ratio in ratios))])
    return rows


def each_layer(survey: Survey) -> Table:
    """The layer with the worst loss comes first."""
    modes = by_mode(survey)
    layers = sorted(zip(*modes.values(), strict=True), key=lambda duels: min(duel.speedup for duel in duels))
    return [
        ["Layer", "Shape", *modes],
        *([duels[0].layer.name, _shape(duels[0].layer), *map(_result, duels)] for duels in layers),
    ]


def terminal_text(survey: Survey) -> str:
    return "\n".join([*text.columns(each_layer(survey), 2), "", *text.columns(summary(survey), 1)])


def _result(duel: Duel) -> str:
    return f"{text.ratio(duel.speedup)} ({text.microseconds(duel.ours.median_us)} µs)"


def _shape(layer: RealLayer) -> str:
    def sides(values: list[int]) -> str:
        return "×".join(map(str, values))

    notes = [f"{layer.batch} of {sides(layer.size)}", f"{layer.inputs} → {layer.outputs}", sides(layer.filter)]
    notes += [f"{name} {sides(steps)}" for name in ("stride", "dilation") if max(steps := getattr(layer, name)) > 1]
    return ", ".join(notes + [f"{layer.groups} groups"] * (layer.groups > 1) + ["transposed"] * layer.transposed)

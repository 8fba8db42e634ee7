"""Convolutions of real networks, of any rank and transposed too, checked and raced against cuDNN."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import msgspec
import torch
from torch import Tensor

import vggkernels as vk
from vggkernels import runtime
from vggkernels.bench.files import Format, Members, require_members
from vggkernels.bench.inputs.layer_text import PAIRS
from vggkernels.bench.layers import PRECISIONS, Case, Layer, spelled
from vggkernels.bench.measuring import checking, hardware, switches
from vggkernels.bench.measuring.measure import counted, today
from vggkernels.bench.measuring.memory import allocating
from vggkernels.bench.outputs import text
from vggkernels.bench.records import Environment, Error
from vggkernels.runtime import timing
from vggkernels.runtime.timing import Timing

ALGORITHMS = 10  # that cuDNN tries: PyTorch's default
MODES = {  # the precision, the layout, and whether the gradients are computed
    "bf16 NHWC, forward": ("bf16", "NHWC", False),
    "tf32 NCHW, forward": ("tf32", "NCHW", False),
    "bf16 NHWC, forward and both gradients": ("bf16", "NHWC", True),
}

Table = list[list[str]]  # the header first


@dataclass(frozen=True)
class LayerList:
    layers: list[Layer]

    def __post_init__(self) -> None:
        for layer in self.layers:
            _shapes(layer)


def _without_defaults(members: Members) -> Members:
    """A listed layer spells out its geometry, since the defaults suit only two axes."""
    for index, layer in enumerate(msgspec.convert(members.get("layers", []), list)):
        require_members(layer, ("batch", *PAIRS), f"$.layers[{index}]")
    return members


@dataclass(frozen=True)
class Race:
    layer: Layer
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


class Survey(msgspec.Struct, frozen=True):
    date: str
    environment: Environment
    races: list[Race] = msgspec.field(name="duels")


LAYER_LIST = Format("vggkernels-layer-list", 1, "layer list", LayerList, _without_defaults)
SURVEY = Format("vggkernels-survey", 1, "survey", Survey)


def survey(layers: Sequence[Layer], device: torch.device, progress: Callable[[str], None]) -> Survey:
    torch.manual_seed(0)
    races = []
    for position, (mode, layer) in counted(list(product(MODES, layers))):
        progress(f"{position} {layer.name}: {mode}")
        precision, layout, _ = MODES[mode]
        case = Case(layer, layer.batch or 1, PRECISIONS[precision], layout)
        with allocating(case), switches.computing_in(case.precision), switches.autotuning(True, ALGORITHMS):
            races.append(_race(case, mode, device))
    return Survey(today(), hardware.environment(device), races)


def _race(case: Case, mode: str, device: torch.device) -> Race:
    ours, vendor = (partial(_step, case.layer.operator(library)) for library in (vk, torch.nn.functional))
    sets = _operand_sets(case, MODES[mode][2], device)
    with runtime.recording() as plans:
        results = ours(*sets[0])
    with switches.autotuning(False):
        exact = vendor(*(operand.double() for operand in sets[0]))
    errors = list(map(checking.error_of, results, exact))
    timer: Any = timing.GraphTimer if device.type == "cuda" else timing.wall_timer
    times = timing.race({step: timer(step, sets) for step in (ours, vendor)})
    return Race(case.layer, mode, list(map(str, plans)), times[ours], times[vendor], errors, case.precision.error_limit)


def _step(convolve: Callable[..., Tensor], x: Tensor, w: Tensor, upstream: Tensor | None = None) -> Sequence[Tensor]:
    if upstream is None:
        return [convolve(x, w)]
    operands = [operand.detach().requires_grad_() for operand in (x, w)]
    return torch.autograd.grad(convolve(*operands), operands, upstream)


def _shapes(layer: Layer) -> list[tuple[int, ...]]:
    """The shapes of the input, the weight and the output. PyTorch judges whether they make a convolution."""
    try:
        if not (layer.batch and layer.inputs and layer.outputs and layer.groups and 1 <= len(layer.pixels) <= 3):
            raise ValueError("batch, inputs, outputs and groups must be positive, and size has one to three sides")
        shapes = [(layer.batch, layer.inputs, *layer.pixels), layer.weight_shape]
        output = layer.operator(torch.nn.functional)(*(torch.empty(shape, device="meta") for shape in shapes))
    except (RuntimeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise ValueError(f"the layer {layer.name!r} is no convolution: {error}") from error
    return [*shapes, tuple(output.shape)]


def _operand_sets(case: Case, gradients: bool, device: torch.device) -> list[tuple[Tensor, ...]]:
    shapes, dtype = _shapes(case.layer), case.precision.dtype
    empty = partial(torch.empty_strided, dtype=dtype, device=device)
    count = hardware.operand_sets(sum(map(math.prod, shapes)) * dtype.itemsize, device)
    return [tuple(empty(each, case.strides(each)).normal_() for each in shapes[: 2 + gradients]) for _ in range(count)]


def by_mode(survey: Survey) -> dict[str, list[Race]]:
    modes = dict.fromkeys(race.mode for race in survey.races)
    return {mode: [race for race in survey.races if race.mode == mode] for mode in modes}


def summary(survey: Survey) -> Table:
    rows = [["Speed-up over cuDNN", "Layers", "Geometric mean", "Worst", "Median", "Best", "Lost"]]
    for mode, races in by_mode(survey).items():
        ratios = [race.speedup for race in races]
        figures = (figure(ratios) for figure in (statistics.geometric_mean, min, statistics.median, max))
        rows.append([mode, str(len(ratios)), *map(text.ratio, figures), str(sum(ratio < 1 for ratio in ratios))])
    return rows


def each_layer(survey: Survey) -> Table:
    """The layer with the worst loss comes first."""
    modes = by_mode(survey)
    layers = sorted(zip(*modes.values(), strict=True), key=lambda races: min(race.speedup for race in races))
    return [
        ["Layer", "Shape", *modes],
        *([races[0].layer.name, _shape(races[0].layer), *map(_result, races)] for races in layers),
    ]


def terminal_text(survey: Survey) -> str:
    return "\n".join([*text.columns(each_layer(survey), 2), "", *text.columns(summary(survey), 1)])


def _result(race: Race) -> str:
    return f"{text.ratio(race.speedup)} ({text.microseconds(race.ours.median_us)} µs)"


def _shape(layer: Layer) -> str:
    notes = [f"{layer.batch} of {spelled(layer.pixels)}", f"{layer.inputs} → {layer.outputs}", spelled(layer.filter)]
    notes += [f"{name} {spelled(steps)}" for name in ("stride", "dilation") if max(steps := getattr(layer, name)) > 1]
    notes += [f"{layer.groups} groups"] * (layer.groups > 1) + ["transposed"] * layer.transposed
    return ", ".join(notes).replace("x", "×")

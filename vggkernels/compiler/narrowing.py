"""Which layers multiply in a narrower type than their tensors have: fp16 in place of TF32, or FP8 on request."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from vggkernels.compiler import costs, policy
from vggkernels.compiler.calls import operation
from vggkernels.compiler.chains import differs_by_image
from vggkernels.compiler.facts import facts
from vggkernels.compiler.layer_patterns import LAYERS
from vggkernels.compiler.layer_step import EARLIER_FRAMES, LayerStep
from vggkernels.compiler.matches import Match, Term
from vggkernels.compiler.narrow_step import NarrowStep
from vggkernels.compiler.region import ABSENT, Wired
from vggkernels.ops.norm_pass import NormPass, Operands
from vggkernels.planner.problem import VECTOR_BYTES, Dtype
from vggkernels.planner.simt.norm import OverGroups

FP8 = "fp8"
TRAINS = "it needs gradients"
# These never make a value larger, and leaky ReLU does not if its slope is at most 1.
SHRINKING = (None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh", "tanh")
ZEROING = ("relu", "relu6", "hardswish")  # in a copy, a guard cannot tell their zeros from tiny values


class Narrowing(NamedTuple):
    norm: Match
    dtype: Dtype
    normalises: bool  # as in `NarrowStep`


def choose(
    graph: Graph, regions: Sequence[Sequence[Match]], changed: Collection[Node], precision: str | None
) -> dict[Match, Narrowing]:
    """Where FP8 was asked for, each other layer's step is told why it has none."""
    chosen, inner = dict[Match, Narrowing](), _before_layers(graph)
    for region in regions:
        norms = {match.writes[0]: match for match in region if isinstance(match.step, NormPass)}
        trains = any(match.trains for match in region)
        for match in region:
            if not isinstance(step := match.step, LayerStep):
                continue
            norm = norms.get(match.reads[0])
            why = TRAINS if trains else _obstacle(match, step, norm)
            last = "" if match.nodes[0] in inner else "it is the last layer"
            dtypes = () if why else _dtypes(match, step, precision == FP8 and not last)
            if norm and (
                found := next(filter(None, (_if_faster(match, norm, each, changed) for each in dtypes)), None)
            ):
                chosen[match] = found
            if precision == FP8 and not (match in chosen and chosen[match].dtype is Dtype.float8_e4m3fn):
                match.step = replace(step, why_not_fp8=why or last or "FP8 would be no faster")
    return chosen


def rewired(steps: Sequence[Wired], matches: Sequence[Match], chosen: Mapping[Match, Narrowing]) -> list[Wired]:
    """Each narrow layer also reads its norm's operands, and may take that step's place."""
    wiring = dict(zip(matches, steps, strict=True))
    for match in filter(chosen.__contains__, matches):
        (norm, dtype, normalises), layer = chosen[match], wiring[match]
        source = wiring.pop(norm) if normalises else wiring[norm]
        own = {each.name: getattr(layer.step, each.name) for each in fields(layer.step)}
        own["parts"] = (*source.step.parts, *own["parts"]) if normalises else own["parts"]
        step = NarrowStep(
            **own, dtype=dtype, norm=source.step, normalises=normalises, layer_operands=len(layer.operands)
        )
        x, neighbour = (source if normalises else layer).reads[0], layer.reads[len(layer.operands) :]
        of_norm = source.operands[1:] if normalises else (ABSENT, *source.operands[2:4])
        wiring[match] = layer._replace(step=step, reads=(x, *layer.operands[1:], *of_norm, *neighbour))
    return list(wiring.values())


def _before_layers(graph: Graph) -> set[Node]:
    """The nodes on which some layer depends."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or operation(node) in LAYERS:
            found.update(node.all_input_nodes)
    return found


def _obstacle(match: Match, step: LayerStep, norm: Match | None) -> str:
    if not (norm and _bounds(norm)) or step.upsamples:
        return "no norm bounds its input"
    layer, x = step.layer, facts(match.reads[0])
    dense = layer.rank and layer.groups == 1 and not layer.transposed and x.shape[1] % VECTOR_BYTES == 0
    if not dense or x.dtype is torch.float64:
        return f"it is no dense convolution of a multiple of {VECTOR_BYTES} channels, in 16 or 32 bits"
    if step.epilogue.keep or step.epilogue.activation == "prelu":
        return "it has a second output or a PReLU"
    return ""


def _bounds(norm: Match) -> bool:
    """Whether its vectors alone bound each channel of its output."""
    step, own = norm.step, Operands(*norm.reads)
    assert isinstance(step, NormPass)
    by_image = any(each and differs_by_image(Term("mul", each), own.x) for each in (own.scale, own.bias))
    shrinks = step.activation in SHRINKING and abs(step.numbers[2]) <= 1
    return bool(step.norm) and shrinks and not (own.residual or by_image)


def _dtypes(match: Match, step: LayerStep, fp8: bool) -> list[Dtype]:
    result = facts(match.nodes[0])
    return [Dtype.float8_e4m3fn] * fp8 + [Dtype.float16] * (
        result.dtype is torch.float32 and _in_tf32(step, result.device)
    )


def _in_tf32(step: LayerStep, device: torch.device) -> bool:
    return bool(step.layer.tf32) and device.type == "cuda"


def _if_faster(match: Match, norm: Match, dtype: Dtype, changed: Collection[Node]) -> Narrowing | None:
    assert isinstance(norm.step, NormPass)
    value, cached = match.reads[0], bool(match.reads[EARLIER_FRAMES:])
    alone = set(match.nodes).issuperset(value.users) and value not in match.reads[1:] and not cached
    normalises = alone and isinstance(norm.step.norm, OverGroups)
    if dtype is Dtype.float16 and not normalises and norm.step.activation in ZEROING:
        return None
    machine, guarded = policy.machine_for(facts(value).device), dtype is Dtype.float16 or cached
    faster = policy.takes_everything() or (
        machine and machine.hopper and costs.narrows_faster(match, changed, dtype, normalises, guarded, machine)
    )
    return Narrowing(norm, dtype, normalises) if faster else None

"""Turn each step's terms into a scale and a bias. This runs on every call, so all alike share their launches."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts
from vggkernels.compiler.matches import Match, Term
from vggkernels.ops.distance import real_of

Folded = tuple[Node | None, Node | None]  # the scale and the bias
_SHIFTS = {"add": operator.add, "sub": operator.sub}


class _Kind(NamedTuple):
    terms: tuple[tuple[str, float | None, float], ...]  # with None in place of each vector
    real: torch.dtype
    device: torch.device
    needs: tuple[bool, ...]
    outputs: Any  # one fold is one node of autograd, which would give zeros to the vectors of an unused head


class _Batch(NamedTuple):
    kind: _Kind
    anchor: Node
    members: list[Match]


def fold_terms(
    graph: Graph, regions: Sequence[Sequence[Match]], effects: Effects, fused: Collection[Node]
) -> dict[Match, Folded]:
    """Steps with the same kinds of terms are folded together, before the first region that has one."""
    batches: list[_Batch] = []
    for region in regions:
        here = effects.position[region[0].anchor]
        for match in (match for match in region if match.terms):
            kind = _kind_of(match, effects)
            for batch in reversed(batches):
                start = effects.position[batch.anchor]
                ready = batch.kind == kind and all(effects.position[each] < start for each in match.folded)
                if ready and effects.quiet(start, here, match.folded, fused):
                    batch.members.append(match)
                    break
            else:
                batches.append(_Batch(kind, region[0].anchor, [match]))
    return {match: pair for batch in batches for match, pair in zip(batch.members, _emit(graph, batch), strict=True)}


def has_scale(terms: Sequence[Term]) -> bool:
    return any(term.name not in _SHIFTS and isinstance(term.operand, Node) for term in terms)


def has_bias(terms: Sequence[Term]) -> bool:
    return any(term.name in _SHIFTS for term in terms)


def _kind_of(match: Match, effects: Effects) -> _Kind:
    terms = tuple((name, None if isinstance(each, Node) else each, epsilon) for name, each, epsilon in match.terms)
    needs, result = tuple(facts(vector).requires_grad for vector in match.folded), facts(match.writes[0])
    return _Kind(terms, real_of(result.dtype), result.device, needs, any(needs) and match.outputs(effects))


def _emit(graph: Graph, batch: _Batch) -> list[Folded]:
    kind, anchor, members = batch
    columns = [list(column) for column in zip(*(match.folded for match in members), strict=True)]
    with graph.inserting_before(anchor):
        call = graph.call_function(fold, (kind.terms, kind.real, *columns))
        scales, biases = (
            [
                graph.call_function(operator.getitem, (call, side * len(members) + at))
                if has(members[0].terms)
                else None
                for at in range(len(members))
            ]
            for side, has in enumerate((has_scale, has_bias))
        )
    return list(zip(scales, biases, strict=True))


def fold(terms: Sequence[tuple[str, float | None, float]], real: torch.dtype, *columns: Sequence[Tensor]) -> list[Any]:
    """All the scales, then all the biases, or Nones. A factor that is a number is left to the step's alpha."""
    vectors = [each if each.dim() == 1 else each.reshape(-1) for column in columns for each in column]
    table = torch.cat(vectors).to(real).view(len(columns), -1)
    rows = iter(table)
    scale: Any = None
    bias: Any = None
    for name, number, epsilon in terms:
        operand: Any = next(rows) if number is None else number
        if name in _SHIFTS:
            operand = operand if number is None or bias is not None else table.new_full(table.shape[1:], number)
            bias = (operand if name == "add" else -operand) if bias is None else _SHIFTS[name](bias, operand)
            continue
        factor = operand if name == "mul" else operand.reciprocal() if name == "div" else (operand + epsilon).rsqrt()
        if number is None:
            scale = factor if scale is None else scale * factor
        bias = None if bias is None else bias * factor
    sizes = [vector.shape[0] for vector in vectors[: len(columns[0])]]
    return [
        each for row in (scale, bias) for each in ([None] * len(sizes) if row is None else row.split_with_sizes(sizes))
    ]

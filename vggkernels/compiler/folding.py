"""Turn BatchNorms into a scale and a bias. This runs on every call, so it takes few launches however many there are."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts
from vggkernels.compiler.matches import Match
from vggkernels.ops.distance import real_of

Vectors = Sequence[Tensor]


class _Batch(NamedTuple):
    kind: tuple[Any, ...]  # the epsilon and the dtype come first
    anchor: Node
    vectors: dict[Match, list[Any]]


def fold_norms(
    graph: Graph, regions: Sequence[Sequence[Match]], effects: Effects, fused: Collection[Node]
) -> dict[Match, tuple[Node, Node]]:
    """Each layer's scale and bias. BatchNorms of one kind are folded together, before the first region that has one."""
    batches: list[_Batch] = []
    for region in sorted(regions, key=lambda region: effects.position[region[0].anchor]):
        here = effects.position[region[0].anchor]
        for match in (match for match in region if match.norm):
            vectors = [*map(match.norm.get, ("running_mean", "running_var", "weight", "bias")), match.reads[2]]
            needs, result = tuple(vector and facts(vector).requires_grad for vector in vectors), facts(match.nodes[0])
            # One fold is one node of autograd, which would give zeros to the vectors of an unused head.
            kind = (
                match.norm["eps"],
                real_of(result.dtype),
                result.device,
                needs,
                any(needs) and match.outputs(effects),
            )
            tensors = list(filter(None, vectors))
            for batch in reversed(batches):
                start = effects.position[batch.anchor]
                ready = batch.kind == kind and all(effects.position[each] < start for each in tensors)
                if ready and effects.quiet(start, here, tensors, fused):
                    batch.vectors[match] = vectors
                    break
            else:
                batches.append(_Batch(kind, region[0].anchor, {match: vectors}))
    folded: dict[Match, tuple[Node, Node]] = {}
    for kind, anchor, members in batches:
        columns = [list(filter(None, column)) for column in zip(*members.values(), strict=True)]
        with graph.inserting_before(anchor):
            call = graph.call_function(fold, (*kind[:2], *columns))
            items = [graph.call_function(operator.getitem, (call, index)) for index in range(2 * len(members))]
        folded |= {match: (items[at], items[at + len(members)]) for at, match in enumerate(members)}
    return folded


def fold(
    epsilon: float,
    real: torch.dtype,
    means: Vectors,
    variances: Vectors,
    gains: Vectors,
    shifts: Vectors,
    biases: Vectors,
) -> tuple[Tensor, ...]:
    """All the scales, then all the biases. `biases` are the layers' own; the last three may each be empty."""
    kinds = (means, variances, gains, shifts, biases)
    rows = iter(torch.cat([vector for kind in kinds for vector in kind]).to(real).view(sum(map(bool, kinds)), -1))
    mean, variance, gain, shift, bias = (next(rows) if kind else None for kind in kinds)
    assert mean is not None
    assert variance is not None
    scale = (variance + epsilon).rsqrt()
    if gain is not None:
        scale = scale * gain
    excess = mean if bias is None else mean - bias
    offset = -excess * scale if shift is None else torch.addcmul(shift, excess, scale, value=-1)
    sizes = [vector.shape[0] for vector in means]
    return *scale.split_with_sizes(sizes), *offset.split_with_sizes(sizes)

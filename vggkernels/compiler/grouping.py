"""Gather matches into regions. A region runs where its first match stood, so the others move up to there."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import torch.distributed
from torch.fx import Node

from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.matches import Match
from vggkernels.ops.passes import Pass

# A region hands over all its gradients at once. DistributedDataParallel sends buckets of this size meanwhile.
BUCKET_BYTES = 25 << 20


def group(matches: Sequence[Match], effects: Effects) -> list[list[Match]]:
    """Each match joins as many as it may of the regions that it reads from. Regions and their matches are in order."""
    fused = {node for match in matches for node in match.nodes}
    makers = {node: match for match in matches for node in match.results}
    regions: dict[Match, list[Match]] = {}
    # A region is one node of autograd, so it must not join what one backward pass would run and another would not.
    outputs = {match: match.outputs(effects) for match in matches}
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()

    def place(match: Match) -> int:
        return effects.position[match.anchor]

    def may_run_with(match: Match, region: list[Match]) -> bool:
        start = place(region[0])
        for operand in match.operands:
            maker = makers.get(operand)
            if maker in region:
                lent = isinstance(maker.step, LayerStep) and maker.step.lends_pool
                if lent or effects.watched(operand) or operand in match.folded or _is_cast(operand, maker, match):
                    return False
            elif (place(regions[maker][0]) if maker else effects.position[operand]) >= start:
                return False
        return effects.quiet(start, place(match), match.operands, fused)

    for match in sorted(matches, key=place):
        sources = {id(regions[makers[node]]): regions[makers[node]] for node in match.operands if node in makers}
        choices = (choice for count in range(len(sources), 0, -1) for choice in combinations(sources.values(), count))
        regions[match] = [match]
        for choice in choices:
            merged = sorted([match, *(member for region in choice for member in region)], key=place)
            moved = merged if len(choice) > 1 else [match]
            full = distributed and _trained_bytes(merged) > BUCKET_BYTES
            apart = len({outputs[member] for member in merged} - {None}) > 1
            if not (full or apart) and all(may_run_with(member, merged) for member in moved):
                regions.update(dict.fromkeys(merged, merged))
                break
    return [region for match, region in regions.items() if region[0] is match]


def _is_cast(operand: Node, maker: Match, reader: Match) -> bool:
    """Whether autocast changes its dtype on the way, which PyTorch does between regions. A pass writes its input's."""
    written = facts(maker.reads[0] if isinstance(maker.step, Pass) else operand).dtype
    return isinstance(reader.step, LayerStep) and written != facts(reader.nodes[0]).dtype


def _trained_bytes(region: Sequence[Match]) -> int:
    trained = (match for match in region if isinstance(match.step, LayerStep) and facts(match.nodes[0]).requires_grad)
    weights = map(facts, {match.reads[1] for match in trained})
    return sum(each.bytes for each in weights if each.requires_grad)

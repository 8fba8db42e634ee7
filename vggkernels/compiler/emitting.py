"""Put a region's call in the graph, after the casts and the folded terms that it reads."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from vggkernels import runtime
from vggkernels.compiler import upsampling
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known, revise
from vggkernels.compiler.folding import Folded, fold_terms
from vggkernels.compiler.hoisting import hoist_counters
from vggkernels.compiler.layer_step import LayerStep, pooled_from
from vggkernels.compiler.matches import Match
from vggkernels.compiler.narrowing import Narrowing, rewired
from vggkernels.compiler.region import ABSENT, Region, Step, Wired
from vggkernels.ops.distance import real_of
from vggkernels.ops.layer import is_channels_last
from vggkernels.ops.norm_pass import NormPass, Operands
from vggkernels.ops.passes import Pass
from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.simt.norm import OverGroups

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
MOMENTS = Operands._fields.index("moments")


def emit(
    graph: Graph, regions: Sequence[Sequence[Match]], effects: Effects, wrap: Wrap, narrowed: Mapping[Match, Narrowing]
) -> None:
    """`wrap` is applied to the functions that launch our kernels."""
    fused = {node for region in regions for match in region for node in match.nodes}
    replacements: dict[Node, Node] = {}
    for match in (match for region in regions for match in region if isinstance(match.step, Pass)):
        narrow = facts(match.writes[0])._replace(dtype=facts(match.reads[0]).dtype, sure_dtype=True)
        revise(match.writes[0], narrow)  # under autocast
    folded = fold_terms(graph, regions, effects, fused)
    for region in regions:
        # A match may read what is no input of its nodes: a neighbour, or the whole of a split tensor.
        others = (match for other in regions if other is not region for match in other)
        wanted = {node for match in others for node in (*match.reads, match.neighbour)}
        # A region saves all its inputs for the backward pass, even those that PyTorch would not.
        saves = any(match.trains for match in region)
        operands = {node for match in region for node in match.operands if saves}
        fleeting = {node for node in operands if effects.overwritten(node, region[0].anchor, fused)}
        hoist_counters(graph, effects, region[0].anchor, region[-1].anchor)
        with graph.inserting_before(region[0].anchor):
            replacements |= _Emitter(graph, region, wrap, narrowed).results(fleeting, folded, wanted)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for node in reversed(graph.nodes):
        if node in fused:
            graph.erase_node(node)


class _Emitter:
    def __init__(self, graph: Graph, matches: Sequence[Match], wrap: Wrap, narrowed: Mapping[Match, Narrowing]) -> None:
        self.graph, self.matches, self.wrap, self.narrowed = graph, matches, wrap, narrowed
        self.casts: dict[tuple[Node, torch.dtype], Node] = {}
        self.steady: set[Node] = set()  # new nodes whose shapes and strides never change
        self.masters = _masters(matches)

    def results(self, fleeting: set[Node], folded: Mapping[Match, Folded], wanted: set[Any]) -> dict[Node, Node]:
        """What stands in for each result that is read outside the region. `fleeting` inputs are copied."""
        self.steady.update(node for match in self.matches for node in folded.get(match, ()) if node)
        made = {node for match in self.matches for node in match.results}
        reads = [self._operands(match, folded.get(match)) + self._neighbour(match, made) for match in self.matches]
        inputs = list(dict.fromkeys(node for each in reads for node in each if node and node not in made))
        slots: dict[Any, int] = {None: ABSENT} | {node: slot for slot, node in enumerate(inputs)}
        steps: list[Wired] = []
        for match, operands in zip(self.matches, reads, strict=True):
            start = steps[-1].writes.stop if steps else len(inputs)
            writes = range(start, start + len(match.writes))
            steps.append(
                _with_moments(
                    Wired(self._step(match), tuple(map(slots.__getitem__, operands)), writes, match.home, match.trains),
                    steps,
                )
            )
            slots |= {node: start + index for index, node in enumerate(match.writes) if node}

        inner = {node for match in self.matches for node in match.nodes}
        leaving = [
            node
            for match in self.matches
            for node in match.results
            if node in wanted or not inner.issuperset(node.users)
        ]
        lent = [(match, wired.writes) for match, wired in zip(self.matches, steps, strict=True) if _lends_pool(match)]
        outputs = sorted({*map(slots.__getitem__, leaving), *(slot for _, writes in lent for slot in writes)})
        masters = defaultdict(list)
        for weight, dtype in self.masters.items():
            masters[dtype].append(slots[weight])
        varying = [slot for slot, node in enumerate(inputs) if not self._is_steady(node)]
        region = Region(rewired(steps, self.matches, self.narrowed), outputs, varying, masters, runtime.is_tuning())
        passed = tuple(self.graph.call_method("clone", (node,)) if node in fleeting else node for node in inputs)
        call = self.graph.call_function(self.wrap(region.call), (self.graph.call_function(_boxed, passed),))
        items = {slot: self.graph.call_function(operator.getitem, (call, index)) for index, slot in enumerate(outputs)}
        results = {node: items[slots[node]] for node in leaving}
        for match, (pooled, kept, mask) in lent:
            operands_of_pool = (items[kept], items[pooled], items[mask])
            results[match.writes[0]] = self.graph.call_function(self.wrap(pooled_from), operands_of_pool)
        return results

    def _neighbour(self, match: Match, made: set[Node]) -> list[Node]:
        """It only shows where the buffer lies, so it must not tie this region to another in autograd's graph."""
        node = match.neighbour
        if node and node not in made and facts(node).requires_grad:
            return [self.graph.call_method("detach", (node,))]
        return [node] if node else []

    def _step(self, match: Match) -> Step:
        if not isinstance(match.step, LayerStep) or match.reads[1] not in self.masters:
            return match.step
        weight = facts(match.reads[1])
        return replace(match.step, master_channels_last=is_channels_last(weight.shape, weight.strides))

    def _is_steady(self, node: Node) -> bool:
        return node in self.steady or (node.op == "placeholder" and facts(node).fixed)

    def _operands(self, match: Match, folded: Folded | None) -> list[Any]:
        """In the dtypes that the kernel takes. These are the casts that autocast would make."""
        if isinstance(match.step, Pass):
            return [*match.reads[:2], *folded, *match.reads[4:]] if folded else match.reads
        if not isinstance(match.step, LayerStep):
            first, second, weights = match.reads
            return [first, second, self._cast(weights, real_of(facts(first).dtype))]
        x, weight, bias, _, residual, slopes, *earlier_frames = match.reads
        dtype = facts(match.nodes[0]).dtype
        if weight not in self.masters:
            weight = self._spread(weight, dtype) if match.step.upsamples else self._cast(weight, dtype)
        narrow = not folded and all(facts(each).dtype == dtype for each in (bias, slopes) if each)
        vectors = dtype if narrow else real_of(dtype)
        scale, bias = folded or (None, self._cast(bias, vectors))
        return [self._cast(x, dtype), weight, bias, scale, residual, self._cast(slopes, vectors), *earlier_frames]

    def _spread(self, weight: Node, dtype: torch.dtype) -> Node:
        return self.graph.call_method("to", (self.graph.call_function(upsampling.spread, (weight,)), dtype))

    def _cast(self, node: Any, dtype: torch.dtype) -> Any:
        if not known(node) or (facts(node).dtype == dtype and facts(node).sure_dtype):
            return node
        if (node, dtype) not in self.casts:
            self.casts[node, dtype] = self.graph.call_method("to", (node, dtype))
            if self._is_steady(node):
                self.steady.add(self.casts[node, dtype])
        return self.casts[node, dtype]


def _masters(matches: Sequence[Match]) -> dict[Node, torch.dtype]:
    """The float32 inputs that the region reads only as weights, all in the same 16 bits."""
    uses: dict[Node, set[Any]] = defaultdict(set)
    for match in matches:
        layer = isinstance(match.step, LayerStep) and not match.step.upsamples
        for place, node in enumerate((*match.reads, *match.writes)):
            uses[node].add(facts(match.nodes[0]).dtype if layer and place == 1 else None)
    narrow = (node for node, dtypes in uses.items() if dtypes in ({torch.float16}, {torch.bfloat16}))
    floats = (node for node in narrow if facts(node).dtype is torch.float32 and facts(node).sure_dtype)
    return {node: uses[node].pop() for node in floats if facts(node).bytes < MAX_COUNT}


def _boxed(*inputs: Any) -> list[Any]:
    return list(inputs)


def _with_moments(wired: Wired, earlier: list[Wired]) -> Wired:
    """A GroupNorm asks the layer that writes its input for the moments, if that layer is in its region."""
    if isinstance(wired.step, NormPass) and isinstance(wired.step.norm, OverGroups):
        for index, maker in enumerate(earlier):
            plain = isinstance(maker.step, LayerStep) and not (
                maker.step.epilogue.pool or maker.step.epilogue.activation
            )
            if plain and maker.writes[0] == wired.reads[0]:
                earlier[index] = maker._replace(step=replace(maker.step, leaves_moments=True))
                return wired._replace(reads=(*wired.reads[:MOMENTS], maker.writes[-1], *wired.reads[MOMENTS + 1 :]))
    return wired


def _lends_pool(match: Match) -> bool:
    return isinstance(match.step, LayerStep) and match.step.lends_pool

"""Put a region's call in the graph, after the casts and folded BatchNorms that it reads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from vggkernels.compiler import upsampling
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known, revise
from vggkernels.compiler.folding import fold_norms
from vggkernels.compiler.layer_step import LayerStep, pooled_from
from vggkernels.compiler.matches import Match
from vggkernels.compiler.region import ABSENT, Region, Wired
from vggkernels.ops.distance import real_of
from vggkernels.ops.norm import NormStep

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def emit(graph: Graph, regions: Sequence[Sequence[Match]], effects: Effects, wrap: Wrap) -> None:
    """`wrap` is applied to the functions that launch our kernels."""
    fused = {node for region in regions for match in region for node in match.nodes}
    replacements: dict[Node, Node] = {}
    for norm in (match for region in regions for match in region if isinstance(match.step, NormStep)):
        revise(norm.writes[0], facts(norm.writes[0])._replace(dtype=facts(norm.reads[0]).dtype))  # under autocast
    folded = fold_norms(graph, regions, effects, fused)
    for region in regions:
        # A region saves all its inputs for the backward pass, even those that PyTorch would not.
        saves = any(facts(node).requires_grad for match in region for node in match.results)
        operands = {node for match in region for node in match.operands if saves}
        fleeting = {node for node in operands if effects.overwritten(node, region[0].anchor, fused)}
        with graph.inserting_before(region[0].anchor):
            replacements |= _Emitter(graph, region, wrap).results(fleeting, folded)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for node in reversed(graph.nodes):
        if node in fused:
            graph.erase_node(node)


class _Emitter:
    def __init__(self, graph: Graph, matches: Sequence[Match], wrap: Wrap) -> None:
        self.graph, self.matches, self.wrap = graph, matches, wrap
        self.casts: dict[tuple[Node, torch.dtype], Node] = {}
        self.steady: set[Node] = set()  # new nodes whose shapes and strides never change

    def results(self, fleeting: set[Node], folded: Mapping[Match, tuple[Node, Node]]) -> dict[Node, Node]:
        """What stands in for each result that is read outside the region. `fleeting` inputs are copied."""
        self.steady.update(node for match in self.matches for node in folded.get(match, ()))
        reads = [self._operands(match, folded.get(match)) for match in self.matches]
        made = {node for match in self.matches for node in match.results}
        inputs = list(dict.fromkeys(node for each in reads for node in each if node and node not in made))
        slots: dict[Any, int] = {None: ABSENT} | {node: slot for slot, node in enumerate(inputs)}
        steps: list[Wired] = []
        for match, operands in zip(self.matches, reads, strict=True):
            start = steps[-1].writes.stop if steps else len(inputs)
            steps.append(
                Wired(match.step, tuple(map(slots.__getitem__, operands)), range(start, start + len(match.writes)))
            )
            slots |= {node: start + index for index, node in enumerate(match.writes) if node}

        inner = {node for match in self.matches for node in match.nodes}
        leaving = [node for match in self.matches for node in match.results if not inner.issuperset(node.users)]
        lent = [(match, wired.writes) for match, wired in zip(self.matches, steps, strict=True) if _lends_pool(match)]
        outputs = sorted({*map(slots.__getitem__, leaving), *(slot for _, writes in lent for slot in writes)})
        region = Region(steps, outputs, [slot for slot, node in enumerate(inputs) if not self._is_steady(node)])
        passed = tuple(self.graph.call_method("clone", (node,)) if node in fleeting else node for node in inputs)
        call = self.graph.call_function(self.wrap(region.call), passed)
        items = {slot: self.graph.call_function(operator.getitem, (call, index)) for index, slot in enumerate(outputs)}
        results = {node: items[slots[node]] for node in leaving}
        for match, (pooled, kept, mask) in lent:
            operands_of_pool = (items[kept], items[pooled], items[mask])
            results[match.writes[0]] = self.graph.call_function(self.wrap(pooled_from), operands_of_pool)
        return results

    def _is_steady(self, node: Node) -> bool:
        return node in self.steady or (node.op == "placeholder" and facts(node).fixed)

    def _operands(self, match: Match, folded: tuple[Node, Node] | None) -> list[Any]:
        """In the dtypes that the kernel takes. These are the casts that autocast would make."""
        if isinstance(match.step, NormStep):
            x, *affine = match.reads
            dtype = facts(x).dtype
            common = dtype if all(facts(each).dtype == dtype for each in affine if each) else real_of(dtype)
            return [x, *(self._cast(each, common) for each in affine)]
        if not isinstance(match.step, LayerStep):
            first, second, weights = match.reads
            return [first, second, self._cast(weights, real_of(facts(first).dtype))]
        x, weight, bias, _, residual, slopes = match.reads
        if upsampling.PART in match.step.parts:
            weight = self._spread(weight, facts(x).dtype)
        dtype, alpha = facts(match.nodes[0]).dtype, match.step.alpha
        narrow = not folded and alpha == 1 and all(facts(each).dtype == dtype for each in (bias, slopes) if each)
        vectors = dtype if narrow else real_of(dtype)
        scale, bias = folded or (None, self._cast(bias, vectors))
        if bias and alpha != 1:
            bias = self.graph.call_function(operator.mul, (bias, alpha))
        return [self._cast(x, dtype), self._cast(weight, dtype), bias, scale, residual, self._cast(slopes, vectors)]

    def _spread(self, weight: Node, dtype: torch.dtype) -> Node:
        return self.graph.call_method("to", (self.graph.call_function(upsampling.spread, (weight,)), dtype))

    def _cast(self, node: Any, dtype: torch.dtype) -> Any:
        if not known(node) or (facts(node).dtype == dtype and facts(node).sure_dtype):
            return node
        if (node, dtype) not in self.casts:
            self.casts[node, dtype] = cast = self.graph.call_method("to", (node, dtype))
            if self._is_steady(node):
                self.steady.add(cast)
        return self.casts[node, dtype]


def _lends_pool(match: Match) -> bool:
    return isinstance(match.step, LayerStep) and match.step.lends_pool

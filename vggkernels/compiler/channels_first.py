"""Move the channels back to dimension 1 where a model has them last, as ConvNeXt has around its linear layers.

An operation gets a twin that works on the moved view, and its readers get the twin's result moved back. A move and
its reverse then cancel, so the patterns see one chain of operations on images.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from vggkernels.compiler import over_channels
from vggkernels.compiler.calls import arguments, cast_source, is_number, operation
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import Facts, facts, known, revise
from vggkernels.compiler.views import ELEMENTWISE, permutation
from vggkernels.planner.arguments import Shape


def move_channels_first(graph: Graph, effects: Effects, spared: Collection[Node]) -> dict[Node, Node]:
    """Returns each twin with the node that it has replaced. The `spared` nodes get none."""
    mover = _Mover(graph)
    for node in list(graph.nodes):
        if known(node) and 3 <= len(facts(node).shape) <= 5 and effects.pure(node):
            if len(node.users) > 1 and effects.watched(node):  # its gradient would miss the readers that got a twin
                continue
            with graph.inserting_before(node):
                mover.visit(node, node in spared)
    for move in reversed([node for node in graph.nodes if node in mover.first]):
        if not move.users:
            graph.erase_node(move)
    return mover.twins


def _to_first(dims: int) -> Shape:
    return 0, dims - 1, *range(1, dims - 1)


def _to_last(dims: int) -> Shape:
    return 0, *range(2, dims), 1


class _Mover:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.first: dict[Node, Node] = {}  # of a view that has the channels last, the tensor that has them second
        self.twins: dict[Node, Node] = {}

    def visit(self, node: Node, spared: bool) -> None:
        dims, moved = len(facts(node).shape), permutation(node)
        source: Any = node.args[0] if moved else None
        if moved == _to_first(dims) and self.first.get(source) in self.twins:
            self._replace(node, self.first[source])
        elif moved == _to_last(dims):
            self.first[node] = source
        elif not spared and math.prod(facts(node).shape[1:-1]) > 1 and (twin := self._twin(node)):
            twin.meta = dict(node.meta)
            revise(twin, facts(node).permuted(_to_first(dims)))
            self.twins[twin] = node
            back = self._view(facts(node), torch.movedim, twin, 1, -1)
            self.first[back] = twin
            self._replace(node, back)

    def _replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def _view(self, of_result: Facts, function: Any, *given: Any) -> Node:
        view = self.graph.call_function(function, given)
        revise(view, of_result)
        return view

    def _moved(self, node: Node) -> Node:
        of_result = facts(node).permuted(_to_first(len(facts(node).shape)))
        return self.first.get(node) or self._view(of_result, torch.movedim, node, -1, 1)

    def _spread(self, node: Node, rank: int) -> Node:
        """With a dimension of size 1 added for each axis of the image."""
        own, ones = facts(node), (1,) * rank
        of_result = own._replace(
            shape=own.shape + ones, strides=own.strides + ones, fixed_sizes=own.fixed_sizes + (True,) * rank
        )
        return self._view(of_result, operator.getitem, node, (..., *[None] * rank))

    def _twin(self, node: Node) -> Node | None:
        if not all(map(known, node.all_input_nodes)) or "out" in node.kwargs:
            return None
        name = operation(node)
        if name in ("linear", "layer_norm", "rms_norm"):
            return self._linear(node) if name == "linear" else self._norm(node)
        if self.first.keys().isdisjoint(node.all_input_nodes):
            return None
        return self._mean(node) if name == "mean" else self._elementwise(node)

    def _linear(self, node: Node) -> Node | None:
        given = arguments(node, "input", "weight", bias=None)
        if not given or len(facts(given["weight"]).shape) != 2:
            return None
        operands = self._moved(given["input"]), self._spread(given["weight"], len(facts(node).shape) - 2), given["bias"]
        return self.graph.call_function(over_channels.linear_over_channels, operands)

    def _norm(self, node: Node) -> Node | None:
        centres = operation(node) == "layer_norm"
        options: dict[str, Any] = (
            {"weight": None, "bias": None, "eps": 1e-5} if centres else {"weight": None, "eps": None}
        )
        given = arguments(node, "input", "normalized_shape", **options)
        if not given or not isinstance(given["normalized_shape"], tuple) or len(given["normalized_shape"]) != 1:
            return None
        function = over_channels.layer_norm_over_channels if centres else over_channels.rms_norm_over_channels
        return self.graph.call_function(function, (self._moved(given["input"]), *map(given.get, options)))

    def _mean(self, node: Node) -> Node | None:
        given, last = arguments(node, "input", "dim", "keepdim"), len(facts(node).shape) - 1
        if not given or given["keepdim"] is not True or given["dim"] not in (-1, last, (-1,), (last,)):
            return None
        return self.graph.call_function(torch.mean, (self._moved(given["input"]), 1, True))

    def _elementwise(self, node: Node) -> Node | None:
        dims = len(facts(node).shape)
        alike = all(len(facts(each).shape) in (1, dims) for each in node.all_input_nodes)
        plain = all(isinstance(each, Node | str | torch.dtype) or is_number(each) for each in node.args)
        if not (alike and plain and (cast_source(node) or operation(node) in ELEMENTWISE - {"prelu"})):
            return None

        def moved(operand: Node) -> Node:
            return self._spread(operand, dims - 2) if len(facts(operand).shape) == 1 else self._moved(operand)

        return self.graph.create_node(node.op, node.target, map_arg(node.args, moved), map_arg(node.kwargs, moved))

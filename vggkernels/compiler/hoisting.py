"""Move small work ahead of the regions: that on vectors, which would split them, and BatchNorm's counters."""

from __future__ import annotations

import math

from torch import Tensor
from torch.fx import Graph, Node

from vggkernels import _torch
from vggkernels.compiler.calls import in_place, operation
from vggkernels.compiler.effects import Effects, is_random
from vggkernels.compiler.facts import COUNTERS, facts, known


def hoist_vectors(graph: Graph, effects: Effects) -> None:
    """Each goes to just after its last operand, as a frozen BatchNorm's scale or a time embedding can."""
    nodes = list(graph.nodes)
    start = next(node for node in nodes if node.op != "placeholder")
    place = {node: (effects.position[node], 0) for node in nodes}
    for index, node in enumerate(nodes):
        if _is_vector_work(node) and effects.pure(node):
            after = max(place[each][0] for each in node.all_input_nodes)
            if effects.quiet(after, effects.position[node], node.all_input_nodes, ()):
                place[node] = after, index
    last = start.prev
    for node in sorted(nodes[nodes.index(start) :], key=place.__getitem__):
        last.append(node)
        last = node


def hoist_counters(graph: Graph, effects: Effects, start: Node, end: Node) -> None:
    """Count the batches of the BatchNorms between two nodes in one launch, before the first.

    A checkpoint's recomputation stops at the last saved tensor, and would not reach a count after its region.
    """
    span = range(effects.position[start], effects.position[end])
    counts = [node for node in graph.nodes if effects.position.get(node) in span and _counts_a_batch(node)]
    if counts:
        with graph.inserting_before(start):
            graph.call_function(count_batches, tuple(node.args[0] for node in counts))
    for node in counts:
        graph.erase_node(node)


def count_batches(*counters: Tensor) -> None:
    _torch.add_to_each(counters, 1)


def _counts_a_batch(node: Node) -> bool:
    if operation(node) != "add" or not in_place(node) or node.args[1:] != (1,) or node.kwargs or node.users:
        return False
    counter = node.all_input_nodes[0]
    return (
        known(counter) and facts(counter).storage == COUNTERS and not facts(counter).shape and len(counter.users) == 1
    )


def _is_vector_work(node: Node) -> bool:
    tensors = (node, *node.all_input_nodes)
    if len(tensors) < 2 or not operation(node) or in_place(node) or is_random(node) or not all(map(known, tensors)):
        return False
    return all(math.prod(facts(each).shape[2:]) == 1 for each in tensors)

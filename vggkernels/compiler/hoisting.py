"""Move the work on vectors as early as it can go, so that a frozen BatchNorm or a time embedding splits no region."""

from __future__ import annotations

import math

from torch.fx import Graph, Node

from vggkernels.compiler.calls import in_place, operation
from vggkernels.compiler.effects import Effects, is_random
from vggkernels.compiler.facts import facts, known


def hoist_vectors(graph: Graph, effects: Effects) -> None:
    """Not where an image has a gradient: autograd would then finish the vectors' gradients last."""
    if any(
        facts(node).has_layout and facts(node).requires_grad for node in graph.nodes if known(node) and operation(node)
    ):
        return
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


def _is_vector_work(node: Node) -> bool:
    tensors = (node, *node.all_input_nodes)
    if len(tensors) < 2 or not operation(node) or in_place(node) or is_random(node) or not all(map(known, tensors)):
        return False
    return all(math.prod(facts(each).shape[2:]) == 1 for each in tensors)

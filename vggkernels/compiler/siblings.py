"""Linear layers that read the same vector run as one, if they stay with PyTorch.

Each block of a diffusion U-Net projects the time embedding. Launching those one by one takes longer than their work.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from vggkernels.compiler.calls import in_place, operation, sole_user
from vggkernels.compiler.chains import activation_of
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.views import ELEMENTWISE, SPLITS
from vggkernels.ops.distance import real_of

LEAST_SIBLINGS = 3


class Sibling(NamedTuple):
    activation: Node | None  # before the layer
    layer: Node
    view: Node  # of its result, with a dimension of size 1 for each axis of an image


def find_siblings(graph: Graph, effects: Effects, fused: Collection[Node]) -> list[list[Sibling]]:
    families: dict[Any, list[Sibling]] = defaultdict(list)
    for node in graph.nodes:
        if sibling := _sibling_at(node, effects, fused):
            activation, _, view = sibling
            source = (activation.target, activation.args, str(activation.kwargs)) if activation else node.args[0]
            kinds = tuple((facts(each).dtype, facts(each).requires_grad) for each in (*node.all_input_nodes, view))
            families[source, kinds, len(facts(view).shape), effects.outputs(view)].append(sibling)
    return [family for family in families.values() if len(family) >= LEAST_SIBLINGS and _may_move(family, effects)]


def merge_siblings(graph: Graph, family: Sequence[Sibling], shifts: Collection[Node]) -> None:
    """Our norms read their `shifts` in float32 too, and their gradients then need no cast."""
    view = facts(family[0].view)
    dtype = real_of(view.dtype) if view.requires_grad and all(each.view in shifts for each in family) else view.dtype
    layers = [sibling.layer for sibling in family]
    weights, biases = ([layer.args[place] for layer in layers] for place in (1, 2))
    with graph.inserting_before(layers[0]):
        call = graph.call_function(projections, (layers[0].args[0], weights, biases, len(view.shape) - 2, dtype))
        for index, sibling in enumerate(family):
            sibling.view.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
    for node in (node for sibling in family for node in sibling[::-1] if node):
        if not node.users:
            graph.erase_node(node)


def projections(x: Tensor, weights: list[Tensor], biases: list[Tensor], axes: int, dtype: torch.dtype) -> Any:
    joined = F.linear(x, torch.cat(weights), torch.cat(biases)).to(dtype)
    return joined.view(*joined.shape, *[1] * axes).split_with_sizes([bias.shape[0] for bias in biases], 1)


def _sibling_at(node: Node, effects: Effects, fused: Collection[Node]) -> Sibling | None:
    if operation(node) != "linear" or node in fused or len(node.args) != 3 or not all(map(known, (node, *node.args))):
        return None
    x, weight, bias = node.all_input_nodes
    stored = (
        weight.op == bias.op == "placeholder" and facts(bias).shape == facts(weight).shape[:1] == facts(node).shape[1:]
    )
    view = sole_user(node)
    if not (stored and view and operation(view) == "getitem" and _adds_axes(view) and effects.is_private(view)):
        return None
    if not all(operation(user) in (*ELEMENTWISE, *SPLITS) for user in view.users):  # others could notice its strides
        return None
    own = activation_of(x)[0] and sole_user(x) is node and x not in fused and not in_place(x) and effects.is_private(x)
    return Sibling(x if own else None, node, view)


def _adds_axes(view: Node) -> bool:
    index: Any = view.args[1]
    return isinstance(index, tuple) and index[:2] == (slice(None),) * 2 and all(each is None for each in index[2:])


def _may_move(family: Sequence[Sibling], effects: Effects) -> bool:
    nodes = [node for sibling in family for node in sibling[:2] if node]
    places = [effects.position[node] for node in nodes]
    return effects.quiet(
        min(places), max(places), (each for node in nodes for each in filter(known, node.all_input_nodes)), ()
    )

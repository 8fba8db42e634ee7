"""Choose the layout of each activation that our steps write.

Tensors that view each other, or pass through operations which keep their input's layout, form a family. A family
becomes channels_last if our steps write all its sources and nothing that could notice reads it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from vggkernels.compiler.calls import arguments, cast_source, in_place, operation, sole_user
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known, revise
from vggkernels.compiler.homes import Home
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.matches import Match
from vggkernels.compiler.views import ELEMENTWISE, SPLITS, asks_size, channel_axis, permutation, sliced_from
from vggkernels.ops.passes import Pass
from vggkernels.planner.arguments import Shape, order_of

# These keep their input's layout too, but only for images and volumes, and some refuse 2³¹ elements in channels_last.
_SPATIAL = {
    "batch_norm",
    "max_pool2d",
    "adaptive_avg_pool2d",
    "interpolate",
    "cat",
    "mean",
    "sum",
    "l1_loss",
    "mse_loss",
}
_MOST_ELEMENTS = 2**31 - 1


def changed_families(graph: Graph, matches: Sequence[Match], effects: Effects) -> dict[Node, set[Node]]:
    """Each tensor that becomes channels_last, with its family."""
    fused = {node for match in matches for node in match.nodes}
    views = _views(graph, fused, effects)
    families: dict[Node, set[Node]] = {}

    def join(nodes: Sequence[Any]) -> None:
        members = (node for node in nodes if node in views or _has_layout(node))
        found = sorted((families.setdefault(node, {node}) for node in members), key=len)
        for smaller in (family for family in found if family is not found[-1]):
            found[-1] |= smaller
            families.update(dict.fromkeys(smaller, found[-1]))

    for match in matches:
        join(match.results if match.writes_activations else match.reads[:2])
    followers = {node for node in graph.nodes if node not in fused and _follows(node)}
    for node in followers:
        join([node, *node.all_input_nodes])
    for view, (source, _) in views.items():
        join([view, source])
    changeable = {node for match in matches if match.writes_activations for node in match.results} | views.keys()
    changeable |= {node for node in followers if any(map(_has_layout, node.all_input_nodes))}

    def agrees(user: Node, node: Node) -> bool:
        if user in views or asks_size(user) or (operation(user) in SPLITS and views.keys() >= user.users.keys()):
            return True
        channels_second = node not in views or views[node][1] == 1
        return (user in fused or user in followers) if channels_second else _takes_tokens(user, node)

    free = {node for node in families if node in changeable and all(agrees(user, node) for user in node.users)}
    whole = [family for family in {id(each): each for each in families.values()}.values() if family <= free]
    changed = [family for family in whole if not all(map(_is_channels_last, family - views.keys()))]
    return {node: family for family in changed for node in family}


def _views(graph: Graph, fused: Collection[Node], effects: Effects) -> dict[Node, tuple[Node, int]]:
    """Each view that keeps the channels in one dimension, with its source and that dimension."""
    views: dict[Node, tuple[Node, int]] = {}
    for node in (node for node in graph.nodes if known(node) and node.all_input_nodes and node not in fused):
        box = sliced_from(node)
        source = box or node.all_input_nodes[0]
        if source not in views and not _has_layout(source):
            continue
        axis = views[source][1] if source in views else 1
        if box and axis == 1 and facts(node).has_layout:
            views[node] = source, axis
        elif (moved := channel_axis(node, source, axis)) and _is_free_view(node, source, effects):
            views[node] = source, moved
    return views


def _is_free_view(node: Node, source: Node, effects: Effects) -> bool:
    """In another layout a reshape may copy where it did not, or the reverse. Only a later edit could tell."""
    return bool(permutation(node)) or (effects.unwritten(node) and effects.unwritten(source))


def writes_channels_last(match: Match, changed: Collection[Node], fused: Collection[Node]) -> bool:
    if any(node in changed for node in match.results):
        return True
    if isinstance(match.step, Pass):
        return facts(match.writes[0]).strides[1] == 1
    return not (facts(match.writes[0]).is_dense(False) or _flattened(match) or _group_normed(match, fused))


def choose_layouts(graph: Graph, matches: Sequence[Match], families: Mapping[Node, set[Node]]) -> None:
    """Sets each step's layout, and puts back the strides of small tensors that come from a changed one."""
    changed = families.keys()
    fused = {node for match in matches for node in match.nodes}
    sources = {node for node in graph.nodes if node not in fused and _follows(node)}
    for match in matches:
        if isinstance(match.step, LayerStep):
            epilogue = match.step.epilogue._replace(channels_last=writes_channels_last(match, changed, fused))
            match.step = replace(match.step, epilogue=epilogue)
            sources.add(match.writes[0])
        elif isinstance(match.step, Pass):
            match.home = Home(_order(match.writes[0], changed))
    for view in (node for node in changed if node.target == "view"):
        view.target = "reshape"
    for node in [node for node in graph.nodes if node in sources and not _has_layout(node)]:
        if len(facts(node).shape) > 1 and facts(node).is_dense(False) and not changed.isdisjoint(node.all_input_nodes):
            _restride_after(node, matches)


def _order(node: Node, changed: Collection[Node]) -> Shape:
    dims = len(facts(node).shape)
    order = order_of(dims, dims - 2, True) if node in changed else facts(node).order
    assert order
    return order


def _is_channels_last(node: Node) -> bool:
    return facts(node).is_dense(True)


def _has_layout(node: Any) -> bool:
    return known(node) and facts(node).has_layout


def _follows(node: Node) -> bool:
    if not known(node) or "out" in node.kwargs:
        return False
    shapes = [facts(each).shape for each in (node, *node.all_input_nodes) if known(each)]
    spatial = max(map(len, shapes)) > 3 and max(map(math.prod, shapes)) < _MOST_ELEMENTS
    elementwise = operation(node) in ELEMENTWISE or cast_source(node)
    if not elementwise and not (spatial and (operation(node) in _SPATIAL or _pads_constant(node))):
        return False
    return facts(node).has_layout or (facts(node).is_dense(False) and not in_place(node))


def _takes_tokens(user: Node, node: Node) -> bool:
    """These are fastest with the channels last, and their result is contiguous whatever they read."""
    return operation(user) in ("linear", "layer_norm") and user.args[:1] == (node,)


def _pads_constant(node: Node) -> bool:
    given = arguments(node, "input", "pad", mode="constant", value=None)
    return operation(node) == "pad" and given is not None and given["mode"] == "constant"


def _flattened(match: Match) -> bool:
    """Whether only `flatten` reads the layer, and would have to copy it from channels_last."""
    output, *kept = match.results
    return not kept and not facts(output).requires_grad and _has_layout(output) and _flattens_images(sole_user(output))


def _group_normed(match: Match, fused: Collection[Node]) -> bool:
    """Whether CUDA's GroupNorm reads the layer, and nothing that could notice. It would copy it from channels_last."""
    pending, readers = list(match.results), set[Node]()
    while pending:
        users = {user for user in pending.pop().users if user not in fused and user not in readers}
        readers |= users
        pending += [user for user in users if _follows(user) and _has_layout(user)]
    others = [user for user in readers if not (asks_size(user) or (_follows(user) and _has_layout(user)))]
    return facts(match.writes[0]).device.type == "cuda" and {operation(user) for user in others} == {"group_norm"}


def _flattens_images(node: Any) -> bool:
    return operation(node) == "flatten" and facts(node).shape[:-1] == facts(node.all_input_nodes[0]).shape[:1]


def restrided(tensor: Tensor) -> Tensor:
    """Contiguous, with the usual strides along dimensions of size 1 too."""
    return tensor.reshape(-1).view(tensor.shape)


def _restride_after(node: Node, matches: Sequence[Match]) -> None:
    """Our steps take any strides, so they go on reading `node` itself."""
    readers = [user for user in node.users if not any(user in match.nodes for match in matches)]
    if readers:
        with node.graph.inserting_after(node):
            usual = node.graph.call_function(restrided, (node,))
        revise(usual, facts(node))
        for reader in readers:
            reader.replace_input_with(node, usual)

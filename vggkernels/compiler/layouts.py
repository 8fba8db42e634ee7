"""Choose the layout of each activation that our layers write.

Tensors that pass through operations which keep their input's layout form a family. A family becomes channels_last if
our layers write all its sources and nothing that could notice reads it. So no tensor is ever transposed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from vggkernels.compiler.calls import arguments, in_place, operation, sole_user
from vggkernels.compiler.facts import facts, known, revise
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.matches import Match
from vggkernels.ops.activations import ACTIVATIONS
from vggkernels.ops.norm import NormStep

# These give the same values in either layout, and are no slower in channels_last.
_ELEMENTWISE = {
    *(call for row in ACTIVATIONS.values() for call in row.calls),
    *("elu", "mish", "add", "sub", "mul", "div", "pow", "neg", "abs", "sqrt", "square", "clamp", "detach", "float"),
}
# So do these, but only for images and volumes, and some refuse a tensor of 2³¹ elements in that layout.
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


def changed_families(graph: Graph, matches: Sequence[Match]) -> dict[Node, set[Node]]:
    """Each tensor that becomes channels_last, with its family."""
    layers = [match for match in matches if match.writes_activations]
    fused = {node for match in matches for node in match.nodes}
    families: dict[Node, set[Node]] = {}

    def join(nodes: Sequence[Any]) -> None:
        found = sorted((families.setdefault(node, {node}) for node in nodes if _has_layout(node)), key=len)
        for smaller in (family for family in found if family is not found[-1]):
            found[-1] |= smaller
            families.update(dict.fromkeys(smaller, found[-1]))

    for match in matches:
        join(match.results if match.writes_activations else match.reads[:2])
    followers = {node for node in graph.nodes if node not in fused and _follows(node)}
    for node in followers:
        join([node, *node.all_input_nodes])
    slices = {node: source for node in graph.nodes if (source := _sliced_from(node))}
    for pair in slices.items():
        join(pair)
    splits = {node for node in graph.nodes if _splits(node) and slices.keys() >= node.users.keys()}
    agreeing = fused | followers | slices.keys() | splits
    changeable = {node for match in layers for node in match.results}
    changeable |= {node for node in followers if any(map(_has_layout, node.all_input_nodes))}

    def unnoticed(node: Node) -> bool:
        readers_agree = all(user in agreeing or _asks_size(user) for user in node.users)
        return readers_agree and (node in slices or (node in changeable and facts(node).is_dense(False)))

    free = {node for node in families if unnoticed(node)}
    whole = [family for family in {id(each): each for each in families.values()}.values() if family <= free]
    return {node: family for family in whole for node in family}


def writes_channels_last(match: Match, changed: Collection[Node], fused: Collection[Node]) -> bool:
    if any(node in changed for node in match.results):
        return True
    return not (facts(match.writes[0]).is_dense(False) or _flattened(match) or _group_normed(match, fused))


def choose_layouts(graph: Graph, matches: Sequence[Match]) -> None:
    """Sets each layer's `channels_last`, and puts back the strides of small tensors that come from a changed one."""
    changed, fused = changed_families(graph, matches).keys(), {node for match in matches for node in match.nodes}
    sources = {node for node in graph.nodes if node not in fused and _follows(node)}
    for match in matches:
        if isinstance(match.step, LayerStep):
            epilogue = match.step.epilogue._replace(channels_last=writes_channels_last(match, changed, fused))
            match.step = replace(match.step, epilogue=epilogue)
            sources.add(match.writes[0])
        elif isinstance(match.step, NormStep):
            match.step = replace(match.step, channels_last=writes_channels_last(match, changed, fused))
    for node in [node for node in graph.nodes if node in sources and not _has_layout(node)]:
        if len(facts(node).shape) > 1 and not changed.isdisjoint(node.all_input_nodes):
            _restride_after(node, matches)


def _has_layout(node: Any) -> bool:
    return known(node) and facts(node).has_layout


def _follows(node: Node) -> bool:
    if not known(node) or "out" in node.kwargs:
        return False
    shapes = [facts(each).shape for each in (node, *node.all_input_nodes) if known(each)]
    spatial = max(map(len, shapes)) > 3 and max(map(math.prod, shapes)) < _MOST_ELEMENTS
    if operation(node) not in _ELEMENTWISE and not (spatial and (operation(node) in _SPATIAL or _pads_constant(node))):
        return False
    return facts(node).has_layout or (facts(node).is_dense(False) and not in_place(node))


def _splits(node: Any) -> bool:
    return operation(node) in ("chunk", "split") and _has_layout(node.all_input_nodes[0])


def _sliced_from(node: Node) -> Node | None:
    """The tensor of which this one views some channels."""
    if operation(node) != "getitem" or not _has_layout(node):
        return None
    source: Any = node.args[0]
    index = node.args[1]
    ranges = isinstance(index, tuple) and all(isinstance(each, slice) and each.step is None for each in index)
    whole = source.all_input_nodes[0] if _splits(source) else source if ranges and _has_layout(source) else None
    return whole if whole and facts(whole).shape[2:] == facts(node).shape[2:] else None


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
    others = [user for user in readers if not (_asks_size(user) or (_follows(user) and _has_layout(user)))]
    return facts(match.writes[0]).device.type == "cuda" and {operation(user) for user in others} == {"group_norm"}


def _flattens_images(node: Any) -> bool:
    return operation(node) == "flatten" and facts(node).shape[:-1] == facts(node.all_input_nodes[0]).shape[:1]


def _asks_size(node: Node) -> bool:
    return operation(node) == "size" or (operation(node) == "getattr" and bool(node.args[1] == "shape"))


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

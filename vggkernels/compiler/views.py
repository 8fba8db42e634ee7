"""Which operations only view a tensor, or keep its layout, and where its channels are afterwards."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from vggkernels.compiler.calls import operation
from vggkernels.compiler.facts import facts, known
from vggkernels.ops.activations import ACTIVATIONS
from vggkernels.planner.arguments import Shape

# These give the same values in either layout, and are no slower in channels_last.
ELEMENTWISE = {
    *(call for row in ACTIVATIONS.values() for call in row.calls),
    *("elu", "mish", "add", "sub", "mul", "div", "pow", "neg", "abs", "sqrt", "rsqrt", "square", "clamp", "detach"),
}
RESHAPES = ("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze")
SPLITS = ("chunk", "split")


def permutation(node: Node) -> Shape | None:
    """For each dimension of the result, that of the source."""
    name = operation(node)
    if name not in ("permute", "transpose", "movedim") or node.kwargs or not known(node):
        return None
    given: Any = node.args[1] if isinstance(node.args[1], tuple | list) else node.args[1:]
    if not all(isinstance(dim, int) for dim in given) or (name != "permute" and given != node.args[1:]):
        return None
    dims = list(range(len(facts(node).shape)))
    named = [dims[dim] for dim in given]
    if name == "transpose":
        dims[named[0]], dims[named[1]] = named[::-1]
    elif name == "movedim":
        dims.insert(named[1], dims.pop(named[0]))
    return tuple(named if name == "permute" else dims)


def sliced_from(node: Node) -> Node | None:
    """The tensor of which this one is a box, with its images and its channels still in their dimensions."""
    if operation(node) != "getitem" or not known(node):
        return None
    source: Any = node.args[0]
    if operation(source) in SPLITS:
        return next(filter(known, source.all_input_nodes[:1]), None)
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    ranges = [isinstance(each, slice) and each.step is None for each in index]
    boxed = all(ranges[:2]) and all(whole or type(each) is int for each, whole in zip(index, ranges, strict=True))
    return source if known(source) and boxed else None


def channel_axis(node: Node, source: Node, axis: int) -> int | None:
    """Where a view has the channels that its source has along `axis`; None if they are split or merged."""
    if dims := permutation(node):
        return dims.index(axis)
    before, after = facts(source), facts(node)
    if operation(node) not in RESHAPES or before.dtype != after.dtype:
        return None
    outer = math.prod(before.shape[:axis])
    kept = (dim for dim, size in enumerate(after.shape) if size == before.shape[axis])
    return next((dim for dim in kept if math.prod(after.shape[:dim]) == outer), None)


def asks_size(node: Node) -> bool:
    return operation(node) == "size" or (operation(node) == "getattr" and bool(node.args[1] == "shape"))

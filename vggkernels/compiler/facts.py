"""What a captured graph says of its tensors, as plain numbers. Reading a symbolic size would add a guard on it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from vggkernels import _torch
from vggkernels.planner.arguments import Shape, dense, dense_strides, order_of

# No guard keeps a graph's inputs apart, so they count as one storage. Only counters cannot be weights or images.
INPUTS, COUNTERS = 0, 1
_KEY = "vggkernels"


class Facts(NamedTuple):
    """Of the tensor that eager PyTorch would make, at the size that the graph was captured with."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    storage: int
    fixed_sizes: tuple[bool, ...]  # which of its sizes never change
    fixed: bool  # no size and no stride ever changes
    sure_dtype: bool  # otherwise it may turn out to be float32

    @property
    def has_layout(self) -> bool:
        """Whether it is a batch of signals, images or volumes whose channels could be stored in two ways."""
        return 3 <= len(self.shape) <= 5 and self.shape[1] > 1 and math.prod(self.shape[2:]) > 1

    @property
    def is_input(self) -> bool:
        return self.storage in (INPUTS, COUNTERS)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def is_dense(self, channels_last: bool) -> bool:
        return self.strides == dense(self.shape, len(self.shape) - 2, channels_last).strides

    @property
    def order(self) -> Shape | None:
        """The dimensions, innermost first, if it has no gaps."""
        dims = len(self.shape)
        by_stride = tuple(sorted(range(dims), key=lambda dim: (self.strides[dim], self.shape[dim] != 1)))
        orders = (order_of(dims, dims - 2, False), order_of(dims, max(dims - 2, 0), True), by_stride)
        return next((order for order in orders if dense_strides(self.shape, order) == self.strides), None)

    def permuted(self, dims: Shape) -> Facts:
        shape, strides, fixed = (
            tuple(each[dim] for dim in dims) for each in (self.shape, self.strides, self.fixed_sizes)
        )
        return self._replace(shape=shape, strides=strides, fixed_sizes=tuple(map(bool, fixed)))


def record(graph: Graph) -> None:
    """Note each node's facts while its fake tensor is still there."""
    inputs, unsure = set(), _maybe_widened(graph)
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if type(value) is not _torch.FakeTensor or value.layout is not torch.strided or value.is_nested:
            continue
        storage = _torch.storage_identity(value.untyped_storage())
        if node.op in ("placeholder", "get_attr"):
            inputs.add(storage)
        shape, strides = tuple(map(_hint, value.shape)), tuple(map(_hint, value.stride()))
        node.meta[_KEY] = Facts(
            shape,
            strides,
            value.dtype,
            value.device,
            value.requires_grad,
            (COUNTERS if value.dtype is torch.int64 else INPUTS) if storage in inputs else storage,
            tuple(map(_fixed, value.shape)),
            _fixed(*value.shape, *value.stride()),
            node not in unsure or value.dtype.itemsize > 2,
        )


def _maybe_widened(graph: Graph) -> set[Node]:
    """CUDA's autocast interpolates in float32, but fake tensors keep their dtype there. The next layer casts again."""
    found: set[Node] = set()
    names = {node: str(getattr(node.target, "__name__", node.target)) for node in graph.nodes}
    if torch.is_autocast_enabled("cuda") or _torch.ENTER_AUTOCAST in names.values():
        for node, name in names.items():
            follows = not found.isdisjoint(node.all_input_nodes) and not name.startswith(("conv", "linear"))
            if follows or name == "interpolate" or "upsample" in name:
                found.add(node)
    return found


def known(node: Any) -> bool:
    """Whether it is a plain tensor."""
    return isinstance(node, Node) and _KEY in node.meta


def facts(node: Node) -> Facts:
    found: Facts = node.meta[_KEY]
    return found


def revise(node: Node, revised: Facts) -> None:
    node.meta[_KEY] = revised


def _hint(size: Any) -> int:
    """0 for a size that depends on data: no kernel is offered an empty tensor."""
    return size if isinstance(size, int) else size.node.hint or 0


def _fixed(*sizes: Any) -> bool:
    return all(isinstance(size, int) or size.node.expr.is_number for size in sizes)

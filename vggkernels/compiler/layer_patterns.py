"""Find a layer, and as much of BatchNorm, scale, residual, activation and pool as follows it in that order."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from vggkernels.compiler import upsampling
from vggkernels.compiler.calls import arguments, in_place, is_number, module_name, operation, other_operand, sole_user
from vggkernels.compiler.effects import Effects, batch_norm_arguments
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.matches import Match
from vggkernels.ops.activations import ACTIVATIONS, MASKED
from vggkernels.planner.arguments import DEFAULT_SLOPE, Epilogue, Layer
from vggkernels.runtime.operands import DTYPES
from vggkernels.runtime.precision import allows_tf32

_FORWARD = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
# Each layer's rank, and its arguments after the bias.
LAYERS: dict[str, tuple[int, dict[str, Any]]] = {
    "linear": (0, {}),
    **{f"conv{rank}d": (rank, _FORWARD) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": (rank, _TRANSPOSED) for rank in (1, 2, 3)},
}
# The arguments after the input of those of PyTorch's activations that take more than `inplace`.
_ACTIVATION_OPTIONS: dict[str, dict[str, Any]] = {
    "leaky_relu": {"negative_slope": DEFAULT_SLOPE},
    "prelu": {"weight": None},
    "gelu": {"approximate": "none"},
    "hardtanh": {"min_val": -1, "max_val": 1},
}


def match_layer(node: Node, effects: Effects, taken: Collection[Node], adds: bool) -> Match | str:
    """The match, or why there is none. `taken` are the nodes of other matches, and `adds` allows a residual."""
    name = operation(node)
    rank, options = LAYERS[name]
    given = arguments(node, "input", "weight", bias=None, **options)
    if not given or not known(node) or not all(map(known, node.all_input_nodes)):
        return "an operand is not a plain tensor, or an option is computed at run time"
    x, weight, bias = (given.pop(operand) for operand in ("input", "weight", "bias"))
    if not {x, weight, bias}.issuperset(node.all_input_nodes):
        return "an option is a NumPy value or a tensor, which the capture takes for data"
    result = facts(node)
    if {len(facts(each).shape) for each in (x, weight)} != {rank + 2} or (
        bias and facts(bias).shape != result.shape[1:2]
    ):
        return "its input has no batch, or is a linear layer's and no matrix"
    if result.dtype not in DTYPES or result.device.type not in ("cpu", "cuda"):
        return f"no kernel takes {result.dtype} on {result.device}"
    if 0 in (*result.shape, *facts(x).shape):
        return "it is empty, or its size depends on data"
    if not (result.is_dense(False) or result.is_dense(True)):
        return "PyTorch gives its output unusual strides"
    layer = Layer(rank, "transpose" in name, **given, tf32=allows_tf32(rank))
    return _Growing(node, layer, x, weight, bias, effects, taken).match(adds)


class _Growing:
    """A layer that absorbs the nodes after it, one by one."""

    def __init__(
        self, node: Node, layer: Layer, x: Node, weight: Node, bias: Any, effects: Effects, taken: Collection[Node]
    ) -> None:
        self.layer, self.effects, self.taken = layer, effects, taken
        self.nodes, self.anchor = [node], node
        self.reads: dict[str, Any] = {"x": x, "weight": weight, "bias": bias, "scale": None, "residual": None}
        self.reads["slopes"] = None
        self.parts = ["bias"] * (bias is not None)
        self.norm: dict[str, Any] = {}
        self.options: dict[str, Any] = {}
        self.epilogue = Epilogue()
        self.kept: Node | None = None
        self.operands = node.all_input_nodes

    def match(self, adds: bool) -> Match:
        before = self._upsampling()
        for absorb in (self._batch_norm, self._factor, *[self._residual] * adds):
            if user := sole_user(self.value):
                absorb(user)
        any(self._activation(user) for user in list(self.value.users))
        any(self._pool(user) for user in list(self.value.users))
        step = LayerStep(module_name(self.nodes[0]), tuple(self.parts), self.layer, self.epilogue, **self.options)
        writes = [self.value, self.kept, None]
        return Match(step, [*self.nodes, *before], self.anchor, list(self.reads.values()), writes, self.norm)

    @property
    def value(self) -> Node:
        return self.nodes[-1]

    def _absorb(self, node: Node, part: str, *operands: Any, anchor: Node | None = None) -> bool:
        """Takes `node` if the layer may compute it at its anchor."""
        effects, anchor = self.effects, anchor or self.anchor
        tensors = [operand for operand in operands if operand is not None]
        if node in self.taken or not known(node) or not effects.pure(node) or not all(map(known, tensors)):
            return False
        first, result = facts(self.nodes[0]), facts(node)
        alike = result.dtype == first.dtype and result.sure_dtype
        alike &= result.is_dense(False) or result.is_dense(True)
        ready = all(effects.position[operand] < effects.position[anchor] for operand in tensors)
        span = effects.position[self.nodes[0]], effects.position[node]
        if not (alike and ready and effects.quiet(*span, [*self.operands, *tensors, self.value], self.nodes)):
            return False
        self.nodes.append(node)
        self.parts.append(part)
        self.operands += tensors
        self.anchor = anchor
        return True

    def _upsampling(self) -> list[Node]:
        """The nodes before the layer that it absorbs."""
        large = self.reads["x"]
        small = upsampling.small_image(self.value, self.layer, large, self.reads["weight"], self.effects)
        if not small:
            return []
        self.layer, self.reads["x"] = upsampling.transposed(self.layer), small
        self.operands = [small, *self.operands]
        self.parts.insert(0, upsampling.PART)
        return [large]

    def _batch_norm(self, node: Node) -> None:
        given = batch_norm_arguments(node)
        if not given or given["input"] is not self.value or not is_number(given["eps"]):
            return
        vectors = (given[name] for name in ("running_mean", "running_var", "weight", "bias"))
        if self._absorb(node, "BatchNorm", *vectors):
            self.norm = given

    def _factor(self, node: Node) -> None:
        factor = other_operand(node, "mul", self.value)
        if is_number(factor) and self._absorb(node, f"×{factor:g}"):
            self.options["alpha"] = float(factor)

    def _residual(self, node: Node) -> None:
        other, own = other_operand(node, "add", self.value), facts(self.value)
        if (
            not known(other)
            or other is self.value
            or (facts(other).shape, facts(other).dtype) != (own.shape, own.dtype)
        ):
            return
        if self._absorb(node, "residual", other, anchor=node):
            self.reads["residual"] = other

    def _activation(self, node: Node) -> bool:
        before, (name, given) = self.value, activation_of(node)
        if not name or given["input"] is not before or not is_number(slope := given.get("negative_slope", 0)):
            return False
        shared = len(before.users) > 1
        if shared and (
            self.effects.watched(before) or (ACTIVATIONS[name].spares_input and facts(before).requires_grad)
        ):
            return False
        if not self._absorb(node, ACTIVATIONS[name].words, given.get("weight")):
            return False
        self.reads["slopes"], self.kept = given.get("weight"), before if shared else None
        self.epilogue = Epilogue(name, keep="before" if shared else None)
        self.options |= {"slope": float(slope), "activates_in_place": in_place(node)}
        return True

    def _pool(self, node: Node) -> bool:
        unpooled = self.value
        shared = len(unpooled.users) > 1
        masks_suffice = self.epilogue.activation in MASKED or not facts(unpooled).requires_grad
        if not (self.layer.rank == 2 and _is_pool_of_two(node) and masks_suffice) or (shared and self.kept):
            return False
        if not self._absorb(node, "2×2 max-pool"):
            return False
        self.epilogue = self.epilogue._replace(pool=2)
        if shared:
            self.kept, self.epilogue = unpooled, self.epilogue._replace(keep="after")
            self.options["lends_pool"] = self.effects.watched(unpooled)
        return True


def activation_of(node: Node) -> tuple[str | None, dict[str, Any]]:
    """The name of the activation that the node computes, if it is one, and the node's arguments."""
    called = operation(node)
    given = arguments(node, "input", **_ACTIVATION_OPTIONS.get(called, {}), inplace=False)
    for name, row in ACTIVATIONS.items():
        if given and called in row.calls and row.calls[called].items() <= given.items():
            return name, given
    return None, {}


def _is_pool_of_two(node: Node) -> bool:
    optional = {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    given = arguments(node, "input", "kernel_size", **optional)
    if operation(node) != "max_pool2d" or not given or given["ceil_mode"] or given["return_indices"]:
        return False
    sides = (given["kernel_size"], given["stride"] or 2, given["padding"], given["dilation"])
    return all(side in (n, (n,), (n, n)) for side, n in zip(sides, (2, 2, 0, 1), strict=True))

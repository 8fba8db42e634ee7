"""Find a layer, the padding or upsampling before it, and the terms, residual, activation and pool after it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from vggkernels.compiler import upsampling
from vggkernels.compiler.calls import arguments, in_place, module_name, operation, sole_user
from vggkernels.compiler.chains import Chain, activation_of, are_direct, differs_by_image
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.joins import JOINS, match_join
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.matches import Match, Term
from vggkernels.compiler.resample_patterns import resampling_of
from vggkernels.ops.activations import ACTIVATIONS, MASKED
from vggkernels.ops.passes import JoinPass
from vggkernels.planner.arguments import Epilogue, Layer, Margin, steps_of
from vggkernels.planner.simt.resample import Method, Resampling
from vggkernels.runtime.operands import DTYPES
from vggkernels.runtime.precision import allows_tf32

PADDING, CACHED_FRAMES, RESIDUAL = "zero padding", "cached frames", "residual"
DEPTH = 2  # the dimension of a video's frames
_FORWARD = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
# Each layer's arguments after the bias.
LAYERS: dict[str, dict[str, Any]] = {
    "linear": {},
    "linear_over_channels": {},
    **{f"conv{rank}d": _FORWARD for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _TRANSPOSED for rank in (1, 2, 3)},
}


def match_layer(node: Node, effects: Effects, taken: Collection[Node], declined: Collection[str]) -> Match | str:
    """The match, or why there is none. `taken` are the nodes of other matches. It takes no part that is `declined`."""
    name = operation(node)
    given = arguments(node, "input", "weight", bias=None, **LAYERS[name])
    if not given or not known(node) or not all(map(known, node.all_input_nodes)):
        return "an operand is not a plain tensor, or an option is computed at run time"
    x, weight, bias = (given.pop(operand) for operand in ("input", "weight", "bias"))
    if not {x, weight, bias}.issuperset(node.all_input_nodes):
        return "an option is a NumPy value or a tensor, which the capture takes for data"
    result, rank = facts(node), len(facts(weight).shape) - 2
    if rank < 0 or len(facts(x).shape) != rank + 2 or (bias and facts(bias).shape != result.shape[1:2]):
        return "its input has no batch, or is a linear layer's and neither a matrix nor a batch of images"
    if result.dtype not in DTYPES or result.device.type not in ("cpu", "cuda"):
        return f"no kernel takes {result.dtype} on {result.device}"
    if 0 in (*result.shape, *facts(x).shape):
        return "it is empty, or its size depends on data"
    if not (result.is_dense(False) or result.is_dense(True)):
        return "PyTorch gives its output unusual strides"
    layer = Layer(rank, "transpose" in name, **given, tf32=allows_tf32(0 if "linear" in name else rank))
    return _Growing(node, layer, x, weight, bias, effects, taken).match(declined)


class _Growing(Chain):
    def __init__(
        self, node: Node, layer: Layer, x: Node, weight: Node, bias: Any, effects: Effects, taken: Collection[Node]
    ) -> None:
        super().__init__(node, [node], effects, taken)
        self.layer, self.x, self.weight, self.bias = layer, x, weight, bias
        self.slopes: Node | None = None
        self.kept: Node | None = None
        self.earlier_frames: list[Node] = []
        self.epilogue, self.options = Epilogue(), dict[str, Any]()
        if bias:
            self.parts, self.terms = ("bias",), (Term("add", bias),)

    def match(self, declined: Collection[str]) -> Match:
        before = self._resampling()
        if CACHED_FRAMES not in declined:
            before += self._cached_frames(before[0] if before else self.value)
        while (user := sole_user(self.value)) and (self.batch_norm(user) or self.term(user)):
            pass
        if user and RESIDUAL not in declined:
            self.add_residual(user)
        any(self._activation(user) for user in list(self.value.users))
        any(self._pool(user) for user in list(self.value.users))
        step = LayerStep(module_name(self.nodes[0]), self.parts, self.layer, self.epilogue, self.alpha, **self.options)
        direct = are_direct(self.terms) and all(
            term.operand is self.bias or not known(term.operand) for term in self.terms
        )
        reads = [
            self.x,
            self.weight,
            self.bias if direct else None,
            None,
            self.residual,
            self.slopes,
            *self.earlier_frames,
        ]
        writes = [self.value, self.kept, None]
        return Match(step, [*self.nodes, *before], self.anchor, reads, writes, () if direct else self.terms)

    def fits(self, node: Node) -> bool:
        result = facts(node)
        alike = result.dtype == facts(self.nodes[0]).dtype and result.sure_dtype
        return alike and (result.is_dense(False) or result.is_dense(True))

    def takes(self, node: Node, terms: tuple[Term, ...]) -> bool:
        """A learnt scale's gradient would take a second convolution. That is worth it only for a whole BatchNorm."""
        lone_vector = len(terms) == 1 and known(terms[0].operand)
        return not (lone_vector and facts(node).requires_grad) and not any(
            differs_by_image(each, node) for each in terms
        )

    def _resampling(self) -> list[Node]:
        """The node before the layer that it absorbs."""
        node, inner, effects = self.value, self.x, self.effects
        found = None if self.layer.transposed else resampling_of(inner)
        if not found or sole_user(inner) is not node or inner in self.taken:
            return []
        source, how = found
        if not effects.quiet(effects.position[inner], effects.position[node], [source, inner], []):
            return []
        if facts(node).requires_grad and not effects.is_private(source):  # PyTorch would save its own copy
            return []
        if how.method is Method.constant and how.value == 0:
            self.layer, part = self._padded(how), PADDING
        elif upsampling.applies(node, self.layer, source, how, self.weight):
            self.layer, part, self.options["upsamples"] = upsampling.transposed(self.layer), upsampling.PART, True
        else:
            return []
        self.x, self.operands, self.parts = source, (source, *self.operands), (part, *self.parts)
        return [inner]

    def _cached_frames(self, reader: Node) -> list[Node]:
        """A causal 3-D layer reads the two parts of a concatenation along the depth where they lie."""
        node, joined, layer, effects = self.value, self.x, self.layer, self.effects
        if layer.rank != 3 or layer.transposed or layer.groups != 1 or joined in self.taken:
            return []
        join = match_join(joined, effects, self.taken) if sole_user(joined) is reader else None
        if not join or not isinstance(join.step, JoinPass) or (join.step.axis, len(join.reads)) != (DEPTH, 2):
            return []
        uncast = all(facts(each).dtype == facts(node).dtype and facts(each).sure_dtype for each in join.reads)
        filled = all(facts(each).shape[DEPTH] for each in join.reads)
        unchanged = effects.quiet(effects.position[joined], effects.position[node], [*join.reads, joined], [])
        if not (uncast and filled and unchanged):
            return []
        *self.earlier_frames, self.x = join.reads
        self.operands, self.parts = (*join.reads, *self.operands), (CACHED_FRAMES, *self.parts)
        return [joined]

    def _padded(self, how: Resampling) -> Layer:
        own = steps_of(self.layer, facts(self.weight).shape)
        sides = zip(how.margins, own.padding, own.growth, strict=True)
        margins = (Margin(more.before + before, more.after + growth - before) for more, before, growth in sides)
        return self.layer._replace(padding=tuple(margins))

    def _activation(self, node: Node) -> bool:
        before, (name, given) = self.value, activation_of(node)
        if not name or given["input"] is not before:
            return False
        shared = len(before.users) > 1
        if shared and (
            self.effects.watched(before) or (ACTIVATIONS[name].spares_input and facts(before).requires_grad)
        ):
            return False
        if not self.absorb(node, ACTIVATIONS[name].words, given.get("weight")):
            return False
        self.slopes, self.kept = given.get("weight"), before if shared else None
        self.epilogue = Epilogue(name, keep="before" if shared else None)
        self.options |= {"slope": float(given.get("negative_slope", 0)), "activates_in_place": in_place(node)}
        return True

    def _pool(self, node: Node) -> bool:
        unpooled = self.value
        shared = len(unpooled.users) > 1
        masks_suffice = self.epilogue.activation in MASKED or not facts(unpooled).requires_grad
        if not (self.layer.rank == 2 and _is_pool_of_two(node) and masks_suffice) or (shared and self.kept):
            return False
        # A U-Net's skip is better written straight into its concatenation, and only a first output can be.
        skips = not facts(unpooled).requires_grad and any(operation(user) in JOINS for user in unpooled.users)
        masks_margin = facts(unpooled).requires_grad and PADDING in self.parts  # the planner assumes even padding there
        if skips or masks_margin or not self.absorb(node, "2×2 max-pool"):
            return False
        self.epilogue = self.epilogue._replace(pool=2)
        if shared:
            self.kept, self.epilogue = unpooled, self.epilogue._replace(keep="after")
            self.options["lends_pool"] = self.effects.watched(unpooled)
        return True


def _is_pool_of_two(node: Node) -> bool:
    optional = {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    given = arguments(node, "input", "kernel_size", **optional)
    if operation(node) != "max_pool2d" or not given or given["ceil_mode"] or given["return_indices"]:
        return False
    sides = (given["kernel_size"], given["stride"] or 2, given["padding"], given["dilation"])
    return all(side in (n, (n,), (n, n)) for side, n in zip(sides, (2, 2, 0, 1), strict=True))

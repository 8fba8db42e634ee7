"""A layer with its fused epilogue: what it saves, and its one gradient rule, for eager calls and regions alike.

Its operands are always input, weight, bias, scale, residual and slopes, with None for those that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vggkernels._torch import bare_apply, transformed, will_run_node
from vggkernels.ops import convolution, pointwise
from vggkernels.ops.activations import MASKED, activated, per_channel
from vggkernels.ops.dispatch import DIFFERENTIABLE, DIRECT, Route, route_for
from vggkernels.ops.pointwise import PASS_BITS, channels_innermost
from vggkernels.ops.shares import InputGradient, Share, Summed, laid_out, masked_total, total
from vggkernels.planner.arguments import Epilogue, Layer, Numbers, Shape, outputs_of
from vggkernels.runtime.operands import read


class Note(NamedTuple):
    """What the gradient rule needs to know of the tensors that are not saved."""

    input: tuple[Shape, bool]  # its shape, and whether it is channels_last
    weight: tuple[Shape, bool]
    dtype: torch.dtype
    bias_dtype: torch.dtype | None  # in which its gradient is summed
    channels_last: bool  # of the output
    wide_weight: bool = False  # its gradient is wanted in float32


def is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Of a weight. One of a single tap may lie in both layouts."""
    return strides[1] == 1 and (strides[-1] != 1 or shape[1] == 1)


class Recipe(NamedTuple):
    """All of a call that has gradients, but its tensors. `keep="after"` needs one of the MASKED activations."""

    layer: Layer
    epilogue: Epilogue  # it also stores what the gradient rule needs
    numbers: Numbers
    saves_output: bool  # which has the sign of the value before a leaky ReLU

    @classmethod
    def of(cls, layer: Layer, epilogue: Epilogue, numbers: Numbers, in_place: bool = False) -> Recipe:
        """`in_place` says that PyTorch too would save the activation's output."""
        activation, pool, keep, _, wide, channels_last, *_ = epilogue
        saves_output = in_place and activation == "leaky_relu" and numbers[2] >= 0 and not pool
        keep = keep if activation in MASKED or saves_output else "before"
        mask = activation == "relu" or bool(pool)
        return cls(layer, Epilogue(activation, pool, keep, mask, wide, channels_last), numbers, saves_output)

    def record(
        self,
        operands: Sequence[Any],
        needs: Sequence[bool],
        route: Route = DIRECT,
        out: Tensor | None = None,
        moments: bool = False,
    ) -> tuple[Any, Any, Note]:
        """The results, the tensors to save and a note. Of a frozen layer's activations, ReLU saves only a mask."""
        layer, epilogue, numbers, saves_output = self
        input, weight, bias, scale, _, slopes = operands
        output, kept, mask = results = convolution.forward(layer, epilogue, operands, numbers, route, out, moments)
        saved = (
            input if needs[1] or needs[3] else None,
            weight if needs[0] or needs[3] else None,
            scale,
            slopes,
            None if epilogue.activation in MASKED else output if saves_output else kept,
            None if moments else mask,
        )
        note = Note(
            (input.shape, channels_innermost(input)),
            (weight.shape, is_channels_last(weight.shape, weight.stride())),
            input.dtype,
            None if bias is None else output.dtype if epilogue.wide else bias.dtype,
            channels_innermost(output if kept is None else kept),
        )
        return results, saved, note

    def backward(
        self,
        shares: Sequence[Sequence[Share]],
        saved: Sequence[Any],
        note: Note,
        needs: Sequence[bool],
        route: Route = DIRECT,
    ) -> list[Share | None]:
        """Each operand's gradient, from the shares of the output's and of the kept tensor's."""
        layer, (alpha, beta, _) = self.layer, self.numbers
        input, weight, scale = saved[:3]
        gradient, of_bias, of_slopes = self._before_activation(shares, saved, note, needs, route)
        # One copy is cheaper than two kernels that read across their layout.
        if (
            route is DIRECT
            and needs[1]
            and channels_innermost(gradient) != note.channels_last
            and gradient.shape[1] > 1
        ):
            gradient, of_bias = pointwise.relaid(gradient, note.channels_last, note.bias_dtype if needs[2] else None)
        gradient = laid_out(gradient, note.channels_last if needs[1] else channels_innermost(gradient), route)
        of_input = of_weight = of_scale = None
        unscaled = scale is None and alpha == 1 and gradient.dtype is note.dtype
        if route is DIRECT and needs[1] and needs[2] and of_bias is None and unscaled:
            of_weight, of_bias = convolution.weight_and_bias_gradients(
                layer, input, gradient, *note.weight, note.wide_weight, note.bias_dtype
            )
        if needs[2] and of_bias is None:
            assert note.bias_dtype
            of_bias = pointwise.channel_sums(gradient, note.bias_dtype, route)
        if needs[3]:
            sums = convolution.sums(convolution.derived(layer), input, weight, channels_innermost(gradient))
            of_scale = alpha * _summed_as(scale, gradient * sums)
        of_residual = None if not needs[4] else gradient if beta == 1 else gradient * beta
        if needs[0] or needs[1]:
            gradient = pointwise.through_scale(gradient, scale, alpha, note.dtype, route)
        if needs[0]:
            of_input = InputGradient(layer, gradient, weight, *note.input)
        if needs[1] and of_weight is None:
            of_weight = convolution.weight_gradient(layer, input, gradient, *note.weight, route, note.wide_weight)
        return [of_input, of_weight, of_bias, of_scale, of_residual, of_slopes]

    def _before_activation(
        self, shares: Sequence[Sequence[Share]], saved: Sequence[Any], note: Note, needs: Sequence[bool], route: Route
    ) -> tuple[Tensor, Any, Any]:
        """The gradient there, the bias's if it came at no cost, and that of the slopes."""
        (activation, pool, keep, *_), (slopes, before, mask) = self.epilogue, saved[3:6]
        after, late = (shares[1], ()) if keep == "after" else ((), shares[1])
        pooled, unpooled = (shares[0], after) if pool else ((), [*shares[0], *after])
        if not pooled and not unpooled:
            return total(late, note.channels_last), None, None
        sums = note.bias_dtype if needs[2] and not late else None
        of_bias = of_slopes = None
        if mask is None:
            gradient = total(unpooled, note.channels_last)
            if sums and len(unpooled) == 1 and isinstance(unpooled[0], Summed) and not activation:
                of_bias = unpooled[0].sums()
        else:
            mask, last_sums = mask if activation == "relu" else mask | PASS_BITS, sums if before is None else None
            gradient, of_bias = masked_total(pooled, unpooled, mask, note.channels_last, last_sums, route)
        if activation and before is not None:
            of_slopes = _summed_as(slopes, (gradient * before).masked_fill(before > 0, 0)) if needs[5] else None
            slope = self.numbers[2] if slopes is None else slopes
            gradient, of_bias = pointwise.through_activation(
                gradient, note.channels_last, activation, before, slope, sums, route
            )
        return total([gradient, *late], note.channels_last) if late else gradient, of_bias, of_slopes


def _summed_as(vector: Tensor, terms: Tensor) -> Any:
    return pointwise.channel_sums(terms, vector.dtype, DIFFERENTIABLE).sum_to_size(vector.shape)


class _FusedLayer(torch.autograd.Function):
    """An eager call as one node of autograd. It takes the six operands, then a recipe and a route."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Any]:
        operands, recipe, route = arguments[:6], *arguments[6:]
        (output, kept, _), saved, note = recipe.record(operands, ctx.needs_input_grad, route)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.call = recipe, route, note, [each is not None for each in operands]
        return output, kept

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, kept_gradient: Tensor | None) -> tuple[Any, ...]:
        if gradient is None and kept_gradient is None:
            return (None,) * 8
        (recipe, route, note, present), saved, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        if route is DIRECT:
            route = route_for(gradient, kept_gradient)
            needs = _asked_for(ctx, present) if route is DIRECT else needs
        if torch.is_grad_enabled() or transformed():
            route = DIFFERENTIABLE
        if route is DIRECT and kept_gradient is None and needs[0] and not any(needs[1:]):
            assert gradient is not None
            if (of_input := _in_one_launch(recipe, gradient, saved, note)) is not None:
                return of_input, *[None] * 7
        shares = () if gradient is None else (gradient,), () if kept_gradient is None else (kept_gradient,)
        of_input, *others = recipe.backward(shares, saved, note, needs, route)
        if isinstance(of_input, InputGradient):
            of_input = convolution.input_gradient(*of_input, route)
        return of_input, *others, None, None


# Function.apply first does some microseconds of work for torch.func, which never gets here.
fused_layer: Callable[..., tuple[Tensor, Any]] = bare_apply(_FusedLayer)


def _in_one_launch(recipe: Recipe, gradient: Tensor, saved: Sequence[Any], note: Note) -> Any:
    """A frozen layer's input gradient may apply the mask as it loads. None if it does not."""
    _, weight, scale, _, before, mask = saved
    unscaled = scale is None and recipe.numbers[0] == 1
    if mask is None or before is not None or not unscaled or gradient.stride(1 if note.channels_last else -1) != 1:
        return None
    mask = mask if recipe.epilogue.activation else mask | PASS_BITS
    return convolution.masked_input_gradient(recipe.layer, gradient, mask, weight, *note.input)


def _asked_for(ctx: Any, present: Sequence[bool]) -> list[bool]:
    """`needs_input_grad` also names the operands that `torch.autograd.grad` or `backward(inputs=...)` leave out."""
    needs = [False] * len(present)
    for (node, _), index in zip(ctx.next_functions, compress(count(), present), strict=True):
        # Beside the weight's gradient, the bias's costs less than the question does.
        needs[index] = node is not None and ((index == 2 and needs[1]) or _will_run(node))
    return needs


def _will_run(node: Any) -> bool:
    try:
        return bool(will_run_node(node))
    except RuntimeError:  # its answer for a leaf whose gradient torch.autograd.grad returns
        return True


def unfused(layer: Layer, epilogue: Epilogue, tensors: tuple[Any, ...], numbers: Numbers) -> tuple[Tensor, Any]:
    """The output and the kept tensor from our sums and PyTorch's operations, rounded once as the kernels round."""
    input, weight, bias, scale, residual, slopes = tensors
    alpha, beta, slope = numbers
    outputs_of(*read(tensors, real=False), input.is_cuda, layer, epilogue)
    value = convolution.sums(layer, input, weight, epilogue.channels_last)
    dtype = value.dtype if epilogue.wide else input.dtype
    if alpha != 1:
        value = value * alpha
    if scale is not None:
        value = value * per_channel(scale, value)
    if bias is not None:
        value = value + per_channel(bias, value)
    if residual is not None:
        value = value.add(residual, alpha=beta)
    after = activated(epilogue.activation, value, slope if slopes is None else slopes).to(dtype)
    kept = {None: None, "after": after, "before": value}[epilogue.keep]
    return F.max_pool2d(after, 2) if epilogue.pool else after, None if kept is None else kept.to(dtype, copy=True)

"""A convolution or a linear layer, with all that is fused into it, as a step of a region."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vggkernels.ops import convolution, pointwise, vendor
from vggkernels.ops.activations import activated
from vggkernels.ops.dispatch import DIFFERENTIABLE, DIRECT, route_for
from vggkernels.ops.layer import Note, Recipe
from vggkernels.ops.passes import has_rows
from vggkernels.ops.shares import Share
from vggkernels.planner.arguments import DEFAULT_BETA, Epilogue, Layer, Margin, Shape, after_frames, outputs_of
from vggkernels.planner.problem import VECTOR_BYTES, Layout
from vggkernels.runtime.operands import DTYPES, read

EARLIER_FRAMES = 6  # their place among the operands


@dataclass(frozen=True)
class LayerStep:
    """Reads input, weight, bias, scale, residual and slopes. Writes the output, the kept tensor and the mask.

    A causal 3-D layer without gradients also reads the frames that come before its input.
    """

    name: str
    parts: tuple[str, ...]  # what was fused, in words
    layer: Layer
    epilogue: Epilogue
    alpha: float = 1.0
    slope: float = 0.0
    activates_in_place: bool = False  # so that PyTorch too would save the output, and not what came before
    upsamples: bool = False  # its weight is a 3×3 filter that `upsampling` has spread
    leaves_moments: bool = False  # in place of the mask, for a norm
    lends_pool: bool = False  # `Pooled` differentiates the pool, outside the region
    master_channels_last: bool | None = None  # of the float32 weight, if the region casts that itself
    why_not_fp8: str = ""  # where the user has asked for it

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        return self.write(operands, None)

    def write(self, operands: Sequence[Any], out: Tensor | None) -> Sequence[Any]:
        numbers = self.recipe.numbers
        if earlier_frames := operands[EARLIER_FRAMES:]:
            operands = (as_vectors(operands[0]), *operands[1:EARLIER_FRAMES], as_vectors(earlier_frames[0]))
        return convolution.forward(self.layer, self.epilogue, operands, numbers, DIRECT, out, self.leaves_moments)

    def shape(self, operands: Sequence[Any]) -> Shape:
        own, extra = read(operands[:EARLIER_FRAMES])
        layer = self.layer
        if earlier_frames := operands[EARLIER_FRAMES:]:
            layer = after_frames(layer, own, read(earlier_frames)[0].input)
        return outputs_of(own, extra, operands[0].is_cuda, layer, self.epilogue).output.shape

    def differentiable(self, needs: Sequence[bool]) -> Sequence[bool]:
        return any(needs) and not self.lends_pool, any(needs), False

    def record(
        self, operands: Sequence[Any], needs: Sequence[bool], out: Tensor | None
    ) -> tuple[Sequence[Any], Any, Any]:
        return self.recipe.record(operands, needs, DIRECT, out, self.leaves_moments)

    def backward(
        self, shares: Sequence[Sequence[Share]], saved: Sequence[Any], note: Note, needs: Sequence[bool]
    ) -> Sequence[Share | None]:
        if self.master_channels_last is not None:
            note = note._replace(weight=(note.weight[0], self.master_channels_last), wide_weight=True)
        return self.recipe.backward(shares, saved, note._replace(channels_last=True), needs)

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The same results from PyTorch's own operations."""
        x, weight, bias, scale, residual, slopes = operands
        layer, (activation, pool, keep, *_) = self.layer, self.epilogue
        if scale is not None:
            zeros, gain = torch.zeros_like(scale), scale if self.alpha == 1 else scale * self.alpha
            before = F.batch_norm(_layer_in_pytorch(layer, x, weight, None), zeros, zeros, gain, bias, eps=1.0)
        elif self.alpha == 1:
            before = _layer_in_pytorch(layer, x, weight, None if bias is None else bias.to(x.dtype))
        else:
            before = _layer_in_pytorch(layer, x, weight, None) * self.alpha
            before = before if bias is None else before + bias.to(x.dtype).view(-1, *[1] * layer.rank)
        if residual is not None:
            before = before + residual
        after = activated(activation, before, self.slope if slopes is None else slopes)
        return F.max_pool2d(after, 2) if pool else after, before if keep == "before" else after, None

    @functools.cached_property
    def recipe(self) -> Recipe:
        return Recipe.of(self.layer, self.epilogue, (self.alpha, DEFAULT_BETA, self.slope), self.activates_in_place)


def by_cudnn(step: object) -> bool:
    return isinstance(step, LayerStep) and step.layer.plan == vendor.PLAN


def as_vectors(frames: Tensor) -> Tensor:
    """As TMA reads them. Frames that the model has cached outside the graph have the layout that PyTorch gives them."""
    layout = Layout.of(frames.shape, frames.stride(), not frames.data_ptr() % VECTOR_BYTES)
    readable = layout.has_vectors(DTYPES[frames.dtype]) and has_rows(frames, "")
    return frames if readable else pointwise.relaid(frames, True)[0]


def _layer_in_pytorch(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if not layer.rank:
        return F.linear(x, weight, bias)
    if isinstance(layer.padding, tuple) and isinstance(layer.padding[0], Margin):
        x, layer = F.pad(x, [each for margin in layer.padding[::-1] for each in margin]), layer._replace(padding=0)
    if layer.transposed:
        steps = (layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation)
        return getattr(F, f"conv_transpose{layer.rank}d")(x, weight, bias, *steps)
    return getattr(F, f"conv{layer.rank}d")(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


class Pooled(torch.autograd.Function):
    """Makes a pool that a layer has already computed a function of that layer's unpooled output."""

    @staticmethod
    def forward(ctx: Any, unpooled: Tensor, pooled: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.channels_last = pointwise.channels_innermost(unpooled)
        return pooled.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        winners, route = (
            ctx.saved_tensors[0] | pointwise.PASS_BITS,
            DIFFERENTIABLE if torch.is_grad_enabled() or route_for(gradient) is not DIRECT else DIRECT,
        )
        return pointwise.through_mask(gradient, ctx.channels_last, winners, route=route)[0], None, None


def pooled_from(unpooled: Tensor, pooled: Tensor, mask: Tensor | None) -> Tensor:
    """There is no mask if nothing needed a gradient."""
    return pooled if mask is None else Pooled.apply(unpooled, pooled, mask)

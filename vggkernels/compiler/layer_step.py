"""A convolution or a linear layer with all that is fused into it: its launch, its gradients and its meaning."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vggkernels import _torch
from vggkernels.compiler.gradients import PASS_BITS, InputGradient, Share, total, unpooled_total
from vggkernels.ops import primitives
from vggkernels.planner.arguments import Epilogue, Layer

ACTIVATION_NAMES = {"relu": "ReLU", "leaky_relu": "leaky ReLU", "prelu": "PReLU", "silu": "SiLU"}
_MASKED = (None, "relu")  # a mask is all that their gradient needs
_aten = torch.ops.aten


@dataclass(frozen=True)
class LayerStep:
    """Reads input, weight, bias, scale, residual and slopes. Writes the output, the kept tensor and the mask."""

    name: str
    parts: tuple[str, ...]  # what was fused, in words
    layer: Layer
    epilogue: Epilogue
    alpha: float = 1.0
    slope: float = 0.0
    activates_in_place: bool = False  # so that PyTorch too would save the output, and not what came before
    lends_pool: bool = False  # `Pooled` differentiates the pool, outside the region

    def run(self, operands: Sequence[Any], epilogue: Epilogue | None = None) -> Sequence[Any]:
        x, weight, bias, scale, residual, slopes = operands
        epilogue = epilogue or self.epilogue
        return primitives.forward(
            self.layer, x, weight, bias, epilogue, scale, residual, slopes, self.alpha, 1.0, self.slope
        )

    def differentiable(self, needs: Sequence[bool]) -> Sequence[bool]:
        return any(needs) and not self.lends_pool, any(needs), False

    def record(self, operands: Sequence[Any], needs: Sequence[bool]) -> tuple[Sequence[Any], Any, Any]:
        """The results, the tensors to save and a note. Of a frozen layer's activations only the mask is saved."""
        x, weight, bias, scale, _, slopes = operands
        output, kept, mask = results = self.run(operands, self._recording_epilogue)
        activations = None if self.epilogue.activation in _MASKED else output if self._sign_survives else kept
        saved = (x if needs[1] or needs[3] else None, weight, scale, slopes, mask, activations)
        return results, saved, (x.shape, primitives.channels_innermost(x), None if bias is None else bias.dtype)

    def backward(
        self, shares: Sequence[Sequence[Share]], saved: Sequence[Any], note: Any, needs: Sequence[bool]
    ) -> Sequence[Share | None]:
        x, weight, scale, slopes, mask, activations = saved
        shape, channels_last, bias_dtype = note
        gradient, of_slopes = self._before_activation(shares[0], shares[1], mask, activations, slopes, needs[5])
        of_input = of_weight = of_scale = None
        factors = None if scale is None else scale.view(self._per_output(weight))
        if needs[0]:
            scaled = weight if factors is None else torch.mul(weight, factors, out=torch.empty_like(weight))
            of_input = InputGradient(self.layer, gradient, scaled, shape, channels_last, self.alpha)
        if needs[1] or needs[3]:
            innermost = primitives.channels_innermost(weight) and not weight.is_contiguous()
            of_weight = primitives.weight_gradient(self.layer, x, gradient, weight.shape, innermost)
            if self.alpha != 1:
                of_weight *= self.alpha
            if needs[3]:  # the sums before the scale are linear in the weights, so they need not be saved
                of_scale = (of_weight.to(scale.dtype) * weight).sum_to_size(self._per_output(weight)).flatten()
            if factors is not None:
                of_weight *= factors
        of_bias = primitives.bias_gradient(gradient, bias_dtype) if needs[2] else None
        return of_input, of_weight, of_bias, of_scale, gradient, of_slopes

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
        extra: dict[str, list[Any]] = {
            "leaky_relu": [self.slope],
            "prelu": [None if slopes is None else slopes.to(x.dtype)],
        }
        after = getattr(F, activation)(before, *extra.get(activation, [])) if activation else before
        return F.max_pool2d(after, 2) if pool else after, before if keep == "before" else after, None

    @functools.cached_property
    def _recording_epilogue(self) -> Epilogue:
        activation, pool, keep, *_ = self.epilogue
        keep = keep if activation in _MASKED or self._sign_survives else "before"
        return self.epilogue._replace(mask=activation == "relu" or bool(pool), keep=keep)

    @property
    def _sign_survives(self) -> bool:
        return self.activates_in_place and self.epilogue.activation == "leaky_relu" and self.slope >= 0

    def _per_output(self, weight: Tensor) -> list[int]:
        return [size if dim == int(self.layer.transposed) else 1 for dim, size in enumerate(weight.shape)]

    def _before_activation(
        self, output: Sequence[Share], kept: Sequence[Share], mask: Any, activations: Any, slopes: Any, learns: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The gradient there, and that of the slopes."""
        activation, pool, keep, *_ = self.epilogue
        after, before = (kept, ()) if keep == "after" else ((), kept)
        if not output and not after:
            return total(before, None, True), None
        of_slopes = None
        if pool:
            gradient = unpooled_total(output, after, mask if activation else mask | PASS_BITS)
        else:
            gradient = total(output, mask, True)
        if activation == "leaky_relu":
            gradient = _aten.leaky_relu_backward(gradient, activations, self.slope, self._sign_survives)
        elif activation == "silu":
            gradient = _aten.silu_backward(gradient, activations)
        elif activation == "prelu":
            per_channel = slopes.to(gradient.dtype).view(-1, *[1] * self.layer.rank)
            gradient, terms = _torch.prelu_backward(gradient, activations, per_channel)
            of_slopes = terms.sum_to_size(per_channel.shape).view(slopes.shape) if learns else None
        return (total([gradient, *before], None, True) if before else gradient), of_slopes


def _layer_in_pytorch(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not layer.rank:
        return F.linear(x, weight, bias)
    if layer.transposed:
        return F.conv_transpose2d(
            x, weight, bias, layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
        )
    return F.conv2d(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


class Pooled(torch.autograd.Function):
    """Makes a pool that a layer has already computed a function of that layer's unpooled output."""

    @staticmethod
    def forward(ctx: Any, unpooled: Tensor, pooled: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.channels_last = primitives.channels_innermost(unpooled)
        return pooled.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        winners = ctx.saved_tensors[0] | PASS_BITS
        if not torch.is_grad_enabled():
            return primitives.pointwise_gradient(gradient, ctx.channels_last, winners)[0], None, None
        won = primitives.pointwise_gradient(torch.ones_like(gradient), ctx.channels_last, winners)[0]
        spread = gradient.repeat_interleave(2, 2).repeat_interleave(2, 3)
        return won * F.pad(spread, (0, won.shape[3] % 2, 0, won.shape[2] % 2)), None, None


def pooled_from(unpooled: Tensor, pooled: Tensor, mask: Tensor | None) -> Tensor:
    """There is no mask if nothing needed a gradient."""
    return pooled if mask is None else Pooled.apply(unpooled, pooled, mask)  # type: ignore[no-untyped-call]

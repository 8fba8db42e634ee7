"""Add up the gradient of a tensor from its readers' shares, in as few passes over it as can be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from vggkernels.ops import primitives
from vggkernels.planner.arguments import Layer, Shape

PASS_BITS = 0x0F  # of a mask's byte


class InputGradient(NamedTuple):
    """A convolution's share, put off so that its epilogue can add another share and apply a mask."""

    layer: Layer
    gradient: Tensor
    weight: Tensor
    shape: Shape
    channels_last: bool  # of the input
    alpha: float

    def compute(self, channels_last: bool, mask: Tensor | None, residual: Tensor | None) -> Tensor:
        return primitives.input_gradient(*self[:4], channels_last, mask, residual, alpha=self.alpha)


# A share that is not computed until it is needed takes no memory until then.
Share: TypeAlias = Tensor | InputGradient | Callable[[], Tensor]


def total(shares: Sequence[Share], mask: Tensor | None = None, channels_last: bool | None = None) -> Tensor:
    """The sum of one share or more, with zeros where ReLU cut. Its layout is the input's unless one is asked for."""
    convolutions = [share for share in shares if isinstance(share, InputGradient)]
    result = None
    for share in shares:
        if not isinstance(share, InputGradient):
            term = _dense(share) if isinstance(share, Tensor) else share()
            result = term if result is None else result + term
    for share in convolutions:
        layout = share.channels_last if channels_last is None else channels_last
        result = share.compute(layout, mask if share is convolutions[-1] else None, result)
    assert result is not None
    return result if convolutions or mask is None else primitives.pointwise_gradient(result, True, mask)[0]


def unpooled_total(pooled: Sequence[Share], unpooled: Sequence[Share], mask: Tensor) -> Tensor:
    """The same for a tensor that is read both through a pool and as it is."""
    if not pooled:
        return total(unpooled, mask, True)
    residual = total(unpooled, None, True) if unpooled else None
    if len(pooled) == 1 and isinstance(pooled[0], InputGradient):
        return pooled[0].compute(True, mask, residual)
    return primitives.pointwise_gradient(total(pooled, None, True), True, mask, residual)[0]


def _dense(gradient: Tensor) -> Tensor:
    """The fast kernels do not take the broadcast gradient of a sum, or the slice that a concatenation hands back."""
    if gradient.dim() == 4 and gradient.stride(1) == 1:
        return gradient.contiguous(memory_format=torch.channels_last)
    return gradient.contiguous()

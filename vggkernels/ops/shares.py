"""Add up the gradient of a tensor from its readers' shares, in as few passes over it as can be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from vggkernels.ops import convolution, pointwise
from vggkernels.ops.dispatch import DIRECT, Route
from vggkernels.planner.arguments import Layer, Shape
from vggkernels.planner.problem import VECTOR_BYTES, Layout
from vggkernels.runtime.operands import DTYPES


class InputGradient(NamedTuple):
    """A convolution's share, put off so that its epilogue can add another share and apply a mask."""

    layer: Layer
    gradient: Tensor
    weight: Tensor
    shape: Shape
    channels_last: bool  # of the input

    def compute(self, channels_last: bool | None, residual: Tensor | None, mask: Tensor | None = None) -> Any:
        layout = self.channels_last if channels_last is None else channels_last
        if residual is not None:  # the fast stores do not take the broadcast gradient of a sum
            residual = laid_out(residual, pointwise.channels_innermost(residual))
        return convolution.input_gradient(*self[:4], layout, DIRECT, mask, residual)

    def can_apply(self, mask: Tensor) -> bool:
        """No convolution kernel un-pools to an odd size."""
        return self.layer.rank != 2 or mask.shape[1] == self.shape[2] or not (mask.shape[1] | mask.shape[2]) % 2


class Summed(NamedTuple):
    """A share whose kernel has also summed each of its channels, as a bias's gradient needs."""

    gradient: Tensor
    sums: Callable[[], Tensor]

    def __call__(self) -> Tensor:
        return self.gradient


# A share that is not computed until it is needed takes no memory until then.
Share: TypeAlias = Tensor | InputGradient | Callable[[], Tensor]


def in_order(shares: Sequence[Share]) -> list[Share]:
    """Convolutions come last, since they add what came before at no cost."""
    return sorted(shares, key=lambda share: isinstance(share, InputGradient))


def total(shares: Sequence[Share], channels_last: bool | None = None) -> Any:
    """The sum, or None of no share. A convolution writes its input's layout unless one is asked for."""
    result = None
    for share in in_order(shares):
        if isinstance(share, InputGradient):
            result = share.compute(channels_last, result)
        else:
            term = share if isinstance(share, Tensor) else share()
            result = term if result is None else result + term
    return result


def masked_total(
    pooled: Sequence[Share],
    unpooled: Sequence[Share],
    mask: Tensor,
    channels_last: bool,
    sums: torch.dtype | None,
    route: Route,
) -> tuple[Tensor, Any]:
    """The sum behind the mask of ReLU and a pool. Its channels' totals come with it where they cost nothing."""
    if not pooled:
        *unpooled, last = in_order(unpooled)
        pooled = [last]
    residual = total(unpooled, channels_last)
    if len(pooled) == 1 and isinstance(share := pooled[0], InputGradient) and share.can_apply(mask):
        return share.compute(channels_last, residual, mask), None
    return pointwise.through_mask(total(pooled, channels_last), channels_last, mask, residual, sums, route)


def laid_out(gradient: Tensor, channels_last: bool, route: Route = DIRECT) -> Tensor:
    if not channels_last:
        return gradient.contiguous()
    if route is DIRECT and _has_rows(gradient):
        return gradient
    return gradient.movedim(1, -1).contiguous().movedim(-1, 1)


def _has_rows(gradient: Tensor) -> bool:
    """Whether it is channels_last, or whole vectors of such a tensor's channels, as a concatenation's shares are."""
    if gradient.dim() == 4 and gradient.is_contiguous(memory_format=torch.channels_last):
        return True
    layout = Layout.of(gradient.shape, gradient.stride(), not gradient.data_ptr() % VECTOR_BYTES)
    sliced = layout.pitch > layout.size.c and layout.folds("nzyx") and layout.has_vectors(DTYPES[gradient.dtype])
    return sliced or (layout.folds("nzyxc") and layout.is_dense)

"""A norm, or none, with the terms, the residual and the activation after it: its launches and its gradient rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from vggkernels import runtime
from vggkernels.ops import pointwise
from vggkernels.ops.activations import MASKED, activated, per_channel
from vggkernels.ops.dispatch import DIRECT
from vggkernels.ops.passes import Pass, as_rows, has_rows, new_rows, through_rows
from vggkernels.ops.shares import Share, Summed, masked_total, total
from vggkernels.planner.arguments import DEFAULT_NUMBERS, Numbers, Shape, dense
from vggkernels.planner.problem import VECTOR_BYTES, Dtype
from vggkernels.planner.simt.norm import (
    Norm,
    OverChannels,
    OverGroups,
    describe_narrow_norm,
    describe_norm,
    describe_norm_gradient,
    describe_pixel_terms,
    describe_statistics,
)

OF_SCALE, OF_BIAS, OF_INPUT = range(3)  # the blocks of a gradient's sums


class Guarded(NamedTuple):
    """Moments that no longer hold if the guard is raised."""

    moments: Any
    guard: Tensor


class Operands(NamedTuple):
    """The three vectors may differ by image, except in BatchNorm and in a norm over channels, which have no shift."""

    x: Any
    shift: Any = None
    scale: Any = None
    bias: Any = None
    residual: Any = None
    moments: Any = None  # that the input's layer may have left
    running_mean: Any = None
    running_var: Any = None


@dataclass(frozen=True)
class NormPass(Pass):
    """activation(alpha * scale * norm(x + beta * shift) + bias + residual).

    Its gradient saves x if a mask will not do, and computes the rest again.
    """

    norm: Norm = None
    activation: str | None = None
    numbers: Numbers = DEFAULT_NUMBERS

    def write(self, operands: Sequence[Any], out: Tensor) -> Sequence[Any]:
        self._launch(Operands(*operands), out, masks=False)
        return (out,)

    def has_gradient_rule(self, adds: bool) -> bool:
        """After a residual the activation needs a mask, which a norm over channels does not write."""
        return not (adds and self.activation) or (self.activation in MASKED and not isinstance(self.norm, OverChannels))

    def reads_input_again(self, scaled: bool) -> bool:
        """Whether its gradient needs x."""
        return bool(self.norm) or scaled or self.activation not in MASKED

    def record(self, operands: Sequence[Any], needs: Sequence[bool], out: Tensor) -> tuple[Sequence[Any], Any, Any]:
        own = Operands(*operands)
        again = self.reads_input_again(own.scale is not None)
        statistics, mask = self._launch(own, out, masks=bool(self.activation) and not (again and own.residual is None))
        return (out,), (own.x if again else None, *own[1:4], statistics, mask), None

    def backward(
        self, shares: Sequence[Sequence[Share]], saved: Sequence[Any], note: None, needs: Sequence[bool]
    ) -> Sequence[Share | None]:
        """The last of `shares` are those that x has so far. It takes out those that it can add at no cost."""
        own, (statistics, mask) = Operands(*saved[:4]), saved[4:6]
        gradient = total(shares[0], True) if mask is None else masked_total((), shares[0], mask, True, None, DIRECT)[0]
        activation, sums = self.activation if mask is None else None, None
        if own.x is None:
            of_x: Any = pointwise.through_scale(gradient, None, self.numbers[0], gradient.dtype, DIRECT)
            if needs[1] or needs[3]:
                sums = self._differentiate(own._replace(x=gradient), None, None, gradient, (), None)
        else:
            addends = _addends(shares[-1], self._axes, isinstance(self.norm, OverGroups)) if needs[0] else ()
            of_x = new_rows(own.x, tuple(own.x.shape)) if needs[0] else None
            sums = self._differentiate(own, statistics, activation, gradient, addends, of_x)
            if needs[0] and not addends:
                of_x = Summed(of_x, partial(_row, sums, OF_INPUT, of_x.shape[1:2]))
        blocks = zip((OF_INPUT, OF_SCALE, OF_BIAS), own[1:4], needs[1:4], strict=True)
        of_shift, of_scale, of_bias = (_as_vector(sums, block, each) if need else None for block, each, need in blocks)
        if of_shift is not None and self.numbers[1] != 1:
            of_shift = of_shift * self.numbers[1]
        return Operands(of_x, of_shift, of_scale, of_bias, gradient)[: len(needs)]

    def _differentiate(
        self,
        own: Operands,
        statistics: Any,
        activation: str | None,
        gradient: Tensor,
        addends: Sequence[Tensor],
        out: Any,
    ) -> Any:
        """Returns the blocks of sums."""
        x, options = self._rows(own.x), (self.norm, activation)
        tensors = (own.bias, own.scale, self._rows(gradient), own.shift)
        if isinstance(self.norm, OverChannels):
            statistics = runtime.run(describe_pixel_terms, options, (x, None, *tensors, None), self.numbers)[1]
        first, further = (*addends, None, None)[:2]
        return runtime.run(
            describe_norm_gradient, options, (x, further, *tensors, statistics), self.numbers, out, first
        )[1]

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        """It leaves the running statistics alone."""
        x, shift, scale, bias, residual = operands[:5]
        (alpha, beta, slope), dtype = self.numbers, x.dtype
        shift, scale, bias = (
            each if each is None or each.dim() > 1 else per_channel(each, x) for each in (shift, scale, bias)
        )
        x = _normalised(x if shift is None else x.add(shift, alpha=beta), self.norm)
        x = x if alpha == 1 else x * alpha
        x = x if scale is None else x * scale
        for addend in (bias, residual):
            x = x if addend is None else x + addend
        return (activated(self.activation, x, slope).to(dtype),)

    @property
    def _axes(self) -> str:
        return "nzyx" if isinstance(self.norm, OverGroups) and self.norm.batch else "zyx"

    def _rows(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else as_rows(tensor, self._axes)

    def _launch(self, own: Operands, out: Tensor, masks: bool) -> tuple[Any, Any]:
        """Returns the statistics and ReLU's mask, or None for each."""
        tensors = self.pass_operands(own)
        with through_rows(out, self._axes) as rows:
            mask = runtime.run(describe_norm, (self.norm, self.activation, masks), tensors, self.numbers, rows)[1]
        return tensors[-1], mask

    def pass_operands(self, own: Operands) -> tuple[Any, ...]:
        """Launches the statistics, which come last."""
        x, statistics = self._rows(own.x), None
        if isinstance(self.norm, OverGroups):
            moments, guard = own.moments if isinstance(own.moments, Guarded) else (own.moments, None)
            tensors = (x, None, own.running_mean, own.running_var, None, own.shift, moments)
            statistics = runtime.run(describe_statistics, (self.norm,), tensors, self.numbers, control=guard)[1]
        return x, None, own.bias, own.scale, self._rows(own.residual), own.shift, statistics

    def write_narrow(self, tensors: Sequence[Any], out: Tensor, dtype: Dtype, control: Tensor) -> None:
        runtime.run(
            describe_narrow_norm, (self.norm, self.activation, dtype), tensors, self.numbers, out, control=control
        )

    def write_guarded(self, tensors: Sequence[Any], out: Tensor, guard: Tensor) -> None:
        runtime.run(describe_norm, (self.norm, self.activation, False), tensors, self.numbers, out, control=guard)


def _row(sums: Any, block: int, shape: Shape) -> Tensor:
    """A vector's gradient is the sum for all images, or else those for each."""
    _, rows, channels = sums.shape
    first = block * rows + (math.prod(shape) > channels)
    return runtime.view(sums, shape, dense(shape, 0, False).strides, first * channels)


def _as_vector(sums: Any, block: int, vector: Tensor) -> Tensor:
    return _row(sums, block, vector.shape).to(vector.dtype)


def _addends(shares: Any, axes: str, takes_two: bool) -> list[Tensor]:
    """The first may be some channels of a wider tensor, as a concatenation's shares are. The other is dense."""

    def take(accepts: Callable[[Tensor], bool]) -> list[Tensor]:
        tensors = (share.gradient if isinstance(share, Summed) else share for share in shares)
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, Tensor) and accepts(tensor):
                del shares[index]
                return [tensor]
        return []

    def is_dense(share: Tensor) -> bool:
        in_layout = share.stride() == dense(share.shape, share.dim() - 2, True).strides
        return in_layout and not share.data_ptr() % VECTOR_BYTES

    further = take(is_dense) if takes_two else []
    return take(lambda share: has_rows(share, axes)) + further


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    if not norm:
        return x
    if isinstance(norm, OverGroups):
        if norm.batch:
            return F.batch_norm(x, None, None, training=True, eps=norm.epsilon)
        return F.group_norm(x.contiguous(), norm.groups, eps=norm.epsilon)
    rows, channels = x.movedim(1, -1), x.shape[1]
    if norm.floor:
        return F.normalize(x, eps=norm.floor)
    function = F.layer_norm if norm.centres else F.rms_norm
    normal = function(rows, [channels], eps=norm.epsilon * norm.divisor / channels).movedim(-1, 1)
    return normal if norm.divisor == channels else normal * math.sqrt(norm.divisor / channels)

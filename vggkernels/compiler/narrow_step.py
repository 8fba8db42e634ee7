"""A layer that multiplies in FP8 or fp16, since a norm bounds its input. csrc/simt/narrowing.h explains the method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.compiler.layer_step import EARLIER_FRAMES, LayerStep, as_vectors
from vggkernels.ops import convolution, narrow
from vggkernels.ops.norm_pass import Guarded, NormPass, Operands
from vggkernels.ops.passes import new_rows
from vggkernels.planner.arguments import Shape, dense
from vggkernels.planner.describe import describe_forward
from vggkernels.planner.problem import Dtype
from vggkernels.planner.simt.narrowing import describe_factors, describe_narrow_weights

_COPY = NormPass("", ())


@dataclass(frozen=True, kw_only=True)
class NarrowStep(LayerStep):
    """Its operands are the layer's, and then the norm's after its input. It has no gradient.

    If it `normalises`, it stands for the norm too, and reads that one's input. Otherwise it copies the norm's output.
    """

    dtype: Dtype
    norm: NormPass
    normalises: bool
    layer_operands: int

    @property
    def guarded(self) -> bool:
        """fp16 must be as good as TF32 on tiny values too, and nothing bounds the frames that a model has cached."""
        return self.dtype is Dtype.float16 or self.layer_operands > EARLIER_FRAMES

    def shape(self, operands: Sequence[Any]) -> Shape:
        return super().shape(operands[: self.layer_operands])

    def write(self, operands: Sequence[Any], out: Tensor | None) -> Sequence[Any]:
        x, weight, bias, scale, residual, _, *earlier = operands[: self.layer_operands]
        x, *earlier = map(as_vectors, (x, *earlier))
        of_norm = Operands(x, *operands[self.layer_operands :])
        control = self._factors(of_norm)
        filters, scales, biases = self._filters(weight, bias, scale, control)
        small, x = self._normalised(of_norm, control) if self.normalises else (self._joined((*earlier, x), control), x)
        epilogue, numbers = self.epilogue._replace(result=narrow.name_of(x.dtype), rounded=True), self.recipe.numbers
        tensors = (small, filters, biases, scales, residual, None)
        layer = self.layer._replace(tf32=False)
        output, _, moments = convolution.forward(
            layer, epilogue, tensors, numbers, out=out, moments=self.leaves_moments
        )
        if not self.guarded:
            return output, None, moments
        options, tensors = (self.layer, self.epilogue, self.alpha != 1), (x, weight, bias, scale, residual, None)
        runtime.run(describe_forward, options, (*tensors, None), numbers, output, next(iter(earlier), None), control)
        return output, None, None if moments is None else Guarded(moments, control)

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        x, *others = operands[: self.layer_operands]
        x = self.norm.reference([x, *operands[self.layer_operands :]])[0] if self.normalises else x
        return super().reference([x, *others])

    def _factors(self, own: Operands) -> Any:
        tensors = (own.x, None, own.bias, own.scale, None, None, None)
        return runtime.run(describe_factors, (self.norm.norm, self.dtype), tensors, self.norm.numbers)[1]

    def _filters(self, weight: Tensor, bias: Any, scale: Any, control: Tensor) -> tuple[Any, ...]:
        """The narrow weights, and the scale and the bias that go with them. The layer's launch has its alpha."""
        tensors = (weight, None, bias, scale, None, None, None)
        filters, terms, _ = runtime.run(describe_narrow_weights, (self.dtype,), tensors, _COPY.numbers, control=control)
        return filters, *(runtime.view(terms, weight.shape[:1], (1,), row * len(weight)) for row in range(2))

    def _normalised(self, own: Operands, control: Tensor) -> tuple[Tensor, Tensor]:
        """The narrow input, and the full one that a raised guard writes over it."""
        shape, tensors, dtype = tuple(own.x.shape), self.norm.pass_operands(own), getattr(torch, self.dtype.name)
        strides = dense(shape, len(shape) - 2, True).strides
        full = new_rows(own.x, shape) if self.guarded else own.x
        small = (
            runtime.view(full, shape, strides, 0, dtype)
            if self.guarded
            else runtime.allocate(full, shape, strides, dtype)
        )
        self.norm.write_narrow(tensors, small, self.dtype, control)
        if self.guarded:
            self.norm.write_guarded(tensors, full, control)
        return small, full

    def _joined(self, parts: Sequence[Tensor], control: Tensor) -> Tensor:
        """The narrow copies, one after another along the depth."""
        images, channels, _, *plane = parts[0].shape
        shape, start = (images, channels, sum(part.shape[2] for part in parts), *plane), 0
        strides = dense(shape, len(shape) - 2, True).strides
        whole = runtime.allocate(parts[0], shape, strides, getattr(torch, self.dtype.name))
        for part in parts:
            place = runtime.view(whole, part.shape, strides, start * strides[2])
            _COPY.write_narrow(_COPY.pass_operands(Operands(part)), place, self.dtype, control)
            start += part.shape[2]
        return whole

"""GroupNorm and InstanceNorm with their activation, for inference: the launch and its meaning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from vggkernels import runtime
from vggkernels.ops.activations import activated
from vggkernels.ops.pointwise import relaid
from vggkernels.planner.arguments import DEFAULT_ALPHA, DEFAULT_BETA, dense
from vggkernels.planner.describe import describe_norm
from vggkernels.planner.problem import VECTOR_BYTES


@dataclass(frozen=True)
class NormStep:
    """Reads the input, the scale and the bias, none of which needs a gradient. Writes the output."""

    name: str
    parts: tuple[str, ...]
    groups: int
    epsilon: float
    activation: str | None = None
    slope: float = 0.0
    channels_last: bool = True  # of the output

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        x, scale, bias = operands
        tensors = (x if _in_fast_layout(x) else relaid(x, True)[0], None, bias, scale, None, None, None)
        options, numbers = (self.groups, self.epsilon, self.activation), (DEFAULT_ALPHA, DEFAULT_BETA, self.slope)
        output = runtime.run(describe_norm, options, tensors, numbers)[0]
        return (output if self.channels_last else relaid(output, False)[0],)

    def differentiable(self, needs: Sequence[bool]) -> Sequence[bool]:
        return (False,)

    def reference(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The same result from PyTorch's own operations."""
        x, *vectors = operands
        common = next((vector.dtype for vector in vectors if vector is not None), x.dtype)
        normal = F.group_norm(x.to(common), self.groups, vectors[0], vectors[1], self.epsilon)
        return (activated(self.activation, normal, self.slope).to(x.dtype),)


def _in_fast_layout(x: Tensor) -> bool:
    wanted = dense(x.shape, x.dim() - 2, True).strides
    alike = all(size == 1 or step == other for size, step, other in zip(x.shape, x.stride(), wanted, strict=True))
    return alike and not x.data_ptr() % VECTOR_BYTES

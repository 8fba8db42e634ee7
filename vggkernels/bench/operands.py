"""Seeded random operands for a case."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vggkernels.bench.layers import Case


class Operands(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor


def random_operands(case: Case, count: int, seed: int, device: torch.device) -> list[Operands]:
    """`count` independent sets of normal data, with weights scaled so that the outputs have unit variance too."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(shape: tuple[int, ...], deviation: float = 1.0) -> Tensor:
        values = torch.empty(math.prod(shape), dtype=case.precision.dtype, device=device)
        values.normal_(0.0, deviation, generator=generator)
        return values.as_strided(shape, case.strides(shape))

    weight_shape = case.layer.weight_shape
    deviation = 1 / math.sqrt(math.prod(weight_shape[1:]))
    return [
        Operands(normal(case.input_shape), normal(weight_shape, deviation), normal((case.layer.outputs,)))
        for _ in range(count)
    ]

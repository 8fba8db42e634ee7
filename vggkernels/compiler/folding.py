"""Turn BatchNorms into a scale and a bias. This runs on every call, so it takes few launches however many there are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

Vectors = Sequence[Tensor]


def fold(
    epsilon: float,
    real: torch.dtype,
    means: Vectors,
    variances: Vectors,
    gains: Vectors,
    shifts: Vectors,
    biases: Vectors,
) -> tuple[Tensor, ...]:
    """All the scales, then all the biases. `biases` are the layers' own; the last three may each be empty."""
    kinds = (means, variances, gains, shifts, biases)
    rows = iter(torch.cat([vector for kind in kinds for vector in kind]).to(real).view(sum(map(bool, kinds)), -1))
    mean, variance, gain, shift, bias = (next(rows) if kind else None for kind in kinds)
    assert mean is not None
    assert variance is not None
    scale = (variance + epsilon).rsqrt()
    if gain is not None:
        scale = scale * gain
    excess = mean if bias is None else mean - bias
    offset = -excess * scale if shift is None else torch.addcmul(shift, excess, scale, value=-1)
    sizes = [vector.shape[0] for vector in means]
    return *scale.split_with_sizes(sizes), *offset.split_with_sizes(sizes)

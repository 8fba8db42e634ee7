"""PyTorch's operations on the last dimension, for a tensor that has that dimension second, as its channels.

`channels_first` puts these in a graph. A linear layer's weight has the shape of a 1×1 filter there.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def linear_over_channels(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def layer_norm_over_channels(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(input.movedim(1, -1), input.shape[1:2], weight, bias, eps).movedim(-1, 1)


def rms_norm_over_channels(input: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
    return F.rms_norm(input.movedim(1, -1), list(input.shape[1:2]), weight, eps).movedim(-1, 1)

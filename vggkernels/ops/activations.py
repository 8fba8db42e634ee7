"""The table of activations, in PyTorch's operations. csrc/common/activations.h has the kernels' own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


class Row(NamedTuple):
    """`x` is the value before the activation. `slope` is leaky ReLU's number, or PReLU's tensor."""

    words: str  # as `vk.explain` prints it
    forward: Callable[[Tensor, Any], Tensor]  # of x and slope
    backward: Callable[[Tensor, Tensor, Any], Tensor]  # of the gradient, x and slope; it can be differentiated again
    calls: Mapping[str, Mapping[str, Any]]  # PyTorch's functions that compute it, with the arguments that they need
    spares_input: bool = False  # PyTorch saves the result in its place, so the user may overwrite the input


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.dim() - 2))


def _silu_backward(gradient: Tensor, x: Tensor, _: Any) -> Tensor:
    """PyTorch's own kernel for this has no derivative."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    share = wide.sigmoid()
    return (gradient * share * (1 + wide * (1 - share))).to(gradient.dtype)


ACTIVATIONS = {
    "relu": Row("ReLU", lambda x, _: x.relu(), lambda g, x, _: _aten.threshold_backward(g, x, 0), {"relu": {}}),
    "leaky_relu": Row(
        "leaky ReLU",
        F.leaky_relu,
        lambda g, x, slope: _aten.leaky_relu_backward(g, x, slope, False),
        {"leaky_relu": {}},
    ),
    "prelu": Row(
        "PReLU",
        lambda x, slope: F.prelu(x, slope.to(x.dtype)),
        lambda g, x, slope: g.where(x > 0, g * per_channel(slope, x).to(x.dtype)),
        {"prelu": {}},
    ),
    "silu": Row("SiLU", lambda x, _: F.silu(x), _silu_backward, {"silu": {}}),
    "gelu": Row(
        "GELU", lambda x, _: F.gelu(x), lambda g, x, _: _aten.gelu_backward(g, x), {"gelu": {"approximate": "none"}}
    ),
    "gelu_tanh": Row(
        "GELU (tanh)",
        lambda x, _: F.gelu(x, approximate="tanh"),
        lambda g, x, _: _aten.gelu_backward(g, x, approximate="tanh"),
        {"gelu": {"approximate": "tanh"}},
    ),
    "hardswish": Row(
        "hardswish", lambda x, _: F.hardswish(x), lambda g, x, _: _aten.hardswish_backward(g, x), {"hardswish": {}}
    ),
    "relu6": Row(
        "ReLU6",
        lambda x, _: F.relu6(x),
        lambda g, x, _: _aten.hardtanh_backward(g, x, 0, 6),
        {"relu6": {}, "hardtanh": {"min_val": 0, "max_val": 6}},
    ),
    "sigmoid": Row(
        "sigmoid",
        lambda x, _: x.sigmoid(),
        lambda g, x, _: _aten.sigmoid_backward(g, x.sigmoid()),
        {"sigmoid": {}},
        True,
    ),
    "tanh": Row("tanh", lambda x, _: x.tanh(), lambda g, x, _: _aten.tanh_backward(g, x.tanh()), {"tanh": {}}, True),
}

# A mask is all that the gradient of these needs. That of any other needs the value before the activation.
MASKED = (None, "relu")


def activated(name: str | None, x: Tensor, slope: Any) -> Tensor:
    return ACTIVATIONS[name].forward(x, slope) if name else x

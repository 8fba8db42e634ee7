"""A public call's options as plain Python values, with their defaults. Every way to run a call starts from these.

Plans are cached by the options, and Python holds 1, 1.0 and True to be equal, so types are checked here and not later.
Dynamo traces this module. A proxy of torch.fx passes unchecked, and its value comes here when the graph runs.
"""

from __future__ import annotations

import operator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from vggkernels.planner.arguments import DEFAULT_ALPHA, DEFAULT_BETA, DEFAULT_SLOPE, Numbers


class Fused(NamedTuple):
    """All that a call asks for beyond PyTorch's layer, apart from a plan."""

    activation: str | None
    pool: int | None
    keep: str | None
    scale: Tensor | None
    residual: Tensor | None
    slopes: Tensor | None
    numbers: Numbers
    flip: bool
    out_dtype: torch.dtype | None


def fused(
    activation: str | None = None,
    pool: int | None = None,
    *,
    slope: Any = None,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    alpha: Any = DEFAULT_ALPHA,
    beta: Any = DEFAULT_BETA,
    keep: str | None = None,
    flip: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Fused:
    slopes: Any = None
    if slope is None:
        slope = DEFAULT_SLOPE
    elif isinstance(slope, Proxy) or (isinstance(slope, Tensor) and (activation != "leaky_relu" or slope.ndim)):
        slopes, slope = slope, DEFAULT_SLOPE
    elif activation != "leaky_relu":
        raise ValueError("slope is a number for activation='leaky_relu', or a tensor for activation='prelu'")
    numbers = (_number("alpha", alpha), _number("beta", beta), _number("slope", slope))
    return Fused(activation, pool, keep, scale, residual, slopes, numbers, bool(flip), out_dtype)


def plain(options: tuple[Any, ...]) -> tuple[Any, ...]:
    """`options` are a Layer's fields up to its output padding, then the activation and the pool."""
    rank, transposed, stride, padding, dilation, groups, output_padding, activation, pool = options
    # A small layer waits for the host, so the usual values are let through without a further call.
    return (
        rank,
        transposed,
        stride if type(stride) is int else integers("stride", stride),
        padding if type(padding) is int or isinstance(padding, str) else integers("padding", padding),
        dilation if type(dilation) is int else integers("dilation", dilation),
        groups if type(groups) is int else _integer("groups", groups),
        output_padding if type(output_padding) is int else integers("output_padding", output_padding),
        activation,
        pool if pool is None or type(pool) is int else _window(pool),
    )


def holds_data(options: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether a number is given as a tensor or by NumPy. Dynamo takes those for data, whose values it does not know."""
    numbers = ("alpha", "beta", "slope") if options[7] == "leaky_relu" else ("alpha", "beta")
    values = [keywords.get(name) for name in numbers]
    for option in options:
        values += option if isinstance(option, (tuple, list)) else [option]
    return any(isinstance(value, (Tensor, np.ndarray, np.generic)) for value in values)


def integers(name: str, value: Any) -> Any:
    """One `int`, or a tuple of them."""
    if type(value) is tuple:
        for each in value:
            if type(each) is not int:
                break
        else:
            return value
    if isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return tuple([_integer(name, each) for each in value])
    return _integer(name, value)


def _integer(name: str, value: Any) -> Any:
    if type(value) is int or isinstance(value, Proxy):
        return value
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} takes integers, not {value!r}")


def _window(pool: Any) -> Any:
    """A square window as its side."""
    sides = integers("pool", pool)
    return sides[0] if isinstance(sides, tuple) and len(sides) in (1, 2) and sides[0] == sides[-1] else sides


def _number(name: str, value: Any) -> Any:
    if type(value) is float or isinstance(value, Proxy):
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number, and cannot have a gradient")
    scalar = isinstance(value, (Tensor, np.ndarray)) and value.ndim == 0
    if not (scalar or isinstance(value, (int, Real, np.bool_, torch.SymInt, torch.SymFloat))):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)

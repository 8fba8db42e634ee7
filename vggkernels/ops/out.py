"""`out=`: a kernel writes the caller's tensor itself where that is safe, and otherwise the result is copied there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vggkernels.ops.dispatch import DIRECT, route_for


def check_out(out: Any, operands: Sequence[Any]) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in (out, *operands)):
        raise RuntimeError("a call with out= has no gradient, but one of its tensors requires one")


def writable(out: Tensor | None, dtype: torch.dtype, operands: Sequence[Any]) -> Tensor | None:
    """`out`, if a kernel that reads these operands may write it."""
    if out is None or route_for(out, *operands) is not DIRECT or not out.numel() or not out.data_ptr():
        return None
    fits = (out.dtype, out.device) == (dtype, operands[0].device) and not _overlaps_itself(out)
    may_change = torch.is_inference_mode_enabled() or not out.is_inference()
    if not (fits and may_change and all(each is None or _apart(out, each) for each in operands)):
        return None
    torch.autograd.graph.increment_version(out)
    return out


def check_result(result: Tensor, out: Tensor, first_dimension: int = 0) -> None:
    if out.shape[first_dimension:] != result.shape[first_dimension:]:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    for what, error in (("dtype", TypeError), ("device", ValueError)):
        if getattr(out, what) != getattr(result, what):
            raise error(f"out has {what} {getattr(out, what)}, but the result has {what} {getattr(result, what)}")


def deliver(result: Tensor, out: Tensor) -> Tensor:
    check_result(result, out)
    return out if result is out else out.copy_(result)


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each dimension that has several elements, innermost first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((step * tensor.itemsize, size) for step, size in pairs if size > 1)


def _extent(tensor: Tensor, period: float) -> int:
    """The bytes that the dimensions with smaller strides span."""
    return sum(step * (size - 1) for step, size in _steps(tensor) if step < period) + tensor.itemsize


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = tensor.itemsize
    for step, size in _steps(tensor):
        if step < reach:
            return True
        reach += step * (size - 1)
    return False


def _apart(first: Tensor, second: Tensor) -> bool:
    """Whether one ends before the other starts, or they take turns with a common period as slices of one tensor do."""
    distance, steps = (
        second.data_ptr() - first.data_ptr(),
        [step for each in (first, second) for step, _ in _steps(each)],
    )
    if distance >= _extent(first, torch.inf) or -distance >= _extent(second, torch.inf):
        return True
    periods = (period for period in steps if period and not any(step % period for step in steps if step > period))
    return any(_extent(first, each) <= distance % each <= each - _extent(second, each) for each in periods)

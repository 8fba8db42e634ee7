"""PyTorch's global switches, changed for the length of a `with` block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vggkernels.bench.layers import Precision


@contextmanager
def changed(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def computing_in(precision: Precision) -> Iterator[None]:
    """Allow or forbid TF32, for our kernels and the vendor's alike."""
    with (
        changed(torch.backends.cudnn.conv, "fp32_precision", precision.fp32_precision),  # type: ignore[attr-defined]
        changed(torch.backends.cuda.matmul, "fp32_precision", precision.fp32_precision),
    ):
        yield


@contextmanager
def autotuning(enabled: bool, most: int = 0) -> Iterator[None]:
    """Have cuDNN try `most` algorithms on a new shape (0: all), or take its heuristic's first choice."""
    with changed(torch.backends.cudnn, "benchmark", enabled), changed(torch.backends.cudnn, "benchmark_limit", most):
        yield

"""`gather=` and `scatter=`: lists of the images that a convolution reads and writes.

The tiled kernel follows the lists itself. For any other call, PyTorch copies the images. Neither waits for the GPU to
check an entry: one that is out of range reads an image of zeros, or writes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels._torch import any_requires_grad, transformed
from vggkernels.ops.dispatch import DIRECT, route_for
from vggkernels.ops.out import check_result, writable
from vggkernels.planner.arguments import Epilogue, Layer, Numbers
from vggkernels.planner.describe import describe_indexed


class ImageLists(NamedTuple):
    gather: Tensor | None
    scatter: Tensor | None

    def check(self, rank: int, input: Any, out: Tensor | None) -> None:
        if not rank or not isinstance(input, Tensor) or input.dim() != rank + 2:
            raise ValueError("gather and scatter list images, so they need a convolution whose input has a batch")
        for name, entries in (("gather", self.gather), ("scatter", self.scatter)):
            if entries is None:
                continue
            if not isinstance(entries, Tensor) or entries.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{name} must be a tensor of int32 or int64")
            if entries.dim() != 1 or entries.device != input.device:
                found = f"has shape {tuple(entries.shape)} on {entries.device}"
                raise ValueError(f"{name} must have one dimension and be on {input.device}, but {found}")
        if self.scatter is None:
            return
        if out is None or out.dim() != input.dim():
            raise ValueError("scatter lists images of out, so out must be given, with a batch")
        if len(self.scatter) != (count := len(input if self.gather is None else self.gather)):
            raise ValueError(f"scatter has {len(self.scatter)} entries, but there are {count} results")


def without_copies(
    layer: Layer,
    epilogue: Epilogue,
    tensors: Sequence[Any],
    numbers: Numbers,
    dtype: torch.dtype,
    out: Tensor | None,
    lists: ImageLists,
) -> tuple[Tensor, Any] | None:
    """The output and the kept tensor, which have that dtype; None unless the tiled kernel can take the call."""
    given = [each for each in lists if each is not None]
    traced = transformed() or route_for(*tensors, *given) is not DIRECT
    if traced or (torch.is_grad_enabled() and any_requires_grad(*tensors)) or len(given[0]) < 2 or not len(tensors[0]):
        return None
    gathers, scatters, out = (
        lists.gather is not None,
        lists.scatter is not None,
        writable(out, dtype, (*tensors, *given)),
    )
    if scatters and out is None:
        return None
    control = (torch.stack(given) if len(given) > 1 else given[0]).long().contiguous()
    options, tensors = (layer, epilogue, numbers[0] != 1, gathers, scatters), (*tensors, None)
    if not runtime.has_fast_plan(describe_indexed, options, tensors, out, control):
        return None
    return runtime.run(describe_indexed, options, tensors, numbers, out, control=control)[:2]


def gathered(images: Tensor, entries: Tensor) -> Tensor:
    """In the layout of the images."""
    if images.stride(1) == 1:
        return _picked(images.movedim(1, -1), entries).movedim(-1, 1)
    return _picked(images, entries)


def scattered(results: Tensor, entries: Tensor, out: Tensor) -> Tensor:
    """Each image of `out` asks which result is its own, if any."""
    check_result(results, out, first_dimension=1)
    sources = entries.new_full((len(out) + 1,), -1)
    numbers = torch.arange(len(entries), dtype=entries.dtype, device=entries.device)
    sources[entries.where(_in_range(entries, out), len(out))] = numbers
    return out.copy_(_picked(results, sources[:-1], out))


def _picked(images: Tensor, entries: Tensor, otherwise: Tensor | None = None) -> Tensor:
    otherwise = images.new_zeros((len(entries), *images.shape[1:])) if otherwise is None else otherwise
    if not len(images):
        return otherwise
    found = _in_range(entries, images).view(-1, *[1] * (images.dim() - 1))
    return images.index_select(0, entries.clamp(0, len(images) - 1)).where(found, otherwise)


def _in_range(entries: Tensor, images: Tensor) -> Tensor:
    return (entries >= 0) & (entries < len(images))

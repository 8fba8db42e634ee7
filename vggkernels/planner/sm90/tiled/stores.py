"""Which of the tiled kernel's stages and stores an epilogue needs."""

from __future__ import annotations

from enum import Enum

from vggkernels.planner.problem import VECTOR_BYTES, Activation, Form, Keep, Layout, Mask, Problem
from vggkernels.planner.sm90.tiled.loading import folds, in_tma_range

MAX_GENERAL_SPAN = 2**32  # elements: the general store's offsets have 32 bits
_SLOPED = (Activation.leaky_relu, Activation.prelu)


class Store(Enum):
    plain = 0
    general = 1
    packed = 2
    tma_rows = 3
    tma_planes = 4

    @property
    def copies(self) -> bool:
        """Whether TMA stores the stage as it is."""
        return self in (Store.tma_rows, Store.tma_planes)


def general_store(problem: Problem, ranks: int) -> bool:
    extras = problem.extras
    more_tensors = extras.residual is not None or extras.keep is not Keep.nothing or extras.mask is not Mask.none
    late_activation = problem.activation is Activation.silu or (problem.activation in _SLOPED and ranks > 1)
    return more_tensors or extras.wide or late_activation


def _copyable(problem: Problem) -> bool:
    return problem.pool == 1 and not general_store(problem, 1) and in_tma_range(problem.output, problem)


def plane_grain(problem: Problem) -> int:
    """TMA can store an NCHW output in wide tiles whose width is a multiple of this; 0 if it cannot."""
    aligned = _copyable(problem) and problem.output.has_aligned_rows(problem.dtype)
    return aligned * VECTOR_BYTES // problem.dtype.bytes


def _packable(problem: Problem) -> bool:
    extras = problem.extras
    dense = all(
        layout.has_vectors(problem.dtype) and folds(layout, "nzyxc")
        for layout in (problem.output, extras.kept, extras.residual)
        if layout
    )
    simple = problem.activation in (Activation.none, Activation.relu) and not extras.wide
    if problem.pool == 1:
        return dense and simple and not extras.kept
    return dense and simple and not extras.residual and problem.pixels.y % 2 == problem.pixels.x % 2 == 0


def lone_store(problem: Problem, style: str) -> Store:
    """Where no cluster divides the sums."""
    if general_store(problem, 1):
        return Store.packed if _packable(problem) else Store.general
    one_row = folds(problem.output, "nzyx") and (problem.form is Form.forward or problem.stride.volume == 1)
    if _copyable(problem) and problem.output.has_vectors(problem.dtype) and (style != "run" or one_row):
        return Store.tma_rows
    return Store.tma_planes if style == "wide" and plane_grain(problem) else Store.plain


def float_stage(problem: Problem, ranks: int) -> bool:
    """Whether arithmetic follows the stage, so that it must not round."""
    late_activation = general_store(problem, ranks) and problem.activation not in (Activation.none, Activation.relu)
    return ranks > 1 or problem.output_dtype.bytes == 4 or problem.extras.residual is not None or late_activation


def _span(layout: Layout) -> int:
    return 1 + sum((count - 1) * step for count, step in zip(layout.size, layout.stride, strict=True))


def fits_general_store(problem: Problem) -> bool:
    extras, unpooled = problem.extras, problem.output.elements * problem.pool**2
    spans = [_span(layout) for layout in (problem.output, extras.kept, extras.residual) if layout]
    if extras.mask is Mask.unpool and (problem.output.size.y % 2 or problem.output.size.x % 2):
        return False
    return max(unpooled, *spans) < MAX_GENERAL_SPAN and not _masks_dropped_pixels(problem)


def _masks_dropped_pixels(problem: Problem) -> bool:
    """Whether the mask may have a last row or column that is in no window, and in no other output."""
    if problem.extras.mask is not Mask.write or problem.pool == 1 or problem.extras.kept:
        return False
    sides = zip(
        problem.input.size.pixels, problem.filter, problem.stride, problem.padding, problem.dilation, strict=True
    )
    unpooled = [(side + 2 * padding - (taps - 1) * gap - 1) // stride + 1 for side, taps, stride, padding, gap in sides]
    return problem.form is Form.transposed or (unpooled[1] > problem.pixels.y or unpooled[2] > problem.pixels.x)

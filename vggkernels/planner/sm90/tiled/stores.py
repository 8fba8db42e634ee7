"""Which of the tiled kernel's stages and stores an epilogue needs. These functions take a problem `as_stored`."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum

from vggkernels.planner.problem import VECTOR_BYTES, Form, Keep, Layout, Mask, Problem
from vggkernels.planner.sm90.tiled.loading import in_tma_range

MAX_GENERAL_SPAN = 2**32  # elements: the general store's offsets have 32 bits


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


def as_stored(problem: Problem) -> Problem:
    """The mixed variant's stores know only the dtype of the results."""
    return replace(problem, dtype=problem.extras.result) if problem.extras.result else problem


def _activates_late(problem: Problem, ranks: int) -> bool:
    """Whether the store must apply an activation to floats, since something comes before it. See csrc/sm90/tiled.cu."""
    waits = ranks > 1 or problem.extras.residual is not None or problem.extras.keep is Keep.before
    return waits and not problem.activation.is_floor


def general_store(problem: Problem, ranks: int) -> bool:
    extras = problem.extras
    more_tensors = extras.residual is not None or extras.keep is not Keep.nothing or extras.mask is not Mask.none
    return more_tensors or extras.wide or (problem.pool > 1 and _activates_late(problem, ranks))


def _copyable(problem: Problem) -> bool:
    plain = problem.pool == 1 and not general_store(problem, 1) and problem.dtype.bytes > 1
    return plain and in_tma_range(problem.output, problem)


def plane_grain(problem: Problem) -> int:
    """TMA can store an NCHW output in wide tiles whose width is a multiple of this; 0 if it cannot."""
    aligned = _copyable(problem) and problem.output.has_aligned_rows(problem.dtype)
    return aligned * VECTOR_BYTES // problem.dtype.bytes


def _packable(problem: Problem) -> bool:
    extras = problem.extras
    dense = all(
        layout.has_vectors(problem.dtype) and layout.folds("nzyx")
        for layout in (problem.output, extras.kept, extras.residual)
        if layout
    )
    late = _activates_late(problem, 1)
    if problem.pool == 1:
        return dense and not extras.wide and (not extras.kept or (late and extras.keep is Keep.before))
    return dense and not (extras.wide or late or extras.residual) and problem.pixels.y % 2 == problem.pixels.x % 2 == 0


def _moves_by_rows(layout: Layout, problem: Problem, style: str) -> bool:
    """Whether TMA can move a stage to or from this tensor of the output's size."""
    one_row = layout.folds("nzyx") and (problem.form is Form.forward or problem.stride.volume == 1)
    return layout.has_vectors(problem.dtype) and in_tma_range(layout, problem) and (style != "run" or one_row)


def after_staged_residual(problem: Problem, style: str) -> Problem | None:
    """What is left for the store if TMA brings the residual into the stage; None if it cannot."""
    residual, same_pixels = problem.extras.residual, problem.pool == 1 and problem.extras.mask is not Mask.unpool
    if not (residual and same_pixels and problem.activation.is_floor and _moves_by_rows(residual, problem, style)):
        return None
    rest = replace(problem, extras=problem.extras._replace(residual=None))
    if float_stage(rest, 1):
        return rest if problem.mixed and lone_store(rest, style) is Store.tma_rows else None
    return rest if lone_store(rest, style) in (Store.packed, Store.tma_rows) else None


def lone_store(problem: Problem, style: str) -> Store:
    """Where no cluster divides the sums."""
    if general_store(problem, 1):
        return Store.packed if _packable(problem) else Store.general
    if _copyable(problem) and _moves_by_rows(problem.output, problem, style):
        return Store.tma_rows
    return Store.tma_planes if style == "wide" and plane_grain(problem) else Store.plain


def float_stage(problem: Problem, ranks: int) -> bool:
    """Whether arithmetic follows the stage, so that it must not round."""
    wide = problem.output_dtype.bytes != 2
    return ranks > 1 or wide or problem.extras.residual is not None or _activates_late(problem, ranks)


def has_store(problem: Problem, store: Store, ranks: int) -> bool:
    """Only the plain store narrows, and it then has no late activation. The general and packed ones do not scatter."""
    if problem.dtype.bytes == 1:
        return store is Store.plain and not _activates_late(problem, ranks)
    return not (problem.extras.scattered_to and store in (Store.general, Store.packed))


def fits_general_store(problem: Problem) -> bool:
    extras, unpooled = problem.extras, problem.output.elements * problem.pool**2
    spans = [layout.span + 1 for layout in (problem.output, extras.kept, extras.residual) if layout]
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

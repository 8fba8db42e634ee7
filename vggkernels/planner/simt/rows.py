"""How the norms and the image mean share out channels and pixels. csrc/simt/plans.h says what the fields mean."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import ceil_div
from vggkernels.planner.problem import VECTOR_BYTES, Problem
from vggkernels.planner.simt.thread_group import MOST_THREADS, evened

RESIDENT_BLOCKS, PIXELS_IN_FLIGHT = 3, 4  # as in csrc/simt/rows.h


class RowGrid(NamedTuple):
    vectors: bool
    columns: int = 0
    lanes: int = 0
    slabs: int = 0
    chunks: int = 0


def has_vectors(problem: Problem) -> bool:
    tensors = (problem.input, problem.output, problem.extras.residual, problem.extras.second)
    return all(each.has_vectors(problem.dtype) for each in tensors if each)


def pieces_of(problem: Problem, vectors: bool) -> int:
    """How many vectors, or else channels, a pixel of the output has."""
    channels = problem.output.size.c
    return channels * problem.dtype.bytes // VECTOR_BYTES if vectors else channels


def wave_of(machine: Machine | None, resident: int = RESIDENT_BLOCKS) -> int:
    return resident * (machine.multiprocessors if machine else 1)


def row_grid(problem: Problem, most_columns: int) -> RowGrid:
    """With one chunk for each image."""
    vectors = has_vectors(problem)
    pieces = pieces_of(problem, vectors)
    columns = evened(pieces, most_columns)
    lanes = min(MOST_THREADS // columns, ceil_div(problem.input.size.pixels.volume, PIXELS_IN_FLIGHT))
    return RowGrid(vectors, columns, lanes, ceil_div(pieces, columns), 1)

"""The compiled instances of the implicit GEMM, as in csrc/sm80/gather/gemm.cuh."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planner.machine import REGISTERS
from vggkernels.planner.plans import WARP, Math, ceil_div, round_up
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.sm80 import SLICE_BYTES, SLICES
from vggkernels.planner.sm80.gather.product import Product

THREADS, MOST_STAGES = 256, 5
PLANAR_SHAPES = 3
WARPS = THREADS // WARP
SITE_BYTES, CHANNEL_BYTES, PHASE_BYTES = 8, 12, 84


class Shape(NamedTuple):
    rows: int
    columns: int
    row_warps: int
    resident_blocks: int

    def tiles(self, product: Product) -> int:
        return ceil_div(product.rows, self.rows) * ceil_div(product.columns, self.columns) * product.matrices

    def depth(self, element_bytes: int) -> int:
        return SLICES * SLICE_BYTES // element_bytes

    def steps(self, length: int, element_bytes: int) -> int:
        return ceil_div(length, self.depth(element_bytes))

    def registers(self, math: Math) -> int:
        return REGISTERS // THREADS // (2 if math is Math.fp32 else self.resident_blocks)

    def shared_bytes(self, slots: int, across_sum: tuple[bool, bool]) -> int:
        """`across_sum` says of each operand which way its tile's lines run."""
        sites = 4 * THREADS + 2 * self.rows + self.columns
        tables = round_up(sites * SITE_BYTES + self.columns * CHANNEL_BYTES + PHASE_BYTES, 128)
        depth, sides = SLICES * SLICE_BYTES, zip(self[:2], across_sum, strict=True)
        slot = sum(depth * (side + 8) if across else side * (depth + VECTOR_BYTES) for side, across in sides)
        return tables + max(slots * slot, self.rows * (4 * self.columns + VECTOR_BYTES))


SHAPES = (
    Shape(128, 128, 2, 2),
    Shape(128, 64, 4, 2),
    Shape(64, 32, 4, 4),
    Shape(128, 16, 8, 4),
    Shape(32, 64, 2, 4),
)

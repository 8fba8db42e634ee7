"""How the single-tap kernel cuts a layer's matrix product into tiles."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import GROUP_WARPS, OCTET, WARP, Math, ceil_div, round_up
from vggkernels.planner.problem import Form, Problem

# As in csrc/sm90/single_tap.cu.
GROUP_PIXELS, PLANE_COPYING_WARPS, ACROSS_OUTPUTS = 64, 2, 64
REGISTERS = {  # by an element's bytes, and then by the columns. Counted in the machine code
    2: {16: 48, 32: 72, 48: 64, 64: 96, 80: 80, 96: 96, 128: 96, 160: 128, 192: 160, 256: 168},
    4: {32: 80, 64: 96, 96: 128, 128: 128, 192: 168},
}


class Access(NamedTuple):
    """How the kernel reaches the tensors. csrc/sm90/plans.h says what the fields mean."""

    planar: bool
    weights_across: bool
    packed_bytes: int
    row_bytes: int
    input_vectors: bool
    output_vectors: bool
    output_pairs: bool
    tma_store: bool


class Tiles(NamedTuple):
    problem: Problem
    access: Access
    groups: int
    columns: int

    @property
    def pixels(self) -> int:
        return self.groups * GROUP_PIXELS

    @property
    def pixel_tiles(self) -> int:
        coarse = self.problem.input if self.problem.form is Form.transposed else self.problem.output
        return ceil_div(coarse.size.n * coarse.size.pixels.volume, self.pixels)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.problem.output.size.c * self.problem.filter.volume, self.columns)

    @property
    def jobs(self) -> int:
        return self.pixel_tiles * self.column_tiles

    @property
    def chunks(self) -> int:
        return ceil_div(self.problem.input.size.c, Math.of(self.problem).chunk_channels)

    @property
    def weight_rows(self) -> int:
        """Of one chunk in shared memory."""
        return round_up(self.columns, ACROSS_OUTPUTS if self.access.weights_across else OCTET)

    def resident_blocks(self, machine: Machine, shared_bytes: int = 0) -> int:
        """Each scheduler has a quarter of the registers, which it gives to whole warps. The result may be 0."""
        warps = self.groups * (GROUP_WARPS + self.access.planar * PLANE_COPYING_WARPS) + 1
        registers = REGISTERS[self.problem.dtype.bytes][self.columns]
        by_registers = machine.resident_blocks(WARP_SCHEDULERS * WARP, registers) * WARP_SCHEDULERS // warps
        return min(by_registers, machine.resident_blocks(warps * WARP, registers, shared_bytes))

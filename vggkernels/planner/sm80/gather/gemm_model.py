"""The time of a gathered product. The constants of these models are fitted to timings on an H100."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vggkernels.planner.estimate import LINE_BYTES, SECTOR_BYTES, Estimate
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, ceil_div
from vggkernels.planner.problem import VECTOR_BYTES, Form, Problem
from vggkernels.planner.sm80.gather.cost import (
    PASS_NS,
    Work,
    instructions_per_fragment,
    launch_estimate,
    memory_ns,
    parts_ns,
    products_per_mma,
)
from vggkernels.planner.sm80.gather.product import LoadMode, Operand, operands_of
from vggkernels.planner.sm80.gather.shapes import SHAPES, SIDE, SLICE_BYTES, SLICES, THREADS, WARPS

if TYPE_CHECKING:
    from vggkernels.planner.sm80.gather.gemm import GemmPlan

# Instructions of one warp.
BLOCK_INSTRUCTIONS, STEP_INSTRUCTIONS, QUAD_INSTRUCTIONS = 275, 80, 55
VECTOR_INSTRUCTIONS, ELEMENT_INSTRUCTIONS = 8, 7
BLOCK_NS, STEP_NS = 550, 200  # of chains of dependent instructions and barriers


def estimate_gemm(plan: GemmPlan, problem: Problem, machine: Machine) -> Estimate:
    shape, product, size = SHAPES[plan.shape], plan.product, problem.dtype.bytes
    steps = ceil_div(shape.steps(round(product.mean_length), size), plan.split_k)
    operands, load_modes = operands_of(problem), (plan.input.load_mode, plan.other.load_mode)
    used = (min(shape.rows, product.rows), min(shape.columns, product.columns))
    planars = plan.planar, plan.planar and problem.form is Form.weight_gradient
    fills = [
        _fill(operand, load_mode, planar, lines * SLICES * SLICE_BYTES, real / lines, machine)
        for operand, load_mode, planar, lines, real in zip(operands, load_modes, planars, shape[:2], used, strict=True)
    ]
    fill = fills[0].and_then(fills[1])
    fragments = SLICES * (shape.rows * WARPS // shape.row_warps + shape.columns * shape.row_warps) / SIDE
    products = SLICES * shape.rows * shape.columns / (SIDE * 8) * products_per_mma(plan.math)
    instructions = WARPS * STEP_INSTRUCTIONS + fragments * instructions_per_fragment(plan.math) + products
    quads = shape.rows * shape.columns / (4 * WARP)
    latency = memory_ns(machine)
    residuals = quads / WARPS * bool(problem.extras.residual)  # a warp waits for each in turn
    work = Work(
        WARPS * BLOCK_INSTRUCTIONS + quads * QUAD_INSTRUCTIONS + steps * (instructions + fill.instructions),
        steps * products,
        quads * 20 + steps * (4 * fragments + fill.wavefronts),
        steps * fill.l2_bytes + used[0] * used[1] * (4 if plan.parts else size),
        BLOCK_NS
        + (1 + residuals) * latency
        + steps * (STEP_NS + max(fill.waiting_ns, latency / 2 / (plan.stages - 1))),
    )
    moved = [
        2 * operand.packed_bytes
        for operand, load_mode in zip(operands, load_modes, strict=True)
        if load_mode is LoadMode.packed
    ]
    passes = sum(PASS_NS + count / machine.dram_gbs for count in moved)
    results = (problem.weight if problem.form is Form.weight_gradient else problem.output).elements
    passes += parts_ns(results, plan.split_k, machine) * plan.parts
    resident = machine.resident_blocks(THREADS, shape.registers(plan.math), plan.shared_bytes)
    blocks = shape.tiles(product) * plan.split_k
    return launch_estimate(work, blocks, resident, plan.shared_bytes, passes, problem, machine)


def _fill(
    operand: Operand, load_mode: LoadMode, planar: bool, tile_bytes: int, real_share: float, machine: Machine
) -> Work:
    """Of one operand's tile."""
    size, real_bytes = operand.element_bytes, tile_bytes * real_share
    vectors = tile_bytes / VECTOR_BYTES / WARP
    if not load_mode.by_element:
        run = LINE_BYTES if planar else min(LINE_BYTES, operand.padded_channels * size)
        lines = real_bytes / run + tile_bytes / LINE_BYTES
        return Work(vectors * VECTOR_INSTRUCTIONS, 0, lines, real_bytes * max(1, SECTOR_BYTES / run), 0)
    loads = tile_bytes / size / WARP
    step = (
        operand.line_step
        if planar or load_mode is LoadMode.down
        else abs(operand.layout.stride.c) * (8 if size == 2 else 1)
    )
    lines_per_load = min(2 + WARP * step * size / LINE_BYTES, 8 if step * size <= LINE_BYTES and not planar else WARP)
    waits = ceil_div(tile_bytes, 2 * THREADS * VECTOR_BYTES) * (size == 2)
    wavefronts = (
        loads * (real_share * lines_per_load + 12 * (size == 4 and load_mode is LoadMode.down))
        + tile_bytes / LINE_BYTES
    )
    return Work(loads * ELEMENT_INSTRUCTIONS, 0, wavefronts, real_bytes, waits * machine.dram_latency_ns)

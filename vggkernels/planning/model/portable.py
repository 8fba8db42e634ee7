"""The portable kernels that work in blocks: the ladder's matrix products, and mma.sync.

Blocks that share a multiprocessor add up on each of its resources, but wait for memory side by side.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from vggkernels.planning.machine import WARP_SCHEDULERS, Machine
from vggkernels.planning.model.estimate import (
    DRAM,
    ISSUE,
    L1,
    L2,
    LATENCY,
    LAUNCH,
    LINE_BYTES,
    SHARED,
    TENSOR_CORES,
    Estimate,
    Level,
    Reuse,
    blockwise_dram,
    fetched,
    l2_nanoseconds,
    operand_bytes,
    slowest,
)
from vggkernels.planning.plans import BLOCK_SHAPES, ROW_BYTES, WARP, Math, MmaPlan, ProductPlan, ceil_div
from vggkernels.planning.problem import VECTOR_BYTES, Problem

# As in csrc/portable/product.cu.
BLOCK_PIXELS, BLOCK_CHANNELS, CHUNK, STAGED_STEPS = 64, 16, 32, 18
WARP_PIXELS, WARP_CHANNELS, THREAD_PIXELS = 16, 8, 4
# Rough estimates for one warp, not exact counts.
PRODUCT_REGISTERS, PRODUCT_STEP_INSTRUCTIONS, PRODUCT_END_INSTRUCTIONS = 128, 240, 600
MMA_STEP_INSTRUCTIONS, MMA_START_INSTRUCTIONS, COPY_INSTRUCTIONS, STORE_INSTRUCTIONS = 110, 400, 14, 60
CYCLES_PER_INSTRUCTION = 2  # for a warp with a scheduler to itself


class _Block(NamedTuple):
    """One block's needs."""

    resident: int  # blocks that a multiprocessor can hold
    busy_ns: Mapping[str, float]  # on each resource of its multiprocessor
    loop_ns: float  # with the multiprocessor to itself
    ends_ns: float  # before and after the loop. Other blocks hide them, but not the first start or the last end
    l1: Level
    l2_read: float


def _grid(block: _Block, blocks: int, channel_blocks: int, launches: int, problem: Problem, m: Machine) -> Estimate:
    queued = ceil_div(blocks, m.multiprocessors)
    resident = min(queued, block.resident)
    inputs, weights, outputs = operand_bytes(problem)
    l2_set, dram_read = blockwise_dram(problem, m, blocks / max(resident * m.multiprocessors, channel_blocks))
    l2_traffic = max(blocks * block.l2_read, dram_read) + outputs
    bounds = {name: queued * time for name, time in block.busy_ns.items()}
    bounds |= {L2: l2_nanoseconds(l2_traffic, queued / blocks, m), DRAM: (dram_read + outputs) / m.dram_gbs}
    waves, alone = ceil_div(queued, resident), block.loop_ns + block.ends_ns
    launch = launches * m.launch_ns + (launches - 1) * 2 * weights / m.dram_gbs
    return Estimate(
        launch + block.ends_ns + slowest(waves * alone - block.ends_ns, *bounds.values()),
        bounds | {LATENCY: waves * (alone - max(block.busy_ns.values())), LAUNCH: launch},
        min(1, blocks / m.multiprocessors),
        Level(resident * block.l1.working_set, blocks * block.l1.traffic),
        Level(l2_set, l2_traffic),
        Level(inputs + weights + outputs, dram_read + outputs),
        dram_read,
    )


def _fetch_latency(readers: int, machine: Machine) -> float:
    """The first of the blocks that read something waits for DRAM, and the rest find it in L2."""
    return machine.l2_latency_ns + (machine.dram_latency_ns - machine.l2_latency_ns) / readers


def estimate_mma(plan: MmaPlan, problem: Problem, machine: Machine) -> Estimate:
    shape, size = BLOCK_SHAPES[plan.shape], problem.dtype.bytes
    taps, chunks = problem.filter.y * problem.filter.x, ceil_div(problem.input.size.c, plan.math.chunk_channels)
    steps, threads, sums = taps * chunks, shape.warps * WARP, shape.warp_pixels * shape.warp_channels // WARP
    fragment_rows = shape.warp_pixels + shape.warp_channels

    # TF32 has half the channels in a step, at half the rate.
    tensor = steps * shape.pixels * shape.channels * ROW_BYTES / (machine.mma_tflops * 1e3 / machine.multiprocessors)
    patch_rows, weight_rows = chunks * plan.patch.volume, steps * shape.channels
    stage_bytes = shape.pixels * shape.channels * size
    l1_bytes = (steps * shape.warps * fragment_rows + weight_rows + patch_rows) * ROW_BYTES + 2 * stage_bytes
    copies = patch_rows * ROW_BYTES / (size if plan.gather else VECTOR_BYTES) / threads
    stores = stage_bytes / VECTOR_BYTES / threads * (1 if plan.vector_output else 2)
    ends = MMA_START_INSTRUCTIONS + 3 * sums + stores * STORE_INSTRUCTIONS
    rounding = 2 * fragment_rows * (plan.math is Math.tf32)
    loading = copies * COPY_INSTRUCTIONS
    looping = steps * (MMA_STEP_INSTRUCTIONS + sums + fragment_rows / 4 + rounding)
    busy = {
        TENSOR_CORES: tensor,
        SHARED: l1_bytes / LINE_BYTES * machine.line_ns,
        ISSUE: (ends + loading + looping) * shape.warps / WARP_SCHEDULERS / machine.clock_ghz,
    }

    instruction = CYCLES_PER_INSTRUCTION / machine.clock_ghz
    latency = _fetch_latency(plan.tiles.volume, machine)
    l2_read = (patch_rows + weight_rows) * ROW_BYTES * min(1, problem.input.size.c * size / chunks / ROW_BYTES)
    main = slowest(
        tensor * WARP_SCHEDULERS / min(shape.warps, WARP_SCHEDULERS),
        busy[SHARED],
        looping * instruction,
        steps * latency / (shape.stages - 2),
        l2_read / machine.port_gbs,
    )
    waiting = copies / (VECTOR_BYTES // size) * machine.l2_latency_ns if plan.gather and size == 2 else 0
    ends_ns = 2 * machine.dram_latency_ns + ends * instruction
    resident = machine.resident_blocks(threads, shape.registers, plan.shared_bytes)
    block = _Block(
        resident, busy, main + loading * instruction + waiting, ends_ns, Level(plan.shared_bytes, l1_bytes), l2_read
    )
    return _grid(block, plan.blocks, plan.blocks // plan.tiles.volume, 1 + plan.pack_weight, problem, machine)


def _product_reuse(plan: ProductPlan, problem: Problem, pixels: int) -> list[Reuse]:
    """A block's input. Taps meet in L1 only if it holds all that the inner loop reads between them."""
    (_, channels, _, height, width), across = problem.input.size, problem.output.size.x
    (_, taps_y, taps_x), (_, stride_y, stride_x) = problem.filter, problem.stride
    rows, columns = max(1, pixels / across), min(pixels, across)
    patch = min((rows - 1) * min(stride_y, taps_y) + taps_y, height * problem.input.size.n)
    patch *= min((columns - 1) * min(stride_x, taps_x) + taps_x, width)
    row = channels * problem.dtype.bytes
    between = LINE_BYTES if plan.taps_inside or taps_y * taps_x == 1 else row
    return [Reuse(0, pixels * taps_y * taps_x * row), Reuse(patch * between, patch * row)]


def estimate_product(plan: ProductPlan, problem: Problem, machine: Machine) -> Estimate:
    size = problem.output.size
    all_pixels, channel_blocks = size.n * size.y * size.x, ceil_div(size.c, BLOCK_CHANNELS)
    pixels, pixel_blocks = min(all_pixels, BLOCK_PIXELS), ceil_div(all_pixels, BLOCK_PIXELS)
    steps = problem.filter.y * problem.filter.x * ceil_div(problem.input.size.c, CHUNK)
    warps = ceil_div(pixels, WARP_PIXELS) * BLOCK_CHANNELS // WARP_CHANNELS
    shared_bytes = plan.shared_weights * STAGED_STEPS * BLOCK_CHANNELS * LINE_BYTES
    resident = machine.resident_blocks(BLOCK_PIXELS * THREAD_PIXELS, PRODUCT_REGISTERS, shared_bytes)

    loads = 1 if plan.vectors else 4
    weight_lines = WARP_CHANNELS * (2 if plan.vectors or plan.shared_weights else loads)
    lines = steps * (warps * (min(pixels, WARP_PIXELS) * loads + weight_lines))
    lines += 2 * steps * BLOCK_CHANNELS * plan.shared_weights
    instructions = steps * (PRODUCT_STEP_INSTRUCTIONS + loads * (THREAD_PIXELS + WARP_CHANNELS))
    instructions += PRODUCT_END_INSTRUCTIONS
    busy = {L1: lines * machine.line_ns, ISSUE: warps * instructions / WARP_SCHEDULERS / machine.clock_ghz}

    reuse = _product_reuse(plan, problem, pixels)
    input_read = fetched(machine.l1_bytes / resident - shared_bytes, reuse)
    # A branch keeps each pixel's load from starting before the products of the one before it.
    input_waits = steps * (1 if plan.zero_line else min(pixels, THREAD_PIXELS))
    misses = input_read / reuse[0].fetched
    weight_waits = steps / 6 if plan.shared_weights else steps  # the staging loop keeps six steps in flight
    alone = instructions * CYCLES_PER_INSTRUCTION / machine.clock_ghz
    alone += input_waits * (machine.l1_latency_ns + misses * _fetch_latency(channel_blocks, machine))
    alone += weight_waits * _fetch_latency(pixel_blocks, machine)

    l1 = Level(reuse[-1].working_set + shared_bytes, lines * LINE_BYTES)
    l2_read = input_read + steps * BLOCK_CHANNELS * LINE_BYTES
    block = _Block(resident, busy, max(alone, *busy.values()), machine.dram_latency_ns, l1, l2_read)
    return _grid(block, pixel_blocks * channel_blocks, channel_blocks, 1, problem, machine)

"""The portable kernels that work in blocks: the ladder's matrix products, and mma.sync.

Blocks that share a multiprocessor add up on each of its resources, but wait for memory side by side.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from vggkernels.planner.estimate import (
    CROWDED,
    DRAM,
    ISSUE,
    L1,
    L2,
    LATENCY,
    LAUNCH,
    LINE_BYTES,
    SECTOR_BYTES,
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
from vggkernels.planner.kernel_costs import KernelCosts
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import BLOCK_SHAPES, ROW_BYTES, WARP, Math, MmaPlan, ProductPlan, ceil_div, round_up
from vggkernels.planner.problem import VECTOR_BYTES, Problem
from vggkernels.planner.sm80.mma import bank_conflicts

# As in csrc/study/product.cu.
BLOCK_PIXELS, BLOCK_CHANNELS, CHUNK, STAGED_STEPS, STAGED_AT_ONCE = 64, 16, 32, 18, 6
WARP_PIXELS, WARP_CHANNELS, THREAD_PIXELS = 16, 8, 4
PRODUCT_REGISTERS = 128
# One warp's instructions, counted in the machine code for sm_90.
PRODUCT_STEP, SHARED_STEP, STAGING_STEP, IDLE_STEP, PIXEL_STEP = 329, 243, 22, 25, 45
PRODUCT_ENDS, IDLE_ENDS = 770, 600
MMA_STEP, WEIGHT_COPY, ROUNDING, MMA_ENDS, TABLE_ROUND, STAGED_SUM = 25, 5, 8, 450, 60, 5
COPY_BATCH, HALF_GATHER, FLOAT_GATHER, VECTOR_STORE, ELEMENT_STORE = 62, 115, 27, 75, 10
SLICES, SIDE, BATCH_COPIES = 4, 16, 4  # as in csrc/sm80/mma/mma_*
ROW_VECTORS = ROW_BYTES // VECTOR_BYTES


class _Block(NamedTuple):
    """One block's needs."""

    resident: int  # blocks that a multiprocessor can hold
    busy_ns: Mapping[str, float]  # on each resource of its multiprocessor
    alone_ns: float  # with the multiprocessor to itself
    l1: Level
    l2_read: float

    def wave_ns(self, count: int) -> float:
        """Of that many blocks on one multiprocessor."""
        busy = slowest(*self.busy_ns.values())
        added = slowest(self.alone_ns, count * busy, power=CROWDED) - slowest(self.alone_ns, busy, power=CROWDED)
        return self.alone_ns + added if count else 0


def _grid(block: _Block, blocks: int, channel_blocks: int, launch: float, problem: Problem, m: Machine) -> Estimate:
    queued = ceil_div(blocks, m.multiprocessors)
    resident = min(queued, block.resident)
    inputs, weights, outputs = operand_bytes(problem)
    l2_set, dram_read = blockwise_dram(problem, m, blocks / max(resident * m.multiprocessors, channel_blocks))
    l2_traffic = max(blocks * block.l2_read, dram_read) + outputs
    l2 = l2_nanoseconds(l2_traffic, queued / blocks, m) * m.costs.copying_l2_share
    dram = (dram_read + outputs) / m.dram_gbs
    waves, rest = divmod(queued, resident)
    # The first blocks all ask for their first chunk at once, with nothing else to do.
    first = min(resident * m.multiprocessors / blocks, 1) * (dram_read - weights) / m.dram_gbs
    launch += 2 * max(first, 0) / ceil_div(problem.input.size.c * problem.dtype.bytes, ROW_BYTES)
    bounds = {name: queued * time for name, time in block.busy_ns.items()}
    waiting = ceil_div(queued, resident) * (block.alone_ns - max(block.busy_ns.values()))
    return Estimate(
        launch + slowest(waves * block.wave_ns(resident) + block.wave_ns(rest), l2, dram, power=CROWDED),
        bounds | {L2: l2, DRAM: dram, LATENCY: waiting, LAUNCH: launch},
        min(1, blocks / m.multiprocessors),
        Level(resident * block.l1.working_set, blocks * block.l1.traffic),
        Level(l2_set, l2_traffic),
        Level(inputs + weights + outputs, dram_read + outputs),
        dram_read,
    )


def _mma_loading(plan: MmaPlan, problem: Problem, costs: KernelCosts) -> tuple[float, float, float]:
    """For one patch: a warp's instructions, the cycles that it waits, and the bytes that come from L2."""
    size, threads, patch = problem.dtype.bytes, BLOCK_SHAPES[plan.shape].warps * WARP, plan.patch
    filled = problem.input.size.c / round_up(problem.input.size.c, plan.math.chunk_channels)
    fetched = patch.volume * ROW_BYTES * filled
    if not plan.gather:
        batches = ceil_div(patch.volume * ROW_VECTORS, BATCH_COPIES * threads)
        return batches * COPY_BATCH, 0, fetched
    vectors = ceil_div(patch.volume, threads) * ROW_VECTORS
    instructions, wait = (
        (HALF_GATHER, costs.half_gather_cycles) if size == 2 else (FLOAT_GATHER, costs.float_gather_cycles)
    )
    return vectors * instructions, vectors * wait * filled, fetched * (1 + SECTOR_BYTES / (patch.x * size))


def estimate_mma(plan: MmaPlan, problem: Problem, machine: Machine) -> Estimate:
    """A scheduler issues no other instruction in the shadow of an mma.sync, so the times of the two add up."""
    shape, size, costs = BLOCK_SHAPES[plan.shape], problem.dtype.bytes, machine.costs
    chunks, threads = ceil_div(problem.input.size.c, plan.math.chunk_channels), shape.warps * WARP
    steps, share = problem.filter.volume * chunks, shape.warps / WARP_SCHEDULERS
    loading, waiting, patch_read = _mma_loading(plan, problem, costs)

    fragments = SLICES / shape.warp_sets * (shape.warp_pixels + shape.warp_channels) / SIDE
    step = MMA_STEP + shape.warp_pixels / SIDE + WEIGHT_COPY * shape.channels * ROW_VECTORS / threads
    step += fragments * (1 + ROUNDING * (plan.math is Math.tf32))
    stores = ceil_div(plan.tile.volume // problem.pool**2 * shape.channels * size, VECTOR_BYTES * threads)
    ends: float = MMA_ENDS + TABLE_ROUND * ceil_div(plan.patch.volume, threads)
    ends += STAGED_SUM * shape.pixels * shape.channels / threads
    ends += stores * (VECTOR_STORE + (not plan.vector_output) * ELEMENT_STORE * VECTOR_BYTES / size)
    issue = (steps * step + chunks * loading + ends) * share * costs.mma_issue_cycles / machine.clock_ghz
    # TF32 has half the channels in a step, at half the rate.
    tensor = steps * shape.pixels * shape.channels * ROW_BYTES / (machine.mma_tflops * 1e3 / machine.multiprocessors)
    read = shape.warps / shape.warp_sets * (shape.warp_pixels * bank_conflicts(plan, problem) + shape.warp_channels)
    l1_bytes = (steps * (read + shape.channels) + chunks * plan.patch.volume) * ROW_BYTES
    l1_bytes += 2 * shape.pixels * shape.channels * size
    busy = {TENSOR_CORES if tensor > issue else ISSUE: tensor + issue, SHARED: l1_bytes / LINE_BYTES * machine.line_ns}

    waits = (steps * costs.barrier_cycles + chunks * waiting) / shape.warp_sets / machine.clock_ghz
    latency = machine.l2_latency_ns + (machine.dram_latency_ns - machine.l2_latency_ns) / plan.tiles.volume
    alone = slowest((tensor + issue) / min(share, 1) + waits, steps * latency / (shape.stages - 2), busy[SHARED])
    real = min(shape.channels, problem.output.size.c) * problem.input.size.c * problem.filter.volume * size
    resident = machine.resident_blocks(threads, shape.registers, plan.shared_bytes)
    block = _Block(resident, busy, alone, Level(plan.shared_bytes, l1_bytes), chunks * patch_read + real)
    launch = machine.launch_ns + costs.mma_start_cycles / machine.clock_ghz
    if plan.pack_weight:
        launch += machine.launch_ns + machine.dram_latency_ns + 2 * plan.workspace_bytes / machine.dram_gbs
    return _grid(block, plan.blocks, plan.blocks // plan.tiles.volume, launch, problem, machine)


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
    costs, serial = machine.costs, 1 if plan.zero_line else min(pixels, THREAD_PIXELS)
    step = SHARED_STEP + STAGING_STEP if plan.shared_weights else PRODUCT_STEP
    step += (loads - 1) * (THREAD_PIXELS + WARP_CHANNELS * (not plan.shared_weights))
    instructions = steps * step + PRODUCT_ENDS
    idle = BLOCK_PIXELS * THREAD_PIXELS // WARP - warps
    issued = warps * instructions + idle * (steps * (IDLE_STEP + STAGING_STEP * plan.shared_weights) + IDLE_ENDS)
    issue = issued / WARP_SCHEDULERS * costs.product_issue_cycles / machine.clock_ghz
    busy = {L1: lines * machine.line_ns, ISSUE: issue}

    reuse = _product_reuse(plan, problem, pixels)
    input_read = fetched(machine.l1_bytes / resident - shared_bytes, reuse)
    near, far = machine.l2_latency_ns - machine.l1_latency_ns, costs.product_miss_cycles / machine.clock_ghz
    misses = max(input_read / reuse[0].fetched, 1 / problem.filter.y)
    input_wait = machine.l1_latency_ns + misses * near + far / problem.filter.volume
    weight_wait = near + far / max(1, pixel_blocks * channel_blocks / resident / machine.multiprocessors)
    # A branch keeps each pixel's load from starting before the products of the one before it, and skips absent pixels.
    waits = serial * input_wait + (
        weight_wait / STAGED_AT_ONCE if plan.shared_weights else max(weight_wait - input_wait, 0)
    )
    instructions -= steps * PIXEL_STEP * (THREAD_PIXELS - serial) * (not plan.zero_line)
    alone = instructions * costs.product_lone_cycles / machine.clock_ghz + steps * waits

    l1 = Level(reuse[-1].working_set + shared_bytes, lines * LINE_BYTES)
    l2_read = input_read + steps * BLOCK_CHANNELS * LINE_BYTES
    block = _Block(resident, busy, slowest(alone, *busy.values(), power=CROWDED), l1, l2_read)
    return _grid(block, pixel_blocks * channel_blocks, channel_blocks, machine.launch_ns, problem, machine)

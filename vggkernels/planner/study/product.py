"""The plans and the cost of the ladder's middle steps, which compute a layer as matrix products in fp32."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from vggkernels.planner.estimate import CROWDED, ISSUE, L1, LINE_BYTES, Estimate, Level, Reuse, fetched, slowest
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import WARP, Plan, ceil_div
from vggkernels.planner.problem import Problem
from vggkernels.planner.sm80.cost import Block, grid_estimate

# As in csrc/study/lanes.cuh and product.cu.
LANES, CHUNK, PIXEL_GROUPS, CHANNEL_GROUPS, STAGED_STEPS, STAGED_AT_ONCE = 8, 32, 16, 2, 18, 6
THREADS = PIXEL_GROUPS * CHANNEL_GROUPS * LANES


class _Thread(NamedTuple):
    """A thread's tile and registers, and then its instructions, counted in the machine code for sm_90."""

    pixels: int
    channels: int
    registers: int
    step: int
    shared_step: int  # the same with weights in shared memory
    staging: int
    ends: int  # before the first step and after the last
    idle_ends: int


TILED, UNTILED = _Thread(4, 8, 128, 329, 243, 22, 770, 600), _Thread(1, 1, 32, 73, 60, 3, 180, 140)
IDLE_STEP, PIXEL_STEP = 25, 45


@dataclass(frozen=True)
class ProductPlan(Plan):
    """For the ladder alone: dense fp32 operands with a multiple of four channels innermost, one group, no pool."""

    vectors: bool = False
    shared_weights: bool = False
    taps_inside: bool = False
    zero_line: bool = False
    register_tiles: bool = True
    kernel = "product"

    def __str__(self) -> str:
        switches = [name.replace("_", " ") for name, on in vars(self).items() if on and name != "register_tiles"]
        switches += ["no register tiles"] * (not self.register_tiles)
        return f"matrix products ({', '.join(switches) or 'plain'})"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        size, thread = problem.output.size, TILED if self.register_tiles else UNTILED
        block_pixels, block_channels = PIXEL_GROUPS * thread.pixels, CHANNEL_GROUPS * thread.channels
        warp_pixels = WARP // LANES * thread.pixels
        all_pixels, channel_blocks = size.n * size.y * size.x, ceil_div(size.c, block_channels)
        pixels, pixel_blocks = min(all_pixels, block_pixels), ceil_div(all_pixels, block_pixels)
        steps = problem.filter.y * problem.filter.x * ceil_div(problem.input.size.c, CHUNK)
        warps = ceil_div(pixels, warp_pixels) * CHANNEL_GROUPS
        shared_bytes = self.shared_weights * STAGED_STEPS * block_channels * LINE_BYTES
        resident = machine.resident_blocks(THREADS, thread.registers, shared_bytes)

        loads = 1 if self.vectors else 4
        weight_lines = thread.channels * (2 if self.vectors or self.shared_weights else loads)
        lines = steps * (warps * (min(pixels, warp_pixels) * loads + weight_lines))
        lines += 2 * steps * block_channels * self.shared_weights
        costs, serial = machine.costs, 1 if self.zero_line else min(pixels, thread.pixels)
        step = thread.shared_step + thread.staging if self.shared_weights else thread.step
        step += (loads - 1) * (thread.pixels + thread.channels * (not self.shared_weights))
        instructions = steps * step + thread.ends
        idle_instructions = steps * (IDLE_STEP + thread.staging * self.shared_weights) + thread.idle_ends
        issued = warps * instructions + (THREADS // WARP - warps) * idle_instructions
        issue = issued / WARP_SCHEDULERS * costs.product_issue_cycles / machine.clock_ghz
        busy = {L1: lines * machine.line_ns, ISSUE: issue}

        reuse = self._reuse(problem, pixels)
        input_read = fetched(machine.l1_bytes / resident - shared_bytes, reuse)
        near, far = machine.l2_latency_ns - machine.l1_latency_ns, costs.product_miss_cycles / machine.clock_ghz
        misses = max(input_read / reuse[0].fetched, 1 / problem.filter.y)
        input_wait = machine.l1_latency_ns + misses * near + far / problem.filter.volume
        weight_wait = near + far / max(1, pixel_blocks * channel_blocks / resident / machine.multiprocessors)
        # A branch skips absent pixels, but makes each pixel's load wait for the products of the one before it.
        waits = serial * input_wait + (
            weight_wait / STAGED_AT_ONCE if self.shared_weights else max(weight_wait - input_wait, 0)
        )
        instructions -= steps * PIXEL_STEP * (thread.pixels - serial) * (not self.zero_line)
        alone = instructions * costs.product_lone_cycles / machine.clock_ghz + steps * waits

        l1 = Level(reuse[-1].working_set + shared_bytes, lines * LINE_BYTES)
        l2_read = input_read + steps * block_channels * LINE_BYTES
        block = Block(resident, busy, slowest(alone, *busy.values(), power=CROWDED), l1, l2_read)
        return grid_estimate(block, pixel_blocks * channel_blocks, channel_blocks, machine.launch_ns, problem, machine)

    def _reuse(self, problem: Problem, pixels: int) -> list[Reuse]:
        """The reuse of a block's input. Taps share it only if L1 holds all that the inner loop reads between them."""
        (_, channels, _, height, width), across = problem.input.size, problem.output.size.x
        (_, taps_y, taps_x), (_, stride_y, stride_x) = problem.filter, problem.stride
        rows, columns = max(1, pixels / across), min(pixels, across)
        patch = min((rows - 1) * min(stride_y, taps_y) + taps_y, height * problem.input.size.n)
        patch *= min((columns - 1) * min(stride_x, taps_x) + taps_x, width)
        row = channels * problem.dtype.bytes
        between = LINE_BYTES if self.taps_inside or taps_y * taps_x == 1 else row
        return [Reuse(0, pixels * taps_y * taps_x * row), Reuse(patch * between, patch * row)]

"""The plans and the cost of the kernel for a 3×3 filter on an image of up to four channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from vggkernels.planner.estimate import DRAM, ISSUE, LAUNCH, QUEUEING, Estimate, operand_bytes, slowest
from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import GROUP_CHANNELS, Kernel, Pixels, Plan, ceil_div
from vggkernels.planner.problem import Problem
from vggkernels.planner.sm90.cost import dram_nanoseconds, unstaged_estimate
from vggkernels.planner.sm90.tiled.loading import GATHER_CHANNELS, is_vgg_like

# As in csrc/sm90/first_layer.cu.
PATCH = Pixels(1, 4, 16)  # the outputs that a warp computes at once
WARPS, BLOCKS_PER_SM = 4, 3


@dataclass(frozen=True)
class FirstLayerPlan(Plan):
    blocks: int
    kernel = "first_layer"

    def __str__(self) -> str:
        return "first layer"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        dram, launch = dram_nanoseconds(problem, machine), machine.costs.first_layer_launch_ns
        issue = ceil_div(_patches(problem), self.blocks * WARPS) * machine.costs.patch_ns
        time, bounds = launch + slowest(dram, issue, power=QUEUEING), {DRAM: dram, ISSUE: issue, LAUNCH: launch}
        inputs, weights, _ = operand_bytes(problem)
        channel_blocks, haloed = ceil_div(problem.output.size.c, GROUP_CHANNELS), (PATCH.y + 2) * (PATCH.x + 2)
        l1_set = WARPS * haloed * problem.input.size.c * problem.dtype.bytes
        reads = channel_blocks * inputs * haloed // PATCH.volume + self.blocks * weights
        return unstaged_estimate(time, bounds, self.blocks * channel_blocks, l1_set, reads, problem, machine)


def first_layer_plans(problem: Problem, machine: Machine) -> Iterator[FirstLayerPlan]:
    plain = problem.plain and problem.groups == 1 and is_vgg_like(problem) and max(problem.padding) <= MAX_COUNT
    few_channels = plain and not problem.linear and problem.input.size.c <= GATHER_CHANNELS
    if problem.pool > 1 and not problem.activation.is_floor:
        return
    patches = _patches(problem)
    rows = problem.output.has_vectors(problem.dtype) and problem.output.folds("nzyxc" if problem.pool > 1 else "nzyx")
    rows = rows and problem.output.pitch <= MAX_COUNT
    if few_channels and problem.dtype.bytes == 2 and rows and patches <= MAX_COUNT:
        resident = ceil_div(machine.multiprocessors * BLOCKS_PER_SM, ceil_div(problem.output.size.c, GROUP_CHANNELS))
        yield FirstLayerPlan(min(resident, ceil_div(patches, WARPS)))


def _patches(problem: Problem) -> int:
    _, height, width = problem.pixels
    return problem.output.size.n * ceil_div(height, PATCH.y) * ceil_div(width, PATCH.x)


KERNEL = Kernel(
    "first_layer",
    first_layer_plans,
    takes="a 16-bit 3×3 filter of stride 1 from 1 to 4 channels to channels_last, with bias and either any activation "
    "or ReLU and pool",
)

"""What the costs of the matvec, stream and first-layer kernels share. These load straight into registers."""

from __future__ import annotations

from collections.abc import Mapping

from vggkernels.planner.estimate import Estimate, Level, operand_bytes
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP
from vggkernels.planner.problem import VECTOR_BYTES, Problem

LOADS_IN_FLIGHT = 8  # vectors of weights for each thread of the stream and matvec kernels


def dram_nanoseconds(problem: Problem, machine: Machine) -> float:
    """The time to move every operand once, at DRAM's peak."""
    return sum(operand_bytes(problem)) / machine.dram_gbs


def unstaged_estimate(
    time: float, bounds: Mapping[str, float], blocks: int, l1_set: int, reads: int, problem: Problem, machine: Machine
) -> Estimate:
    """Add the traffic to a modelled time. The blocks read `reads` bytes from L2 in all, and each only once."""
    inputs, weights, outputs = operand_bytes(problem)
    moved = inputs + weights + outputs
    levels = Level(l1_set, reads + outputs), Level(min(inputs, weights), reads + outputs), Level(moved, moved)
    return Estimate(time, bounds, min(1, blocks / machine.multiprocessors), *levels, inputs + weights)


def linear_estimate(
    time: float, bounds: Mapping[str, float], blocks: int, warps: int, rows: int, problem: Problem, machine: Machine
) -> Estimate:
    """The same for a linear layer, where each block reads that many whole rows of weights and inputs."""
    reads = blocks * rows * problem.input.size.c * problem.dtype.bytes
    return unstaged_estimate(
        time, bounds, blocks, warps * WARP * LOADS_IN_FLIGHT * VECTOR_BYTES, reads, problem, machine
    )

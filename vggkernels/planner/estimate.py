"""What the model says of one launch, and the parts that all kernels' costs share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vggkernels.planner.machine import Machine
from vggkernels.planner.problem import Problem

SECTOR_BYTES, LINE_BYTES = 32, 128
DRAM, L2, L1, LATENCY, LAUNCH = "DRAM bandwidth", "L2 bandwidth", "L1 throughput", "latency", "launch"
ISSUE, TENSOR_CORES, SHARED = "instruction issue", "tensor cores", "shared memory"
LONE_PASS = 2  # a pass through L1 delays its own load twice as long as it holds up others
PIPELINED, CROWDED, QUEUEING = 8, 4, 3  # powers for `slowest`, from the sharpest maximum to the softest


class Level(NamedTuple):
    """One level of the memory hierarchy. `traffic` is the bytes that pass between it and the level above."""

    working_set: float  # what it must hold for the tiles' reuse
    traffic: float


class Estimate(NamedTuple):
    nanoseconds: float
    bounds: Mapping[str, float]  # the time that each resource would need alone
    busy_share: float  # of the multiprocessors
    l1: Level  # with shared memory; the working set is one multiprocessor's
    l2: Level
    dram: Level
    dram_read_bytes: float

    @property
    def bottleneck(self) -> str:
        """The busiest resource. Idle multiprocessors are named first if using them would save a third or more."""
        name = max(self.bounds, key=self.bounds.__getitem__)
        shared_by_all = max(self.bounds.get(DRAM, 0), self.bounds.get(LAUNCH, 0))
        spread = max(self.bounds[name] * self.busy_share, shared_by_all)
        return f"idle SMs, then {name}" if spread <= self.bounds[name] * 2 / 3 and name != LATENCY else name


class Reuse(NamedTuple):
    """If a cache holds `working_set` bytes, it fetches only `fetched`."""

    working_set: float
    fetched: float


def fetched(capacity: float, loops: Iterable[Reuse]) -> float:
    """The bytes that a cache fetches. Each loop offers some reuse, and the outermost one whose data fits decides."""
    return min(loop.fetched for loop in loops if loop.working_set <= capacity)


def slowest(*times: float, power: float = PIPELINED) -> float:
    """A smooth maximum (the p-norm), because two resources that are both nearly full get in each other's way.

    The stages of a pipeline have buffers between them, and take a high power. Warps that queue take a low one.
    """
    return float(sum([time**power for time in times]) ** (1 / power))


def operand_bytes(problem: Problem) -> tuple[int, int, int]:
    size, stored = problem.dtype.bytes, (problem.extras.result or problem.dtype).bytes
    return problem.input.elements * size, problem.weight.elements * size, problem.output.elements * stored


def blockwise_dram(problem: Problem, machine: Machine, waves: float) -> tuple[float, float]:
    """L2's working set and the bytes read from DRAM, where each of `waves` reads its own pixels and all weights."""
    inputs, weights, _ = operand_bytes(problem)
    for taps, stride in zip(problem.filter, problem.stride, strict=True):
        inputs = inputs * min(taps, stride) // stride  # a stride beyond the filter skips pixels
    waves = max(waves, 1)
    working_set = weights + inputs / waves
    return working_set, inputs + weights * (1 if working_set <= machine.l2_bytes else waves)


def l2_nanoseconds(traffic: float, busiest_share: float, machine: Machine) -> float:
    """The time for that traffic through L2 or through the busiest multiprocessor's port, whichever is longer."""
    return traffic * max(1 / machine.l2_gbs, busiest_share / machine.port_gbs)

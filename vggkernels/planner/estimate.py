"""What the model says of one launch, and the parts that all kernels' models share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vggkernels.planner.machine import Machine
from vggkernels.planner.problem import Problem

SECTOR_BYTES, LINE_BYTES = 32, 128
DRAM, L2, L1, LATENCY, LAUNCH = "DRAM bandwidth", "L2 bandwidth", "L1 throughput", "latency", "launch"
ISSUE, TENSOR_CORES, SHARED = "instruction issue", "tensor cores", "shared memory"
LONE_PASS = 2  # a pass through L1 delays its own load twice as long as it holds up others
PIPELINED, CROWDED, QUEUEING = 8, 4, 3  # for `slowest`


class Level(NamedTuple):
    """`traffic` is what this level hands to the one above it, or takes from it."""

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
        """Idle multiprocessors come first where putting them to work would gain a third or more."""
        name = max(self.bounds, key=self.bounds.__getitem__)
        shared_by_all = max(self.bounds.get(DRAM, 0), self.bounds.get(LAUNCH, 0))
        spread = max(self.bounds[name] * self.busy_share, shared_by_all)
        return f"idle SMs, then {name}" if spread <= self.bounds[name] * 2 / 3 and name != LATENCY else name


class Reuse(NamedTuple):
    """If a cache holds `working_set` bytes, it fetches only `fetched`."""

    working_set: float
    fetched: float


def fetched(capacity: float, rungs: Iterable[Reuse]) -> float:
    """Each loop of a kernel is a rung: the wider the loop whose data fits, the less is fetched."""
    return min(rung.fetched for rung in rungs if rung.working_set <= capacity)


def slowest(*times: float, power: float = PIPELINED) -> float:
    """A maximum with rounded corners: two resources that are both nearly full get in each other's way.

    A pipeline's stages have buffers between them, and a sharp corner. Warps that queue and wait have a wide one.
    """
    return float(sum(time**power for time in times) ** (1 / power))


def operand_bytes(problem: Problem) -> tuple[int, int, int]:
    size = problem.dtype.bytes
    return problem.input.elements * size, problem.weight.elements * size, problem.output.elements * size


def blockwise_dram(problem: Problem, machine: Machine, waves: float) -> tuple[float, float]:
    """L2's working set and the bytes read from DRAM, where each of `waves` reads its own pixels and all weights."""
    inputs, weights, _ = operand_bytes(problem)
    for taps, stride in zip(problem.filter, problem.stride, strict=True):
        inputs = inputs * min(taps, stride) // stride  # a stride beyond the filter skips pixels
    waves = max(waves, 1)
    working_set = weights + inputs / waves
    return working_set, inputs + weights * (1 if working_set <= machine.l2_bytes else waves)


def l2_nanoseconds(traffic: float, busiest_share: float, machine: Machine) -> float:
    """L2 itself, or the port of the multiprocessor that has the largest share of the work."""
    return traffic * max(1 / machine.l2_gbs, busiest_share / machine.port_gbs)

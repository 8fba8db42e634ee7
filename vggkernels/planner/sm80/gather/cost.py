"""From one block's work to a launch's time. The gathering kernels' constants are fitted to timings on an H100."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planner import estimate
from vggkernels.planner.estimate import Estimate, Level, l2_nanoseconds, operand_bytes, slowest
from vggkernels.planner.machine import WARP_SCHEDULERS, Machine
from vggkernels.planner.plans import Math, ceil_div
from vggkernels.planner.problem import Layout, Problem

MMA_FLOP = 2 * 16 * 8 * 16  # of one instruction in fp16; one in TF32 takes as long
PASS_NS = 1500  # what one more kernel costs, however small
RUN_BYTES = 16  # what each run of adjacent bytes costs DRAM beyond its own length
ISSUE_SHARE, DRAM_SHARE = 0.68, 0.78  # the shares of the peak rates that these kernels reach


class Work(NamedTuple):
    """The work of one block."""

    instructions: float  # of all its warps
    products: float  # mma instructions
    wavefronts: float  # through L1 and shared memory, of up to 128 bytes each
    l2_bytes: float
    waiting_ns: float  # for memory and barriers, if it had its multiprocessor to itself

    def and_then(self, other: Work, times: float = 1) -> Work:
        return Work(*(own + times * more for own, more in zip(self, other, strict=True)))


def products_per_mma(math: Math) -> int:
    return 3 if math is Math.fp32 else 1


def split_instructions(math: Math) -> int:
    """The instructions that split sixteen rows of a slice for full fp32."""
    return 36 if math is Math.fp32 else 0


def instructions_per_fragment(math: Math) -> int:
    """The instructions that load sixteen rows of a slice, and round or split them."""
    return 1 + 8 * (math is Math.tf32) + split_instructions(math)


def memory_ns(machine: Machine) -> float:
    """The latency of a load while memory is busy."""
    return machine.dram_latency_ns + machine.l2_latency_ns


def run_waste(layout: Layout, pixels: int, problem: Problem) -> float:
    """How much longer memory takes where tiles of this width cut the rows of NCHW into short runs."""
    return 1 + RUN_BYTES / (pixels * problem.dtype.bytes) * (layout.stride.x == 1 and pixels < layout.size.x)


def parts_ns(results: int, splits: int, machine: Machine) -> float:
    """The time of the kernel that adds the parts of split sums."""
    return PASS_NS + 4 * results * (splits + 3) / machine.dram_gbs


def launch_estimate(
    work: Work,
    blocks: int,
    resident: int,
    shared_bytes: int,
    passes_ns: float,
    problem: Problem,
    machine: Machine,
    dram_waste: float = 1,
) -> Estimate:
    """`passes_ns` is the time of the kernels that run before and after this one."""
    busiest, sms = ceil_div(blocks, machine.multiprocessors), machine.multiprocessors
    own = {
        estimate.ISSUE: work.instructions / WARP_SCHEDULERS / ISSUE_SHARE / machine.clock_ghz,
        estimate.TENSOR_CORES: work.products * MMA_FLOP * sms / machine.mma_tflops / 1e3,
        estimate.SHARED: work.wavefronts * machine.line_ns,
    }
    bounds = {name: busiest * time for name, time in own.items()}
    moved, traffic = sum(operand_bytes(problem)), blocks * work.l2_bytes
    bounds[estimate.L2] = l2_nanoseconds(traffic, busiest / blocks, machine)
    bounds[estimate.DRAM] = dram_waste * moved / machine.dram_gbs / DRAM_SHARE
    bounds[estimate.LATENCY] = ceil_div(busiest, resident) * (work.waiting_ns + slowest(*own.values()))
    busy = slowest(*bounds.values(), power=estimate.QUEUEING)
    bounds[estimate.LAUNCH] = machine.launch_ns + passes_ns
    return Estimate(
        bounds[estimate.LAUNCH] + busy,
        bounds,
        blocks / (busiest * sms),
        Level(min(busiest, resident) * shared_bytes, blocks * work.wavefronts * estimate.LINE_BYTES),
        Level(moved, traffic),
        Level(moved, moved),
        sum(operand_bytes(problem)[:2]),
    )

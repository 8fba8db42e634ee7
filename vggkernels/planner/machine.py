"""What planning and the performance model know of a GPU. docs/files.md says what each number means."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Annotated

import msgspec
from msgspec import Meta

from vggkernels.planner.kernel_costs import KernelCosts

HOPPER = 90
WARP_SCHEDULERS = 4
REGISTERS = 65_536
RESERVED_SHARED_BYTES = 1024  # for each block
KIB, MIB, GIB = 2**10, 2**20, 2**30
H20_MULTIPROCESSORS, H20_TFLOPS, H20_DRAM_GBS = 78, 148, 4000  # quoted, since none has run this code
COLUMN_FLOP = 2 * 64 * 64  # of one tap of one wgmma column, in 16 bits


@dataclass(frozen=True)
class Machine:
    """A file's numbers must lie in these ranges, which admit any GPU but not a number in the wrong unit."""

    name: str
    source: str  # where the rates and latencies come from
    capability: Annotated[int, Meta(ge=30, le=200)]  # 90 for compute capability 9.0
    multiprocessors: Annotated[int, Meta(ge=1, le=1000)]
    l1_bytes: Annotated[int, Meta(ge=16 * KIB, le=16 * MIB)]  # of one multiprocessor, its shared memory included
    shared_bytes: Annotated[int, Meta(ge=16 * KIB, le=16 * MIB)]  # the most that a block can have
    l2_bytes: Annotated[int, Meta(ge=128 * KIB, le=4 * GIB)]
    clock_ghz: Annotated[float, Meta(ge=0.1, le=10)]
    fp32_tflops: Annotated[float, Meta(ge=0.01, le=2000)]
    mma_tflops: Annotated[float, Meta(ge=0.01, le=30_000)]  # mma.sync in fp16
    dram_gbs: Annotated[float, Meta(ge=10, le=100_000)]
    l2_gbs: Annotated[float, Meta(ge=25, le=300_000)]
    port_gbs: Annotated[float, Meta(ge=1, le=10_000)]  # from L2 into one multiprocessor
    line_ns: Annotated[float, Meta(ge=0.02, le=50)]  # L1 serves a warp's load one line at a time
    l1_latency_ns: Annotated[float, Meta(ge=1, le=1000)]
    l2_latency_ns: Annotated[float, Meta(ge=5, le=10_000)]
    dram_latency_ns: Annotated[float, Meta(ge=10, le=50_000)]
    launch_ns: Annotated[float, Meta(ge=50, le=500_000)]
    kernel_costs: KernelCosts | None = None  # the H100's, unless given
    most_threads: Annotated[int, Meta(ge=512, le=8192)] = 2048  # on one multiprocessor
    most_blocks: Annotated[int, Meta(ge=4, le=256)] = 32
    cluster_blocks: tuple[Annotated[int, Meta(ge=0, le=1000)], ...] = ()  # that run at once, in clusters of 1, 2, …

    @property
    def costs(self) -> KernelCosts:
        costs = self.kernel_costs or H100.kernel_costs
        assert costs
        return costs

    @property
    def hopper(self) -> bool:
        return self.capability == HOPPER

    @property
    def wgmma_slowness(self) -> float:
        """How many times as long a wgmma takes as on an H100."""
        return self.costs.column_ns / H100.costs.column_ns

    def concurrent_blocks(self, cluster: int) -> int:
        """A cluster lies within one GPC. GPCs differ in size, so large clusters leave some multiprocessors over."""
        if cluster <= len(self.cluster_blocks):
            return self.cluster_blocks[cluster - 1]
        return self.multiprocessors if cluster <= 2 else int(self.multiprocessors * (0.85 if cluster == 3 else 0.8))

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int = 0) -> int:
        """How many blocks one multiprocessor holds at once. `threads` counts whole warps."""
        by_memory = (self.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)
        return max(
            1, min(self.most_blocks, self.most_threads // threads, REGISTERS // (threads * registers), by_memory)
        )


def _built_in(name: str) -> Machine:
    return msgspec.json.decode(files(__package__).joinpath(f"machines/{name}.json").read_bytes(), type=Machine)


MACHINES = {name: _built_in(name) for name in ("titan-v", "h100", "h200")}
TITAN_V, H100, H200 = MACHINES.values()


def _h20() -> Machine:
    """It has an H200's multiprocessors, with tensor cores that run at a quarter of the rate."""
    column_ns = COLUMN_FLOP * H20_MULTIPROCESSORS / H20_TFLOPS / 1e3
    return replace(
        H200,
        name="H20",
        multiprocessors=H20_MULTIPROCESSORS,
        fp32_tflops=H200.fp32_tflops * H20_MULTIPROCESSORS / H200.multiprocessors,
        mma_tflops=H20_TFLOPS,
        dram_gbs=H20_DRAM_GBS,
        kernel_costs=replace(H200.costs, column_ns=column_ns, busy_column_ns=0),
    )


def resembling(name: str, capability: int, multiprocessors: int, shared_bytes: int, l2_bytes: int) -> Machine:
    """A card with these sizes, and the rates of a Hopper card's multiprocessors. Those are enough to rank plans."""
    known = H200 if "H200" in name else _h20() if re.search(r"\bH20\b", name) else H100
    share = multiprocessors / known.multiprocessors
    rates = {rate: getattr(known, rate) * share for rate in ("fp32_tflops", "mma_tflops", "dram_gbs", "l2_gbs")}
    return replace(
        known,
        name=name,
        source=f"The card's own sizes, with the {known.name}'s rates for each multiprocessor.",
        capability=capability,
        multiprocessors=multiprocessors,
        shared_bytes=shared_bytes,
        l2_bytes=l2_bytes,
        **rates,
    )

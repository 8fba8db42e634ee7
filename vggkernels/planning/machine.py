"""What planning and the performance model know of a GPU. docs/model.md says where each number comes from."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields, replace
from importlib.resources import files

from vggkernels.planning.kernel_costs import KernelCosts

HOPPER = 90
WARP_SCHEDULERS = 4
REGISTERS = 65_536
MOST_BLOCKS, MOST_THREADS = 32, 2048  # on one multiprocessor
RESERVED_SHARED_BYTES = 1024  # for each block


@dataclass(frozen=True)
class Machine:
    name: str
    source: str  # of the rates and latencies
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    l1_bytes: int  # of one multiprocessor, its shared memory included
    shared_bytes: int  # the most that a block can have
    l2_bytes: int
    clock_ghz: float
    fp32_tflops: float
    mma_tflops: float  # mma.sync in fp16
    dram_gbs: float
    l2_gbs: float
    port_gbs: float  # from L2 into one multiprocessor
    line_ns: float  # L1 serves a warp's load one line at a time
    l1_latency_ns: float
    l2_latency_ns: float
    dram_latency_ns: float
    launch_ns: float
    kernel_costs: KernelCosts | None = None  # the H100's, unless given

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type in ("int", "float") and not 1e-3 <= getattr(self, field.name) <= 1e12:
                raise ValueError(f"{field.name} must be between 0.001 and 1e12")

    @property
    def costs(self) -> KernelCosts:
        costs = self.kernel_costs or H100.kernel_costs
        assert costs
        return costs

    @property
    def hopper(self) -> bool:
        return self.capability == HOPPER

    def concurrent_blocks(self, cluster: int) -> int:
        """A cluster lies within one GPC. GPCs differ in size, so large clusters leave some multiprocessors over."""
        return self.multiprocessors if cluster <= 2 else int(self.multiprocessors * (0.85 if cluster == 3 else 0.8))

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int = 0) -> int:
        """How many blocks one multiprocessor holds at once. `threads` counts whole warps."""
        by_memory = (self.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)
        return max(1, min(MOST_BLOCKS, MOST_THREADS // threads, REGISTERS // (threads * registers), by_memory))


def _built_in(name: str) -> Machine:
    members = json.loads(files(__package__).joinpath(f"machines/{name}.json").read_bytes())
    costs = members.pop("kernel_costs", None)
    del members["format"], members["version"]
    return Machine(**members, kernel_costs=costs and KernelCosts(**costs))


MACHINES = {name: _built_in(name) for name in ("titan-v", "h100", "h200")}
TITAN_V, H100, H200 = MACHINES.values()


def resembling(name: str, capability: int, multiprocessors: int, shared_bytes: int, l2_bytes: int) -> Machine:
    """A card with these sizes, and the rates of a Hopper card's multiprocessors. They only have to rank plans."""
    known = H200 if "H200" in name else H100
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

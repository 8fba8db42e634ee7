"""A plan of the tiled kernel. csrc/sm90/plans.h says what the fields mean."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from vggkernels.planner.estimate import Estimate
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import GROUP_CHANNELS, Math, Plan, Settings
from vggkernels.planner.problem import Dtype, Problem
from vggkernels.planner.sm90.tiled.cost import estimate_tiled
from vggkernels.planner.sm90.tiled.loading import Loader, Loading
from vggkernels.planner.sm90.tiled.shared_memory import SharedMemory, check_stages, lay_out
from vggkernels.planner.sm90.tiled.stores import Store
from vggkernels.planner.sm90.tiled.tiles import Tiling

# FP8's sums lose bits while they stay in the tensor cores, and each move out of them costs about two taps.
FLOAT_RUN_TAPS, RUN_TAPS, ROUNDED_RUN_TAPS = 1, 18, 36


def run_taps_of(problem: Problem) -> int:
    if problem.extras.rounded:
        return ROUNDED_RUN_TAPS
    return FLOAT_RUN_TAPS if problem.output_dtype is Dtype.float32 else RUN_TAPS


class Schedule(Enum):
    ping_pong = 0
    cooperative_channels = 1
    cooperative_pixels = 2

    def __str__(self) -> str:
        """Its word in a plan's name, which measurements and exported programs hold."""
        return ("alternate", "channels", "pixels")[self.value]

    @property
    def job_channels(self) -> int:
        """The output channels of one job."""
        return GROUP_CHANNELS * (2 if self is Schedule.cooperative_channels else 1)


@dataclass(frozen=True)
class TiledPlan(Plan):
    math: Math
    loading: Loading
    schedule: Schedule
    tiling: Tiling
    shared: SharedMemory
    channel_blocks: int  # the jobs that share a tile and differ in their output channels
    blocks: int
    ranks: int
    store: Store
    float_stage: bool
    stages_residual: bool
    mixed: bool = False
    run_taps: int = RUN_TAPS
    interleaves: bool = False
    kernel = "tiled"

    @property
    def jobs(self) -> int:
        return self.tiling.tiles.volume * self.channel_blocks

    @property
    def job_warpgroups(self) -> int:
        """How many warpgroups share a job."""
        return 1 if self.schedule is Schedule.ping_pong else 2

    @property
    def workspace_bytes(self) -> int:
        return self.loading.workspace_bytes

    @property
    def settings(self) -> Settings:
        return Settings(self.tiling.tile, self.shared.weights.slots, self.ranks)

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        return estimate_tiled(self, problem, machine)

    def with_stages(self, stages: int) -> TiledPlan:
        """The weights get that many slots, and the inputs give up some of theirs if they must."""
        check_stages(stages)
        shared, weights = self.shared, self.shared.weights._replace(slots=stages)
        for inputs in range(shared.inputs.slots, min(shared.inputs.slots, 2) - 1, -1):
            pipelines = (shared.inputs._replace(slots=inputs), weights, shared.stages, shared.raw_boxes)
            if laid := lay_out(self.tiling, *pipelines, shared.raw_box_width, resident=False, clustered=self.ranks > 1):
                return replace(self, shared=laid)
        raise ValueError(f"stages={stages} needs more shared memory than a block has, with {self}")

    def __str__(self) -> str:
        loading, tiling = self.loading, self.tiling
        notes = [
            f"{tiling.style} {'×'.join(map(str, tiling.tile))} n{tiling.columns}",
            str(self.schedule),
            loading.loader.name
            + ("" if loading.loader in (Loader.tma, Loader.transpose, Loader.im2col) else f"×{loading.input_warps}"),
            *["masked input"] * any(loading.input_mask),
            *["packed input"] * loading.pack_input,
            *["packed weights"] * loading.pack_weight,
            *["weights across"] * loading.weights_across,
            *["resident weights"] * self.shared.resident,
            *["stored by TMA"] * self.store.copies,
            *[f"split-K {self.ranks}"] * (self.ranks > 1),
        ]
        return f"tiled {self.math.name} ({', '.join(notes)})"

"""A plan of the single-tap kernel. csrc/sm90/plans.h says what the fields mean."""

from __future__ import annotations

from dataclasses import dataclass

from vggkernels.planner.estimate import Estimate
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Math, Plan, Settings
from vggkernels.planner.problem import Problem
from vggkernels.planner.sm90.cluster import ALONE, Cluster
from vggkernels.planner.sm90.single_tap.cost import estimate_single_tap
from vggkernels.planner.sm90.single_tap.tiles import GROUP_PIXELS, Access, Tiles
from vggkernels.planner.sm90.tiled.shared_memory import Pipeline


@dataclass(frozen=True)
class SingleTapPlan(Plan):
    math: Math
    groups: int
    columns: int
    access: Access
    cluster: Cluster
    walkers: int
    pipeline: Pipeline
    stage_offset: int
    barrier_offset: int
    shared_bytes: int
    kernel = "single_tap"
    stages_residual = True  # any residual arrives during the products

    @property
    def resident(self) -> bool:
        return self.pipeline.offset > 0

    @property
    def workspace_bytes(self) -> int:
        return self.access.packed_bytes

    @property
    def settings(self) -> Settings:
        return Settings((self.groups * GROUP_PIXELS, self.columns), self.pipeline.slots)

    def __str__(self) -> str:
        notes = [f"{self.groups * GROUP_PIXELS}×{self.columns}", f"{self.pipeline.slots} slots"]
        notes += [f"{self.walkers} walkers"] * (self.stage_offset > 0) + ["resident weights"] * self.resident
        notes += [str(self.cluster)] * (self.cluster != ALONE)
        notes += ["packed weights"] * bool(self.workspace_bytes)
        return f"single tap {self.math.name} ({', '.join(notes)})"

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        return estimate_single_tap(self, Tiles(problem, self.access, self.groups, self.columns), machine)

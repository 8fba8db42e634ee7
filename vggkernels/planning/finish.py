"""The plan of the pass that applies an epilogue to sums that are already in memory."""

from __future__ import annotations

from dataclasses import dataclass

from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import Plan
from vggkernels.planning.problem import Problem


@dataclass(frozen=True)
class FinishPlan:
    float_input: bool
    channel_sums: bool
    kernel = "finish"
    workspace_bytes = 0

    def __str__(self) -> str:
        return "finish" + " with channel sums" * self.channel_sums


def finish_plan(problem: Problem, machine: Machine | None, *, float_input: bool, channel_sums: bool) -> Plan:
    """`problem.input` holds the sums. With `channel_sums`, the call's bias receives each output channel's sum."""
    return FinishPlan(float_input, channel_sums)

"""A cycle model that ranks the candidate plans."""

from __future__ import annotations

from vggkernels.planning.candidates import candidates
from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import (
    DirectPlan,
    FirstLayerPlan,
    Loader,
    MatvecPlan,
    Plan,
    StreamPlan,
    Teaming,
    TiledPlan,
    ceil_div,
)
from vggkernels.planning.problem import Problem


def tiled_cycles(plan: TiledPlan, problem: Problem, machine: Machine) -> float:
    t, f = plan.tiling, plan.feed
    groups = 1 if plan.teaming is Teaming.alternate else 2
    active = min(plan.blocks, machine.multiprocessors)
    wb = 0 if plan.shared.resident else f.taps * plan.shared.weights.slot_bytes
    ib = t.shifts * t.box.volume * 128
    tensor = f.taps * max(250, groups * (2 * t.columns + 40))
    smem = f.taps * groups * (64 + t.columns) + (wb + ib * (1 if f.loader is Loader.tma else 3)) / 128
    l2 = (wb + ib) / min(56, 4300 / active)
    conv = 0 if f.loader in (Loader.tma, Loader.transpose) else ceil_div(t.box.volume, 32) / f.input_warps * 1800
    main = max(tensor, smem, l2, conv) * ceil_div(f.chunks, plan.ranks)
    epi = 300 + t.columns * 3 * problem.dtype.bytes
    n = ceil_div(plan.jobs * plan.ranks, active)
    job = max(main, epi / plan.shared.stages.slots) if groups == 1 else main + epi / 2
    pack = 3000 + f.workspace_bytes / 1200 if f.workspace_bytes else 0
    return 4000 + n * job + epi + pack + 1500 * (plan.ranks > 1)


def cycles(plan: Plan, problem: Problem, machine: Machine) -> float:
    if isinstance(plan, DirectPlan):
        return float("inf")
    if isinstance(plan, FirstLayerPlan | MatvecPlan):
        return 0
    if isinstance(plan, StreamPlan):
        return 3000 + problem.weight.elements * problem.dtype.bytes / 1700 * ceil_div(problem.input.size.x, 16)
    return tiled_cycles(plan, problem, machine)


def choose(problem: Problem, machine: Machine) -> Plan:
    return min(candidates(problem, machine), key=lambda plan: cycles(plan, problem, machine))

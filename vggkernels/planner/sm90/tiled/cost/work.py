"""The work of a launch's busiest block, and how full the card is meanwhile."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Math, ceil_div
from vggkernels.planner.problem import Form, Problem
from vggkernels.planner.sm90.tiled.loading import K_STEPS

if TYPE_CHECKING:
    from vggkernels.planner.sm90.tiled.plan import TiledPlan


class Work(NamedTuple):
    plan: TiledPlan
    problem: Problem
    machine: Machine
    blocks: int  # that run at once
    jobs: int
    chunks: float  # of an average job
    groups: int  # warpgroups that share a job
    channels: float  # of the input, in an average chunk
    products: float  # whole rows of wgmmas in an average chunk
    busy: float  # the average share of the multiprocessors that is busy
    lopsided: float  # how much longer than the average block the slowest one waits for DRAM


def work_of(plan: TiledPlan, problem: Problem, machine: Machine) -> Work:
    loading, whole = plan.loading, plan.math.chunk_channels
    blocks = min(plan.blocks, machine.concurrent_blocks(plan.ranks))
    jobs, chunks = ceil_div(plan.jobs * plan.ranks, blocks), ceil_div(loading.chunks, plan.ranks)
    groups = plan.job_warpgroups
    # The short last chunk helps only if no other rank has as many chunks.
    short = (plan.ranks == 1 or loading.chunks % plan.ranks == 1) / chunks
    channels = whole - short * (-problem.input.size.c % whole)
    products = loading.taps * groups * (1 - short * (1 - loading.last_steps / K_STEPS) * (plan.math is not Math.fp32))
    busy = plan.jobs * plan.ranks / jobs / machine.multiprocessors
    # The phases of a strided transposed layer share the taps, and some may have none.
    share = problem.filter.volume / problem.stride.volume / loading.taps if problem.form is Form.transposed else 1
    share += (1 - share) / jobs  # the busiest block starts on the phase that has the most
    return Work(
        plan, problem, machine, blocks, jobs, chunks * share, groups, channels, products, busy, _lopsided(plan, machine)
    )


def _lopsided(plan: TiledPlan, machine: Machine) -> float:
    """A launch gets the multiprocessors that the previous one leaves. On half the card, GPCs are the most uneven.

    Clusters of three or more fill some GPCs and not others, however many multiprocessors they use.
    """
    share = plan.blocks / machine.multiprocessors
    if plan.workspace_bytes or (plan.ranks == 1 and share <= 1 / 2):
        return 0
    unfilled = 1 - share if plan.ranks > 2 and share > 1 / 2 else 0
    return max(0, 1 - abs(4 * share - 2), unfilled) * machine.costs.lopsided_share

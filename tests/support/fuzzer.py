"""Seeded layers, each with plans picked so that together they reach every variant of the Hopper kernels."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from oracle import LAYOUTS, PRECISIONS

from vggkernels.planner.arguments import Epilogue, ExtraOperands, Layer
from vggkernels.planner.describe import describe_forward
from vggkernels.planner.machine import H100
from vggkernels.planner.plans import DirectPlan
from vggkernels.planner.registry import HOPPER_KERNELS, candidates
from vggkernels.planner.sm80.mma import MmaPlan
from vggkernels.planner.sm90.first_layer import FirstLayerPlan
from vggkernels.planner.sm90.tiled.plan import TiledPlan
from vggkernels.planner.sm90.tiled.stores import Store
from vggkernels.runtime.operands import operands

CASES = 200
PLANS_PER_CASE = 6
SIDES = (1, 2, 3, 6, 7, 8, 9, 13, 14, 15, 16, 17, 23, 27, 28, 29, 31, 32, 33, 40, 57, 65, 8, 16, 24, 40, 56, 72)
CHANNELS = (1, 2, 3, 4, 5, 8, 16, 24, 32, 40, 56, 64, 64, 72, 96, 128, 136, 200, 264)
OUTPUTS = (1, 7, 8, 24, 56, 64, 64, 72, 100, 128, 136, 200)


class Case(NamedTuple):
    input_shape: tuple
    outputs: int
    layout: str
    bias: bool
    options: dict
    multiprocessors: int  # a small machine gives each block many jobs of a small layer


def random_case(rng):
    options = {"activation": rng.choice([None, "relu"])}
    if rng.random() < 0.25:
        shape = (rng.choice((1, 1, 7, 8, 9, 16, 17, 33, 64, 130, 257, 600)), rng.choice((*CHANNELS, 520, 1032, 4104)))
    else:
        padding = rng.choice([0, 1, 1, 1, (1, 0), (0, 1), 2])
        least = 1 if padding in (1, 2) else 3
        height, width = (max(least, rng.choice(SIDES)) for _ in range(2))
        shape = (rng.choice((1, 2, 3, 9) if height * width < 300 else (1, 2)), rng.choice(CHANNELS), height, width)
        if height * width < 100 and rng.random() < 0.5:  # deep enough to split eight ways
            shape = (shape[0], 520, height, width)
        options |= {"padding": padding, "pool": 2 if min(height, width) > least and rng.random() < 0.4 else None}
    layout = rng.choice(["nhwc", "nchw"]) if len(shape) == 4 else "nchw"
    return Case(shape, rng.choice(OUTPUTS), layout, rng.random() < 0.8, options, rng.choice((1, 3, 4, 132, 132)))


def problem_of(case, precision):
    shapes = (case.input_shape, (case.outputs, case.input_shape[1], 3, 3)[: len(case.input_shape)])
    tensors = [torch.empty(shape, dtype=PRECISIONS[precision], memory_format=LAYOUTS[case.layout]) for shape in shapes]
    return forward_problem(*tensors, tf32=precision == "tf32", **case.options)


def forward_problem(x, w, activation=None, pool=None, **geometry):
    layer = Layer(w.dim() - 2, **geometry)
    return describe_forward(operands(x, w, None), ExtraOperands(), True, layer, Epilogue(activation, pool)).problem


def is_hopper(plan):
    return plan.kernel in {kernel.name for kernel in HOPPER_KERNELS}


def variants(plan, problem):
    """The compiled instances and the combinations of code paths that a plan runs."""
    if isinstance(plan, FirstLayerPlan):
        return {("first layer", problem.input.size.c), ("first layer", "pool", problem.pool)}
    if isinstance(plan, MmaPlan):
        return {("mma", plan.shape, plan.gather, plan.vector_output, problem.pool)}
    if not isinstance(plan, TiledPlan):
        return {(type(plan).__name__, plan)}
    loading, tiling, many_jobs = plan.loading, plan.tiling, plan.jobs * plan.ranks > plan.blocks
    return {
        ("columns", loading.input_warps, tiling.columns, plan.ranks > 1),
        ("loading", loading.loader, loading.input_warps, loading.pack_input, loading.pack_weight, many_jobs),
        ("style", tiling.style, plan.schedule, loading.loader, tiling.tile.n > 1),
        ("store", tiling.transposed, plan.ranks > 1, problem.pool, problem.output.has_vectors(problem.dtype)),
        ("turns", plan.schedule, plan.shared.stages.slots, plan.shared.resident, many_jobs),
        ("copy", plan.store, tiling.style, tiling.part.n > 1, plan.shared.stages.slots, many_jobs),
        ("planes", plan.store is Store.tma_planes and tiling.part.x),
        ("ranks", plan.ranks, plan.schedule),
        ("raw_boxes", plan.shared.raw_boxes.slots, plan.ranks > 1, many_jobs, tiling.tiles.x > 1),
        ("half chunk", loading.last_steps < 4, plan.ranks > 1),
    }


@cache
def schedule(precision):
    """[(case, plans)], the variants that those plans run, and the variants of all candidates."""
    rng, runs, possible, cases = random.Random(precision), Counter(), set(), []
    for _ in range(CASES):
        case = random_case(rng)
        problem = problem_of(case, precision)
        plans = candidates(problem, replace(H100, multiprocessors=case.multiprocessors))
        offered = {
            plan: variants(plan, problem) for plan in plans if is_hopper(plan) or isinstance(plan, MmaPlan | DirectPlan)
        }
        possible.update(*offered.values())
        picked = []
        while offered and (len(picked) < PLANS_PER_CASE or possible - runs.keys()):
            plan = max(offered, key=lambda plan: max(1 / (1 + runs[v]) for v in offered[plan]) + rng.random() * 1e-3)
            runs.update(offered.pop(plan))
            picked.append(plan)
        cases.append((case, picked))
    return cases, set(runs), possible

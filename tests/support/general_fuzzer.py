"""Seeded layers of every form and epilogue, with plans that together reach every general path of the Hopper kernels."""

import random
from collections import Counter
from dataclasses import replace

from oracle import PRECISIONS
from raw_calls import KEEPS, LAYOUTS, Epilogue, Layer, with_bias_gradient

from vggkernels.planner.machine import H100
from vggkernels.planner.problem import Activation, Form, Keep, Mask
from vggkernels.planner.sm90.tiled.loading import Loader
from vggkernels.planner.sm90.tiled.search import tiled_plans
from vggkernels.planner.sm90.tiled.stores import Store
from vggkernels.planner.sm90.tiled.unfolding import unfolding
from vggkernels.planner.sm90.weight_gradient import WeightGradientPlan, weight_gradient_plans

CASES, RESIDUAL_BLOCKS = 160, 24
PLANS_PER_CASE = 4
WIDTHS = (8, 24, 32, 40, 64, 64, 72, 136, 200)


def draw_layer(rng, widths):
    if rng.random() < 0.55:
        return Layer.draw(rng, 1, widths, sides=range(1, 18), taps=(1, 1, 2, 3, 3, 4))
    taps = rng.choice(((3, 3), (3, 3), (3, 3), (1, 1), (1, 5), (4, 2)))
    dilation = rng.choice(((1, 1), (1, 1), (1, 1), (2, 1), (1, 2)))
    sides = (rng.choice((9, 10, 14, 16, 23, 24)) for _ in range(2))
    padding = (rng.choice((count // 2, count // 2, 0, count - 1)) for count in taps)
    if rng.random() < 0.2:
        return Layer(2, 1, *widths, (4, *sides), (rng.randint(1, 3), *taps), (rng.randint(1, 2), 1, 1), (1, *padding))
    return Layer(rng.randint(1, 2), 1, *widths, (1, *sides), (1, *taps), (1, 1, 1), (0, *padding), (1, *dilation))


def draw_call(rng, precision, form, device, residual_block):
    dtype, widths = PRECISIONS[precision], [rng.choice(WIDTHS) for _ in range(2)]
    layouts = [rng.choice(("pixels", "pixels", "planes", *LAYOUTS)) for _ in range(5)]
    if form is Form.weight_gradient:
        layouts[0] = layouts[2] = "pixels"
    elif rng.random() < 0.2:
        widths[rng.randrange(2)] = rng.choice((3, 5, 21))
    epilogue = replace(Epilogue.draw(rng, dtype, windows=rng.random() < 0.6), odd=(0, 0))
    layer = draw_layer(rng, widths)
    if form is not Form.weight_gradient and rng.random() < 0.35:  # as in training
        layouts[2:], mask = ["pixels"] * 3, rng.choice(list(Mask))
        masked, pools = mask in (Mask.apply, Mask.unpool), rng.random() < 0.5
        activation = rng.choice((Activation.none, Activation.relu, epilogue.activation))
        epilogue = Epilogue(Activation.none if masked else activation, bias=not masked, mask=mask)
        if pools and not masked:
            epilogue.pool, epilogue.keep = 2, rng.choice(KEEPS)
            layer = Layer(
                2, 1, *widths, (1, 2 * rng.randint(1, 12), 2 * rng.randint(1, 12)), (1, 3, 3), padding=(0, 1, 1)
            )
        else:
            epilogue.residual = rng.random() < 0.6
            epilogue.keep = Keep.nothing if epilogue.activation.is_floor else rng.choice(KEEPS[:2])
    elif rng.random() < 0.3:
        epilogue = Epilogue(epilogue.activation, bias=True, scaled=epilogue.scaled)
    if residual_block:
        layouts[2:], epilogue = ["pixels"] * 3, Epilogue(bias=True, scaled=epilogue.scaled, residual=True)
        epilogue.activation = rng.choice((Activation.none, Activation.relu))
    call = layer.call(form, dtype, device, layouts, epilogue)
    call.problem = replace(call.problem, tf32=precision == "tf32")
    if form is Form.weight_gradient and dtype.itemsize == 2 and epilogue.bias:
        return with_bias_gradient(call, floats=epilogue.float_channels)
    return call


def variants(plan, problem):
    if isinstance(plan, WeightGradientPlan):
        return {
            ("warpgroups", plan.warpgroups),
            ("result", plan.through_workspace, problem.extras.wide),
            ("pixels", plan.tile_rows > 0, plan.overhangs, plan.through_workspace, plan.splits > 1),
            ("bias", problem.extras.float_channels, plan.warpgroups, plan.through_workspace),
            *[("cluster", *plan.cluster, plan.splits > 1)] * (plan.cluster.ranks > 1),
            ("depth", plan.tile_rows > 0, problem.pixels.z > 1),
        }
    loading, extras, many_jobs = plan.loading, problem.extras, plan.jobs * plan.ranks > plan.blocks
    phased = loading.loader is Loader.im2col and unfolding(problem).phases > 1
    found = {
        ("loader", loading.loader, loading.pack_input, loading.pack_weight, loading.weights_across),
        ("style", plan.tiling.style, plan.schedule),
        ("store", plan.store, plan.tiling.style, plan.shared.stages.slots, many_jobs),
        ("phases", phased, plan.schedule, many_jobs, plan.ranks > 1, plan.interleaves),
        ("activation", problem.activation),
        ("late activation", problem.activation.is_floor, plan.store, plan.float_stage, plan.ranks > 1),
    }
    if plan.stages_residual:
        found.add(("staged residual", plan.store, plan.schedule, many_jobs, plan.tiling.style, problem.activation))
    if loading.loader is Loader.tma:
        found.add(("boxes", plan.tiling.style, problem.stride.volume > 1, problem.pixels.z > 1, plan.store))
    if plan.store is Store.packed:
        found.add(
            ("packed", extras.mask, problem.pool, extras.keep, extras.residual is not None, problem.activation.is_floor)
        )
    if plan.store is Store.general:
        found.add(("mask", extras.mask, problem.pool, loading.loader is Loader.im2col, plan.ranks > 1))
        found.add(("tensors", extras.keep, extras.wide, extras.residual is not None))
    return found


def runs(precision, form, device):
    """(call, plan, variants), where the plans are those whose variants have run least."""
    rng, counts = random.Random(precision + form.name), Counter()
    planner = weight_gradient_plans if form is Form.weight_gradient else tiled_plans
    for index in range(CASES // 2 if form is Form.weight_gradient else CASES + RESIDUAL_BLOCKS):
        call = draw_call(rng, precision, form, device, residual_block=index >= CASES)
        plans = planner(call.problem, replace(H100, multiprocessors=rng.choice((1, 3, 132))))
        offered = {plan: variants(plan, call.problem) for plan in plans}
        for _ in range(min(len(offered), PLANS_PER_CASE)):
            plan = max(offered, key=lambda plan: sum(4.0 ** -counts[v] for v in offered[plan]) + rng.random() * 1e-3)
            counts.update(offered[plan])
            yield call, plan, offered.pop(plan)

"""The pass that applies an epilogue to sums in memory, and masks and sums gradients."""

import math
import random
from itertools import product

import pytest
import torch
from oracle import error
from raw_calls import DTYPES, EXACT, LAYOUTS, Epilogue, pointwise_call, small, with_channel_sums

from vggkernels import runtime
from vggkernels.planner.problem import Activation, Keep, Mask
from vggkernels.planner.simt.pointwise import DirectPointwisePlan, PointwisePlan, pointwise_plan


def plan_of(call, float_input=False, channel_sums=False):
    return pointwise_plan(
        call.problem, runtime.machine_of(call.device), float_input=float_input, channel_sums=channel_sums
    )


def test_random_epilogues_are_exact_in_every_access(device):
    rng = random.Random(0)
    reached = set()
    for _ in range(800):
        dtype = rng.choice(DTYPES)
        epilogue = Epilogue.draw(rng, dtype)
        float_input = dtype.itemsize == 2 and rng.random() < 0.3
        channel_sums = epilogue.activation in EXACT and rng.random() < 0.4
        epilogue.bias &= not channel_sums
        sides = [rng.choice((1, 2, 3, 4, 7, 8, 12, 21)) + epilogue.pool - 1 for _ in "yx"]
        shape = (rng.randint(1, 3), rng.choice((1, 3, 8, 22, 36, 136)), rng.choice((1, 1, 2)), *sides)
        layouts = [rng.choice((*LAYOUTS, "broadcast")), *rng.choices(LAYOUTS, k=3)]
        layouts = rng.choice((layouts, rng.choices(LAYOUTS[:2], k=4), [rng.choice(LAYOUTS[:2])] * 4))
        call = pointwise_call(shape, epilogue, dtype, device, layouts, float_input)
        if channel_sums:
            with_channel_sums(call, output=dtype is torch.float64 or rng.random() < 0.7)
        plan = plan_of(call, float_input, channel_sums)
        call.check(plan)
        if isinstance(plan, PointwisePlan):
            reached |= {(dtype, name, getattr(plan, name).access) for name in ("input", "output", "residual", "kept")}
            if call.operands[3] is not None:  # with no output, this kernel only sums its input
                call.check(DirectPointwisePlan(float_input, channel_sums))
    assert len(reached) == 3 * 4 * 3


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("mask", [Mask.none, Mask.apply, Mask.unpool])
def test_the_masks_of_channels_last_gradients_are_exact(mask, dtype, device):
    def uneven(*shape):
        return small(*shape) * 2.0 ** torch.randint(0, 10, shape)  # with a residual, these need rounding

    for residual, odd, output in product((False, True), ((0, 0), (1, 1)), (False, True)):
        epilogue = Epilogue(mask=mask, residual=residual, odd=odd, float_channels=True)
        call = pointwise_call((3, 40, 1, 9, 11), epilogue, dtype, device, ["pixels"] * 4, make=uneven)
        call.check(plan_of(call))
        with_channel_sums(call, output).check(plan_of(call, channel_sums=True))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_nan_passes_relu_and_the_last_one_wins_its_window(layout, device):
    def spoiled(*shape):
        return small(*shape).masked_fill(torch.rand(shape) < 0.3, math.nan)

    epilogue = Epilogue(Activation.relu, pool=2, keep=Keep.before, mask=Mask.write)
    call = pointwise_call((2, 8, 1, 9, 12), epilogue, torch.bfloat16, device, [layout] * 4, make=spoiled)
    call.check(plan_of(call))


@pytest.mark.parametrize("mask", [Mask.apply, Mask.unpool])
def test_a_mask_stops_nan(mask, device):
    call = pointwise_call(
        (2, 8, 1, 5, 6), Epilogue(mask=mask), torch.half, device, ["pixels"] * 4, make=lambda *s: small(*s) / 0
    )
    assert call.expected[0][1].eq(0).any()
    call.check(plan_of(call))


def test_the_channel_sums_of_an_empty_batch_are_zero(device):
    call = with_channel_sums(pointwise_call((0, 6, 1, 4, 4), Epilogue(), torch.float32, device, ["planes"] * 4))
    call.check(plan_of(call, channel_sums=True))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_long_channel_sums_keep_their_precision(layout, device):
    shape, positive = (2, 8, 1, 400, 400), lambda *shape: torch.rand(shape).double()
    call = with_channel_sums(
        pointwise_call(shape, Epilogue(), torch.float32, device, [layout] * 4, make=positive), False
    )
    call.launcher(plan_of(call, channel_sums=True))()
    assert error(*call.expected[0]) < 2e-7

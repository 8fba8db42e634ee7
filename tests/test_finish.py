"""The pass that applies an epilogue to sums in memory, and gates and sums gradients."""

import random

import torch
from raw_calls import DTYPES, LAYOUTS, Epilogue, finish_call, with_channel_sums

from vggkernels import runtime
from vggkernels.planning.finish import finish_plan
from vggkernels.planning.problem import Activation


def test_random_epilogues_are_exact(device):
    rng = random.Random(0)
    for _ in range(300):
        dtype = rng.choice(DTYPES)
        epilogue = Epilogue.draw(rng, dtype)
        float_input = dtype.itemsize == 2 and rng.random() < 0.3
        channel_sums = epilogue.activation is not Activation.silu and rng.random() < 0.4
        epilogue.bias &= not channel_sums
        shape = (rng.randint(1, 3), rng.choice((1, 3, 8, 22)), rng.randint(1, 2), rng.randint(2, 9), rng.randint(2, 9))
        layouts = [rng.choice((*LAYOUTS, "broadcast")), *rng.choices(LAYOUTS, k=3)]
        call = finish_call(shape, epilogue, dtype, device, layouts, float_input)
        if channel_sums:
            with_channel_sums(call, output=rng.random() < 0.7)
        machine = runtime.machine_of(torch.device(call.device))
        call.check(finish_plan(call.problem, machine, float_input=float_input, channel_sums=channel_sums))

"""The direct kernel, in every form and with every epilogue."""

import math
import random

import pytest
import torch
from oracle import error
from raw_calls import DTYPES, LAYOUTS, Epilogue, Layer, small

from vggkernels.planner.plans import DirectPlan
from vggkernels.planner.problem import Activation, Form, Keep, Mask

PLANES = ["planes"] * 5


@pytest.mark.parametrize("form", Form)
def test_random_layers_are_exact(form, device):
    rng = random.Random(form.value)
    for _ in range(150):
        dtype = rng.choice(DTYPES)
        layer = Layer.draw(rng, rng.choice((1, 1, 2, 5)), rng.choices((1, 2, 3, 4, 9), k=2))
        epilogue = Epilogue.draw(rng, dtype)
        if form is Form.transposed and epilogue.mask is Mask.write and epilogue.keep is Keep.nothing:
            epilogue.residual = True  # nothing else tells the size of the mask
        layer.call(form, dtype, device, rng.choices(LAYOUTS, k=5), epilogue).check(DirectPlan())


@pytest.mark.parametrize("form", Form)
def test_an_empty_batch_writes_nothing_but_a_zero_weight_gradient(form, device):
    Layer(0, 2, 3, 3, (1, 5, 5), (1, 3, 3)).call(form, torch.float32, device, PLANES).check(DirectPlan())


@pytest.mark.parametrize("form", Form)
def test_long_sums_keep_their_precision(form, device):
    wide = {Form.forward: (1, 20_000, 2, (1, 3, 3)), Form.transposed: (1, 2, 20_000, (1, 3, 3))}
    layer = Layer(2, *wide.get(form, (1, 2, 2, (1, 300, 300))), (1, 3, 3))
    call = layer.call(form, torch.float32, device, PLANES, make=lambda *shape: torch.rand(shape).double())
    call.launcher(DirectPlan())()
    assert error(*call.expected[0]) < 1e-7


def test_nan_passes_relu_and_wins_its_window(device):
    def spoiled(*shape):
        return small(*shape).masked_fill(torch.rand(shape) < 0.1 * (shape[-1] > 1), math.nan)

    epilogue = Epilogue(Activation.relu, pool=2, keep=Keep.after, mask=Mask.write)
    call = Layer(2, 6, 1, 1, (1, 9, 9), (1, 1, 1)).call(Form.forward, torch.float16, device, PLANES, epilogue, spoiled)
    assert call.expected[0][1].isnan().any()
    call.check(DirectPlan())

"""The Hopper kernels at any geometry, forward and backward, bit for bit against float64."""

import math

import pytest
import torch
from general_fuzzer import runs
from raw_calls import Layer, small

from vggkernels.planning.machine import H100
from vggkernels.planning.plans import Loader, Teaming
from vggkernels.planning.problem import Activation, Form, Keep, Mask
from vggkernels.planning.weight_gradient import TEAMS, weight_gradient_plans

FORMS = (Form.forward, Form.transposed)


def reached(precision, *forms):
    found = set().union(*(variants for form in forms for _, _, variants in runs(precision, form, "cpu")))
    return lambda kind, *fields: {tuple(v[field] for field in fields) for v in found if v[0] == kind}


def test_the_fuzzer_reaches_every_general_path():
    of = reached("bf16", *FORMS)
    assert of("loader", 1) >= {(loader,) for loader in Loader if loader not in (Loader.quads, Loader.gather)}
    assert of("loader", 1, 4) >= {(Loader.im2col, True), (Loader.tma, True)}
    assert of("phases", 1, 2, 3) >= {(True, team, many_jobs) for team in Teaming for many_jobs in (False, True)}
    assert (True, True) in of("phases", 1, 4)
    assert of("mask", 1, 3) == {(mask, unfolded) for mask in Mask for unfolded in (False, True)}
    assert of("activation", 1, 2) >= {(kind, True) for kind in Activation} | {(Activation.prelu, False)}
    assert of("boxes", 2, 3) == {(strided, deep) for strided in (False, True) for deep in (False, True)}
    assert of("packed", 1, 4) >= {(mask, True) for mask in Mask} | {(mask, False) for mask in Mask}
    assert of("packed", 2, 3) >= {(2, keep) for keep in Keep}
    assert of("tensors", 1, 3) == {(keep, residual) for keep in Keep for residual in (False, True)}


def test_the_fuzzer_reaches_every_weight_gradient():
    of = reached("bf16", Form.weight_gradient)
    assert of("team", 1, 2, 3) == set(TEAMS)
    assert (True, True) in of("depth", 1, 2)
    assert of("pixels", 1, 3) >= {(True, True), (False, True), (False, False)}


@pytest.mark.hopper
@pytest.mark.parametrize("form", FORMS)
def test_every_general_path(precision, form):
    for call, plan, _ in runs(precision, form, "cuda"):
        call.check(plan)


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_every_weight_gradient(name):
    for call, plan, _ in runs(name, Form.weight_gradient, "cuda"):
        call.check(plan)


@pytest.mark.hopper
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_tile_that_overhangs_the_image_spreads_no_nan(poison, padding):
    """The last pixel of the input is read by some taps only."""
    fine = (1, 13, 11)

    def make(*shape):
        values = small(*shape)
        if shape[2:] == fine and shape[1] == 16:
            values[-1, 5, 0, -1, -1] = poison
        return values

    layer = Layer(2, 1, 16, 24, fine, (1, 3, 3), padding=(0, padding, padding))
    call = layer.call(Form.weight_gradient, torch.float16, "cuda", ["pixels"] * 5, make=make)
    plans = list(weight_gradient_plans(call.problem, H100))
    assert any(plan.overhangs for plan in plans)
    for plan in plans:
        call.check(plan)

"""The Hopper kernels at any geometry, forward and backward, bit for bit against float64."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from general_fuzzer import runs
from oracle import LAYOUTS, assert_same, integers, layer
from raw_calls import KEEPS, Layer, small

import vggkernels as vk
from vggkernels import runtime
from vggkernels.ops import convolution
from vggkernels.planner.machine import H100
from vggkernels.planner.plans import Math
from vggkernels.planner.problem import Activation, Form, Keep, Mask
from vggkernels.planner.registry import candidates
from vggkernels.planner.sm90.tiled.loading import Loader
from vggkernels.planner.sm90.tiled.plan import Schedule
from vggkernels.planner.sm90.tiled.stores import Store
from vggkernels.planner.sm90.weight_gradient import FOR_RUNS, FOR_TILES, weight_gradient_plans

FORMS = (Form.forward, Form.transposed)


def reached(precision, *forms):
    found = set().union(*(variants for form in forms for _, _, variants in runs(precision, form, "cpu")))
    return lambda kind, *fields: {tuple(v[field] for field in fields) for v in found if v[0] == kind}


def test_the_fuzzer_reaches_every_general_path():
    of = reached("bf16", *FORMS)
    assert of("loader", 1) >= {(loader,) for loader in Loader if loader not in (Loader.quads, Loader.gather)}
    assert of("loader", 1, 4) >= {(Loader.im2col, True), (Loader.tma, True)}
    assert of("phases", 1, 2, 3) >= {
        (True, warpgroups, many_jobs) for warpgroups in Schedule for many_jobs in (False, True)
    }
    assert (True, True) in of("phases", 1, 4)
    assert of("phases", 1, 3, 5) >= set(product((True,), (False, True), (False, True)))
    assert of("mask", 1, 3) == {(mask, unfolded) for mask in Mask for unfolded in (False, True)}
    assert of("activation", 1) == {(kind,) for kind in Activation}
    assert of("late activation", 1, 2) >= {(False, store) for store in Store}
    assert (False, Store.plain, True) in of("late activation", 1, 2, 4)
    assert of("packed", 2, 3, 5) >= {(1, Keep.before, False), (1, Keep.nothing, False)}
    staged = product((Store.packed, Store.tma_rows), Schedule, (False, True))
    assert of("staged residual", 1, 2, 3) == set(staged)
    assert of("staged residual", 4) >= {("run",), ("tall",), ("wide",), ("flat",)}
    assert of("staged residual", 5) == {(Activation.none,), (Activation.relu,)}
    assert of("boxes", 2, 3) == {(strided, deep) for strided in (False, True) for deep in (False, True)}
    assert of("packed", 1, 4) >= {(mask, True) for mask in Mask} | {(mask, False) for mask in Mask}
    assert of("packed", 2, 3) >= {(2, keep) for keep in KEEPS}
    assert of("tensors", 1, 3) == {(keep, residual) for keep in KEEPS for residual in (False, True)}


def test_the_fuzzer_reaches_every_weight_gradient(precision):
    of, tiles = reached(precision, Form.weight_gradient), precision != "fp32"
    assert of("warpgroups", 1) == {(each,) for each in FOR_RUNS[Math[precision]] + [FOR_TILES] * tiles}
    assert (tiles, True) in of("depth", 1, 2)
    assert of("cluster", 1, 2) == ({(1, 2), (2, 1), (2, 2)} if precision.endswith("16") else set())
    assert of("pixels", 1, 3) >= {(tiles, True), (False, True), (False, False)}
    assert "16" not in precision or of("bias", 1, 3) == set(product((False, True), repeat=2))
    assert of("result", 1, 2) >= {(through, "16" in precision) for through in (False, True)}


@pytest.mark.hopper
@pytest.mark.parametrize("form", FORMS)
def test_every_general_path(precision, form):
    for call, plan, _ in runs(precision, form, "cuda"):
        call.check(plan)


@pytest.mark.hopper
def test_every_weight_gradient(precision):
    for call, plan, _ in runs(precision, Form.weight_gradient, "cuda"):
        call.check(plan)


@pytest.mark.hopper
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_tile_that_overhangs_the_image_spreads_no_nan(poison, padding, precision, dtype):
    """The last pixel of the input is read by some taps only."""
    fine = (1, 13, 11)

    def make(*shape):
        values = small(*shape)
        if shape[2:] == fine and shape[1] == 16:
            values[-1, 5, 0, -1, -1] = poison
        return values

    ragged = Layer(2, 1, 16, 24, fine, (1, 3, 3), padding=(0, padding, padding))
    call = ragged.call(Form.weight_gradient, dtype, "cuda", ["pixels"] * 5, make=make)
    call.problem = replace(call.problem, tf32=precision == "tf32")
    plans = list(weight_gradient_plans(call.problem, H100))
    assert any(plan.overhangs for plan in plans) == (precision != "fp32")
    for plan in plans:
        call.check(plan)


@pytest.mark.hopper
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("pool", "size"), [(None, (13, 16)), (2, (14, 14)), (2, (9, 27))])
def test_a_frozen_layers_input_gradient_masks_and_unpools_as_it_loads(monkeypatch, dtype, layout, pool, size):
    monkeypatch.setattr(convolution, "_masks_while_loading", lambda *_: True)
    x, w, b = layer((2, 24, *size), 80, dtype, "cuda", layout)
    exact = x.cpu().double().requires_grad_()
    result = F.conv2d(exact, w.cpu().double(), b.cpu().double(), padding=1)
    result = (result + (result.to(dtype).double() - result).detach()).relu()  # stored values decide the winners
    result = F.max_pool2d(result, pool) if pool else result
    upstream = integers(result.shape, dtype, "cuda", layout)
    (want,) = torch.autograd.grad(result, exact, upstream.cpu().double())
    output = vk.conv2d(x.requires_grad_(), w, b, padding=1, activation="relu", pool=pool)
    offered = []
    with runtime.observing(lambda _, problem, machine: offered.extend(candidates(problem, machine))):
        assert_same(torch.autograd.grad(output, x, upstream, retain_graph=True)[0], want)
    assert all(any(plan.loading.input_mask) for plan in offered)
    for plan in {(plan.tiling.style, plan.loading.input_warps): plan for plan in offered}.values():
        with runtime.choosing(lambda *_, plan=plan: plan):
            assert_same(torch.autograd.grad(output, x, upstream, retain_graph=True)[0], want, plan)

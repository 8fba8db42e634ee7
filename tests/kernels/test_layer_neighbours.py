"""What a layer does for the steps around it, on every kind of plan: uneven padding, a slice as output, and moments."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, kind_of, poisoned

from vggkernels import runtime
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.ops import convolution
from vggkernels.ops.norm_pass import NormPass
from vggkernels.planner.arguments import Epilogue, Layer, Margin
from vggkernels.planner.registry import candidates
from vggkernels.planner.simt.norm import OverGroups
from vggkernels.planner.sm90.tiled.plan import TiledPlan
from vggkernels.planner.sm90.tiled.stores import Store


def integers(*shape, dtype, device, channels_last=True):
    values = torch.randint(-3, 4, shape).to(device, dtype)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values


class Surveyed(Exception):
    pass


def each_kind(call):
    """(plan, result) for one plan of each kind that can take the call."""
    kinds = {}

    def survey(problem, machine):
        for plan in candidates(problem, machine):
            tiles = (plan.tiling.style, plan.schedule, plan.store) if isinstance(plan, TiledPlan) else ()
            kinds.setdefault((kind_of(plan), *tiles), plan)
        raise Surveyed

    with runtime.choosing(survey), pytest.raises(Surveyed):
        call()
    for plan in kinds.values():
        with runtime.choosing(lambda *_, plan=plan: plan), poisoned():
            result = call()
        yield plan, result


@pytest.mark.parametrize("seed", range(12))
def test_uneven_padding(device, precision, dtype, seed):
    rng = random.Random(seed)
    rank, taps, stride = (2, 2, 3, 1)[seed % 4], (3, 3, 1)[seed % 3], rng.choice((1, 1, 2))
    inputs, outputs, groups = rng.choice([(3, 32, 1), (32, 3, 1), (32, 40, 1), (64, 72, 1), (16, 16, 16), (32, 32, 2)])
    margins = tuple(Margin(rng.randrange(3), rng.randrange(3)) for _ in range(rank))
    x = integers(2, inputs, *(4, 9, 16)[-rank:], dtype=dtype, device=device, channels_last=seed < 9)
    weight = integers(outputs, inputs // groups, *[taps] * rank, dtype=dtype, device=device)
    step = LayerStep("", (), Layer(rank, False, stride, margins, 1, groups, tf32=precision == "tf32"), Epilogue())
    want = step.reference([x.cpu().double(), weight.cpu().double(), *[None] * 4])[0]
    for plan, got in each_kind(lambda: step.run([x, weight, *[None] * 4])[0]):
        assert_same(got, want, f"{plan}, {margins}")


SLICED = {
    "first layer": ((2, 3, 9, 16), (32, 3, 3, 3), 1),
    "few outputs": ((2, 32, 9, 16), (3, 32, 3, 3), 1),
    "depthwise": ((2, 32, 9, 16), (32, 1, 3, 3), 32),
    "narrow groups": ((2, 64, 9, 16), (64, 8, 3, 3), 8),
    "wide": ((2, 96, 9, 16), (72, 96, 3, 3), 1),
    "one pixel": ((20, 64, 1, 1), (24, 64, 1, 1), 1),
    "one row": ((1, 64), (32, 64), 1),
    "rows": ((20, 64), (32, 64), 1),
}


@pytest.mark.parametrize("cut", ["channels", "images", "columns"])
@pytest.mark.parametrize("name", SLICED)
def test_every_kernel_writes_a_slice_and_nothing_else(device, precision, dtype, name, cut):
    shape, filters, groups = SLICED[name]
    step = LayerStep("", (), Layer(len(shape) - 2, groups=groups, tf32=precision == "tf32"), Epilogue("relu"))
    operands = [*(integers(*each, dtype=dtype, device=device) for each in (shape, filters)), *[None] * 4]
    result = step.reference([each if each is None else each.cpu().double() for each in operands])[0]
    sizes, axis = list(result.shape), {"channels": 1, "images": 0, "columns": -1}[cut]
    sizes[axis] *= 2
    whole, half = integers(*sizes, dtype=dtype, device=device), [slice(None)] * len(sizes)
    half[axis] = slice(result.shape[1], None) if cut == "channels" else slice(1, None, 2)
    want = whole.cpu().double()
    want[tuple(half)] = result
    for plan, _ in each_kind(lambda: step.write(operands, whole[tuple(half)].fill_(torch.nan))):
        assert_same(whole, want, plan)


@pytest.mark.hopper
def test_slices_keep_the_fast_stores(precision, dtype):
    whole, weight = (integers(*shape, dtype=dtype, device="cuda") for shape in [(2, 160, 13, 18), (40, 64, 3, 3)])
    residual = integers(2, 56, 13, 18, dtype=dtype, device="cuda")[:, 8:48]
    step = LayerStep("", (), Layer(2, padding=1, tf32=precision == "tf32"), Epilogue("relu"))
    operands, want = [whole[:, :64], weight, None, None, residual, None], whole.double()
    want[:, 72:112] = step.reference([each if each is None else each.double() for each in operands])[0]
    stores = set()
    for plan, _ in each_kind(lambda: step.write(operands, whole[:, 72:112].fill_(torch.nan))):
        assert_same(whole, want, plan)
        stores.add(getattr(plan, "store", None))
    assert (Store.tma_rows if dtype.itemsize == 2 else Store.packed) in stores


MOMENTS = {
    "images": (Layer(2, padding=1), (3, 32, 19, 37), (96, 32, 3, 3)),
    "strided": (Layer(2, stride=2, padding=1), (1, 64, 41, 30), (136, 64, 3, 3)),
    "transposed": (Layer(2, True, stride=2, padding=1), (1, 32, 13, 21), (32, 64, 4, 4)),
    "volumes": (Layer(3, padding=1), (2, 32, 3, 10, 20), (32, 32, 3, 3, 3)),
}


@pytest.mark.hopper
@pytest.mark.parametrize("adds", [False, True], ids=["alone", "residual"])
@pytest.mark.parametrize("name", MOMENTS)
def test_a_norm_from_the_layers_moments(precision, dtype, name, adds):
    """The mean is a thousand deviations, where the dtype can hold that."""
    layer, shape, filters = MOMENTS[name]
    x, weight = (integers(*each, dtype=dtype, device="cuda") for each in (shape, filters))
    bias = torch.full(filters[layer.transposed :][:1], 100.0 if dtype is torch.bfloat16 else 1000.0, device="cuda")
    step = LayerStep("", (), layer._replace(tf32=precision == "tf32"), Epilogue(), 1 / 64, leaves_moments=True)
    operands = [x, weight, bias, None, None, None]
    operands[4] = integers(*step.shape(operands), dtype=dtype, device="cuda") if adds else None
    norm, plans = NormPass("", (), OverGroups(8, 1e-6)), list(each_kind(lambda: step.run(operands)))
    for plan, (output, _, moments) in plans:
        assert moments is not None
        [got], want = norm.run([output, *[None] * 4, moments]), F.group_norm(output.double(), 8, eps=1e-6)
        assert (got - want).abs().max() <= max(torch.finfo(dtype).eps * want.abs().max(), 2e-4), plan
    in_the_stage = not adds or (dtype.itemsize == 2 and not layer.transposed)  # any other residual comes after it
    assert len(plans) > 1 if in_the_stage else not plans


@pytest.mark.parametrize("seed", range(6))
def test_the_gradients_of_uneven_padding(device, precision, dtype, seed):
    rng = random.Random(seed)
    taps, stride, (inputs, outputs, groups) = (
        (3, 1)[seed % 2],
        rng.choice((1, 2)),
        rng.choice([(3, 32, 1), (64, 72, 1), (16, 16, 16)]),
    )
    margins = tuple(Margin(rng.randrange(3), rng.randrange(3)) for _ in range(2))
    x, weight = (
        integers(*each, dtype=dtype, device=device)
        for each in [(2, inputs, 9, 16), (outputs, inputs // groups, taps, taps)]
    )
    layer = Layer(2, False, stride, margins, 1, groups, tf32=precision == "tf32")
    exact = [each.cpu().double().requires_grad_() for each in (x, weight)]
    result = LayerStep("", (), layer, Epilogue()).reference([*exact, *[None] * 4])[0]
    upstream = integers(*result.shape, dtype=dtype, device=device)
    calls = (
        lambda: convolution.input_gradient(layer, upstream, weight, x.shape, True),
        lambda: convolution.weight_gradient(layer, x, upstream, weight.shape, True),
    )
    for call, want in zip(calls, torch.autograd.grad(result, exact, upstream.cpu().double()), strict=True):
        for plan, got in each_kind(call):
            assert_same(got, want, f"{plan}, {margins}")

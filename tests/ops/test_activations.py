"""Every row of the table of activations: its values and gradients, called directly and under `vk.accelerate`."""

import math

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, check, images
from oracle import ERROR_LIMITS, LAYOUTS, error, every_kernel, following
from reference import LARGE, SMALL, Call, gradients, in_float64, leaves, normals, pytorchs
from torch import nn

import vggkernels as vk
from vggkernels.ops.activations import ACTIVATIONS
from vggkernels.planner.problem import Activation

NAMES = [name for name in ACTIVATIONS if name != "prelu"]  # which needs a tensor, and has tests of its own
SMOOTH = ("silu", "gelu", "gelu_tanh", "sigmoid", "tanh")
EDGES = [0, -3, 3, 6, 1e-20, -1e-20, 100, -100, 1e30, -1e30, math.inf, -math.inf, math.nan]
TINY = Call("conv2d", (1, 2, 3, 4), (2, 2, 2, 2), {"padding": (1, 0)})
VARIANTS = {"alone": {}, "pool": {"pool": 2, "keep": "before"}, "kept after": {"keep": "after"}}


def through_identity(name, x):
    """Our activation of x, and its derivative."""
    x = x.detach().requires_grad_()
    plans = [vk.Plan(kernel="direct"), vk.Plan(direction="input_gradient", kernel="direct")]
    y = vk.conv1d(x.view(1, 1, -1), x.new_ones(1, 1, 1), activation=name, plan=plans).flatten()
    return y, torch.autograd.grad(y, x, torch.ones_like(y))[0]


def in_pytorch(name, x):
    x = x.detach().requires_grad_()
    y = pytorchs(name)(x)
    return y, torch.autograd.grad(y, x, torch.ones_like(y))[0]


def test_the_two_tables_have_the_same_rows():
    assert {"none", *ACTIVATIONS} == {each.name for each in Activation}


@pytest.mark.parametrize("name", NAMES)
def test_float32_is_within_a_few_roundings(device, name):
    x = torch.linspace(-12, 12, 4099, device=device)
    for got, want in zip(through_identity(name, x), in_pytorch(name, x.double()), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=5e-7, atol=2e-6 if got.grad_fn is None else 5e-7)


@pytest.mark.parametrize("name", NAMES)
def test_kinks_and_extremes_go_as_in_pytorch(device, name):
    x = torch.tensor(EDGES, device=device)
    (value, slope), (wanted, wanted_slope) = through_identity(name, x), in_pytorch(name, x.cpu().double())
    torch.testing.assert_close(value.cpu(), wanted.float(), equal_nan=True)
    usual = x.cpu().abs() < 1e20  # beyond, PyTorch's own kernels disagree on where a derivative is NaN
    torch.testing.assert_close(slope.cpu()[usual], wanted_slope.float()[usual])


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("name", [*SMOOTH, "hardswish"])
def test_gradcheck_and_gradgradcheck(name, options):
    call = TINY.changed(activation=name, **options)
    tensors = leaves(call.tensors(make=normals))
    values, function = list(tensors.values()), lambda *each: call.ours(dict(zip(tensors, each, strict=True)))
    assert torch.autograd.gradcheck(function, values, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("name", NAMES)
def test_gradients_in_float32(device, name, options, layout):
    call = SMALL[2].changed(("residual",), activation=name, **options)
    tensors = leaves(call.tensors(torch.float32, device, layout, make=normals))
    exact = in_float64(tensors)
    with following("fp32"):
        outputs, wanted = call.ours(tensors), call.theirs(exact)
        got = (outputs, gradients(outputs, tensors, outputs))
    torch.testing.assert_close(got, (wanted, gradients(wanted, exact, wanted)), check_dtype=False, rtol=1e-5, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["3x3", "first", "strided", "stem", "grouped", "depthwise", "linear", "few rows"])
def test_every_kernel_has_every_activation(layer, precision, dtype):
    call = LARGE[layer]
    tensors = call.tensors(dtype, "cuda", "nhwc", make=lambda shape: torch.randint(-2, 3, shape) / 8)
    before = call.theirs(in_float64(tensors))[0].cpu()
    limit = ERROR_LIMITS[precision if dtype.itemsize == 2 else "fp32"]  # every precision sums these exactly
    for name in NAMES:
        for plan, got in every_kernel(*tensors.values(), activation=name, **call.options):
            assert error(got, pytorchs(name)(before)) < limit, f"{name}, {plan}"


SPELLINGS = [
    (nn.GELU(), "GELU"),
    (nn.GELU("tanh"), "GELU (tanh)"),
    (nn.Hardswish(inplace=True), "hardswish"),
    (nn.ReLU6(inplace=True), "ReLU6"),
    (F.relu6, "ReLU6"),
    (nn.SiLU(inplace=True), "SiLU"),
    (nn.Sigmoid(), "sigmoid"),
    (torch.Tensor.sigmoid_, "sigmoid"),
    (torch.tanh, "tanh"),
    (nn.Hardtanh(), None),
]


@pytest.mark.parametrize(("activation", "words"), SPELLINGS)
def test_accelerate_fuses_it(activation, words):
    model = Written(lambda m, x: m.b(activation(m.a(x) * 8)))
    first, _ = check(model, images(2, WIDTH, 6, 7, grad=True))
    assert first.parts == ("bias", "×8", *filter(None, [words]))

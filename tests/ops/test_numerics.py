"""Rounding error, range, and what becomes of NaN and infinity."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    ERROR_LIMITS,
    LAYOUTS,
    assert_same,
    check_every_kernel,
    error,
    every_kernel,
    float64,
    following,
    integers,
    layer,
    normals,
    ours,
    placed,
)
from stock import at_nominal

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.plans import Math

SHAPES = [(2, 3, 12, 12), (2, 72, 16, 16), (1, 512, 8, 8), (4, 4096), (20, 25088), (1, 25088)]
FP32 = pytest.mark.parametrize("mode", ["tf32", "fp32"])


def random_layer(shape, dtype, device, layout="nchw", outputs=40):
    x, w, b = layer(shape, outputs, dtype, device, layout, normals)
    return x, w * w[0].numel() ** -0.5, b


def assert_accurate(mode, *operands, over=None, **options):
    """Every kernel keeps the mode's limit, in each slice that `over` cuts."""
    want = float64(*operands, **options)
    with following(mode):
        results = every_kernel(*operands, **options)
    for plan, got in results:
        for part in over or [...]:
            assert error(got[part], want[part]) <= ERROR_LIMITS[mode], (str(plan), part)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_error_at_every_reduction_length(device, precision, dtype, layout, shape):
    x, w, b = random_layer(shape, dtype, device, layout)
    assert_accurate(precision, x, w, b)
    assert_accurate(precision, x.abs(), w.abs(), b.abs())


@FP32
def test_error_of_a_very_long_sum(device, mode):
    x, w, _ = random_layer((8, 400_000), torch.float32, device, outputs=16)
    assert_accurate(mode, x, w)
    assert_accurate(mode, x.abs(), w.abs())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 64, 28, 28), (16, 512, 14, 14), (2, 3, 56, 56), (16, 4096)], ids=str)
def test_agrees_with_the_vendor(precision, dtype, layout, shape):
    x, w, b = random_layer(shape, dtype, "cuda", layout, outputs=64)
    options = {"padding": 1} if len(shape) == 4 else {}
    vendor = (F.conv2d if options else F.linear)(x, w, b, **options).relu()
    allowed = 1e-5 if precision == "fp32" else 2 * ERROR_LIMITS[precision]
    assert error(ours(x, w, b, activation="relu", **options), vendor.cpu().double()) <= allowed


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_tf32_is_unbiased(device, layout, shape):
    """Truncating both operands would leave a positive sum short by 7e-4.

    Rounded to nearest, a few hundred operands still err to one side by chance, and PyTorch's result shows how far.
    """
    x, w, _ = (tensor.abs() for tensor in random_layer(shape, torch.float32, device, layout))
    want = float64(x, w)

    def bias(result):
        return (result.cpu() / want).mean().item() - 1

    with following("tf32"):
        with at_nominal("tf32"):
            pytorchs = bias((F.conv2d if w.dim() == 4 else F.linear)(x, w))
        biases = {str(plan): bias(got) for plan, got in every_kernel(x, w)}
    assert max(map(abs, biases.values())) < 3e-5 + abs(pytorchs), f"ours {biases}, PyTorch's {pytorchs:.2e}"


@pytest.mark.parametrize("shape", [(1, 3, 6, 6), (1, 40, 8, 8), (3, 72), (1, 72)], ids=str)
@pytest.mark.parametrize("wide", [0, 1])
def test_full_fp32_keeps_bits_that_tf32_drops(device, shape, wide):
    operands = layer(shape, 16, device=device)
    operands[wide] = operands[wide] * 4096 + integers(operands[wide].shape, device=device)
    with following("fp32"):
        check_every_kernel(*operands)


@FP32
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 3, 8, 8), (4, 72, 8, 8), (4, 520)], ids=str)
def test_range(device, mode, layout, shape):
    x, w, _ = random_layer(shape, torch.float32, device, layout, outputs=200)
    spread = (1,) * (len(shape) - 2)
    per_image = torch.tensor([1e-30, 1e-9, 1, 1e30], device=device).view(-1, 1, *spread)
    assert_accurate(mode, x * per_image, w, over=range(4))
    per_channel = torch.logspace(-20, 20, shape[1], device=device).view(1, -1, *spread)
    assert_accurate(mode, x * per_channel, w / per_channel)
    x[(0, 0, *(0 for _ in spread))] = 1e30
    assert_accurate(mode, x, w, over=[0, (0, ..., slice(1, None)), slice(1, None)])


@FP32
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 8, 4, 4), (2, 8)], ids=str)
def test_the_top_of_the_range_stays_finite(device, mode, layout, shape):
    largest = torch.finfo(torch.float32).max if mode == "fp32" else 3.4e38  # TF32 ends a little sooner
    x = placed(torch.full(shape, largest), torch.float32, device, layout)
    w = placed(torch.full((8, *shape[1:]), 2.0**-10), torch.float32, device, layout)
    assert_accurate(mode, x, w)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("shape", [(2, 3, 10, 10), (2, 72, 10, 16), (3, 136), (1, 136)], ids=str)
def test_special_values_reach_exactly_the_outputs_that_read_them(device, dtype, layout, special, shape):
    x, w, b = layer(shape, 16, dtype, device, layout)
    x[(0, 2, 4, 9)[: len(shape)]] = special
    fused = {"padding": 1, "pool": 2} if len(shape) == 4 else {}
    check_every_kernel(x, w, b, activation="relu", **fused)
    check_every_kernel(x, w, b)
    x[(0, 2, 4, 9)[: len(shape)]] = 1
    w[(3, 1, 1, 1)[: len(shape)]] = b[5] = special
    check_every_kernel(x, w, b, activation="relu")


@FP32
@pytest.mark.parametrize("layout", LAYOUTS)
def test_infinity_survives_weights_with_low_bits(device, mode, layout):
    """Their corrections have either sign, and inf - inf would be NaN."""
    x, w, b = random_layer((1, 16, 4, 4), torch.float32, device, layout)
    x[0, 5, 1, 1] = math.inf
    with following(mode):
        check_every_kernel(x, w * 1e6, b)
        check_every_kernel(x[..., :3, :3].flatten(1), w.flatten(1) * 1e6, b)


@FP32
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_with_only_low_bits_is_not_rounded_to_infinity(device, mode, layout):
    x, w, _ = layer((1, 8, 3, 3), 8, device=device, layout=layout)
    x.view(torch.int32)[0, 0, 0, 0] = 0x7F800001
    with following(mode):
        for plan, got in [*every_kernel(x, w), *every_kernel(x.flatten(1), w.flatten(1))]:
            assert_same(got, torch.full_like(got, math.nan), plan)


@pytest.mark.hopper
def test_precision_flags_are_read_on_each_call():
    def maths():
        with runtime.recording() as plans:
            ours(*layer((1, 8, 4, 4), 8, device="cuda"))
            ours(*layer((2, 8), 8, device="cuda"))
        return [plan.math for plan in plans]

    assert maths() == [Math.tf32, Math.fp32]  # PyTorch's defaults
    with following("fp32"):
        assert maths() == [Math.fp32, Math.fp32]
        torch.backends.cuda.matmul.allow_tf32 = True  # a legacy flag on top of a new one
        assert maths() == [Math.fp32, Math.tf32]
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.conv.fp32_precision = "tf32"
        assert maths() == [Math.tf32, Math.fp32]


@pytest.mark.hopper
@pytest.mark.parametrize("make", [torch.rand, torch.randn])
def test_full_fp32_does_not_shrink_a_result(make):
    """Truncated sums alone would lose 2.4e-7 in each layer, which adds up over a network."""
    x, weight = make(4, 128, 24, 24, device="cuda"), make(128, 128, 3, 3, device="cuda")
    with following("fp32"):
        got = vk.conv2d(x, weight, plan=vk.Plan(kernel="tiled")).double()
    exact = F.conv2d(x.double(), weight.double())
    assert abs(((got - exact) * exact).sum() / exact.square().sum()) < 1.2e-7

"""FP8 and int8 operands and results."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, error, integers, poisoned
from reference import pytorchs

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.sm90.tiled.plan import TiledPlan

FP8, INT8 = NARROW = (torch.float8_e4m3fn, torch.int8)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8_LIMIT = 2e-3
narrow_types = pytest.mark.parametrize("narrow", NARROW, ids=str)


def operand(shape, dtype, device, channels_last=True):
    values = integers(shape, device=device).to(dtype)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values


def exact(tensor):
    return tensor.float().cpu().double()


def rounded(values, dtype):
    if dtype is INT8:
        return values.nan_to_num(0).clamp(-128, 127).round().to(dtype)
    return (values.float().clamp(-448, 448) if dtype is FP8 else values).to(dtype)


def assert_rounded(got, want, dtype, label=""):
    assert got.dtype is dtype
    assert_same(exact(got), exact(rounded(want, dtype)), label)


def random_call(rng, narrow, device):
    """The function, its operands and keywords, and its results in float64."""
    rank, transposed = rng.choice((0, 1, 2, 2, 2, 2, 3)), rng.random() < 0.2
    big = device == "cuda"
    inputs = rng.choice((16, 40, 64, 96, 128, 208, 384) if big else (3, 16))
    outputs = rng.choice((5, 16, 64, 72, 128, 208) if big else (5, 8))
    sides = [rng.choice((4, 7, 10, 18, 33) if big and rank < 3 else (4, 7)) for _ in range(rank)]
    taps = [rng.choice((1, 3, 3)) for _ in range(rank)]
    geometry = {"stride": rng.choice((1, 1, 2)), "padding": rng.choice((0, 1))} if rank else {}
    name = f"conv{'_transpose' * transposed}{rank}d" if rank else "linear"
    x = operand((rng.choice((1, 3) if rank else (2, 150)), inputs, *sides), narrow, device, rng.random() < 0.8)
    w = operand((*(outputs, inputs)[:: -1 if transposed and rank else 1], *taps), narrow, device, rng.random() < 0.5)
    dtype = rng.choice((*FLOATS, *FLOATS, *NARROW))
    scale, bias = 2.0 ** torch.randint(-3, 1, (outputs,), device=device), integers((outputs,), device=device)
    keywords = {"out_dtype": dtype, "scale": scale, "activation": rng.choice((None, None, "relu", "relu6")), **geometry}
    by_channel = (-1, *[1] * rank)
    before = getattr(F, name)(exact(x), exact(w), **geometry) * exact(scale).view(by_channel) + exact(bias).view(
        by_channel
    )
    if rng.random() < 0.4:
        keywords |= {"residual": operand(before.shape, dtype, device), "beta": 2}
        before = before + 2 * exact(keywords["residual"])
    results = [pytorchs(keywords["activation"])(before) if keywords["activation"] else before]
    if rank == 2 and min(before.shape[2:]) > 1 and rng.random() < 0.25:
        keywords["pool"], results = 2, [F.max_pool2d(results[0], 2)]
    if rng.random() < 0.15:
        keywords["keep"], results = "before", [before, *results]
    return getattr(vk, name), (x, w, bias), keywords, results


def check(function, operands, keywords, wanted, label):
    with poisoned():
        got = function(*operands, **keywords)
    for each, want in zip(got if isinstance(got, tuple) else [got], wanted, strict=True):
        assert_rounded(each, want, keywords["out_dtype"], label)


@narrow_types
@pytest.mark.parametrize("seed", range(4))
def test_any_layer_with_any_epilogue_is_exact(narrow, device, seed):
    rng = random.Random(seed)
    for case in range(25):
        check(*random_call(rng, narrow, device), f"case {case}")


@pytest.mark.hopper
@narrow_types
@pytest.mark.parametrize("seed", range(10, 14))
def test_other_plans_are_exact_too(narrow, seed):
    rng, ran = random.Random(seed), []
    for _ in range(12):
        function, operands, keywords, wanted = random_call(rng, narrow, "cuda")
        offered = vk.plans(function, *operands, **keywords)["forward"].candidates
        for plan in rng.sample(offered, min(len(offered), 5)):
            with runtime.recording() as plans:
                check(function, operands, keywords | {"plan": plan}, wanted, plan.name)
            ran += plans
    assert sum(isinstance(plan, TiledPlan) and plan.math.chunk_channels == 128 for plan in ran) > 0.8 * len(ran)


@pytest.mark.hopper
@narrow_types
@pytest.mark.parametrize("out_dtype", [*FLOATS, *NARROW], ids=str)
def test_a_dense_layer_is_one_launch(narrow, out_dtype):
    x, w = operand((2, 128, 40, 40), narrow, "cuda"), operand((128, 128, 3, 3), narrow, "cuda")
    with runtime.recording() as plans, torch.profiler.profile() as profile:
        got = vk.conv2d(x, w, padding=1, alpha=0.25, activation="relu", pool=2, out_dtype=out_dtype)
    assert [(plan.math.name, plan.workspace_bytes) for plan in plans] == [("fp8" if narrow is FP8 else "int8", 0)]
    assert not any(event.name in ("aten::to", "aten::copy_") for event in profile.events())
    assert_rounded(got, F.max_pool2d(F.conv2d(exact(x), exact(w), padding=1).relu() / 4, 2), out_dtype)


@narrow_types
@pytest.mark.parametrize("dtype", [*FLOATS, *NARROW], ids=str)
def test_results_round_to_even_and_saturate(narrow, dtype, device):
    values = [0.5, 1.5, 2.5, -2.5, 17, 19, 127.5, 128, -128.6, 464, 465, -1e9, math.inf, math.nan, 2**-10, 3 * 2**-10]
    bias = torch.tensor(values, device=device)
    x, w = (torch.zeros(shape, device=device).to(dtype) for shape in ((2, 8, 8, 16), (16, 1, 1, 16)))
    got = vk.conv2d(x.movedim(-1, 1), w.movedim(-1, 1), bias, out_dtype=narrow)
    assert_rounded(got, exact(bias).view(-1, 1, 1).expand(got.shape), narrow)


def test_int8_sums_keep_all_their_bits(device):
    x, w = (torch.randint(-128, 128, (rows, 1024), dtype=INT8, device=device) for rows in (70, 24))
    want = exact(x) @ exact(w).T
    assert_rounded(vk.linear(x, w, out_dtype=torch.float32), want, torch.float32)
    assert torch.equal(vk.linear(x, w, out_dtype=torch.int32).cpu(), want.int())
    assert torch.equal(vk.linear(x, w).cpu(), want.long().to(INT8))


@pytest.mark.parametrize("terms", [256, 16384])
def test_the_error_of_fp8_does_not_grow_with_the_sum(device, terms):
    x, w = (torch.randn(rows, terms, device=device) for rows in (256, 64))
    x, w = x.relu().to(FP8), w.to(FP8)
    assert error(vk.linear(x, w, out_dtype=torch.float32), exact(x) @ exact(w).T) < FP8_LIMIT


def test_nan_reaches_only_the_outputs_that_read_it(device):
    x, w = integers((1, 256, 12, 12), device=device, layout="nhwc"), operand((16, 256, 3, 3), FP8, device)
    x[0, 5, 3, 4] = math.nan
    got = vk.conv2d(x.to(FP8), w, padding=1, activation="relu", out_dtype=torch.bfloat16)
    assert_rounded(got, F.conv2d(exact(x), exact(w), padding=1).relu(), torch.bfloat16)


@narrow_types
def test_groups_views_and_the_other_keywords(narrow, device):
    x, w = operand((2, 33, 9, 8), narrow, device)[:, 1:], operand((16, 16, 3, 3), narrow, device)
    slopes, out = torch.full((16,), 0.5, device=device), torch.empty(2, 16, 7, 6, device=device, dtype=torch.half)
    keywords = {"groups": 2, "flip": True, "activation": "prelu", "slope": slopes, "out_dtype": torch.half}
    assert vk.conv2d(x, w, out=out, **keywords) is out
    want = F.leaky_relu(F.conv2d(exact(x), exact(w).flip(2, 3), groups=2), 0.5)
    assert_rounded(out, want, torch.half)
    assert_rounded(vk.conv2d(x[0], w, **keywords), want[0], torch.half)
    assert vk.conv2d(x[:0], w, **keywords).shape == (0, 16, 7, 6)


@narrow_types
def test_under_compile_and_autocast(narrow, device):
    x, w = operand((2, 16, 6, 6), narrow, device), operand((16, 16, 3, 3), narrow, device)

    def two_layers(x):
        return vk.conv2d(vk.conv2d(x, w, alpha=2**-4, out_dtype=narrow), w, out_dtype=torch.float32)

    want = F.conv2d(exact(rounded(F.conv2d(exact(x), exact(w)) / 16, narrow)), exact(w))
    with torch.autocast(device):
        eager = two_layers(x)
    assert error(eager, want) < FP8_LIMIT
    assert torch.equal(torch.compile(two_layers, fullgraph=True, backend="aot_eager")(x), eager)


@pytest.mark.parametrize(
    ("dtypes", "keywords", "kind", "message"),
    [
        ((FP8, FP8), {}, TypeError, "out_dtype must be one of"),
        ((FP8, FP8), {"out_dtype": torch.float64}, TypeError, "out_dtype must be one of"),
        ((FP8, INT8), {"out_dtype": torch.half}, TypeError, "weight is torch.int8"),
        ((torch.float8_e5m2,) * 2, {"out_dtype": torch.half}, TypeError, "input must be"),
        ((torch.float64,) * 2, {"out_dtype": FP8}, TypeError, "no kernel makes"),
        ((INT8, INT8), {"activation": "relu"}, TypeError, "epilogue"),
        ((INT8, INT8), {"out_dtype": torch.half, "residual": torch.ones(1)}, TypeError, "residual must have"),
        ((FP8, FP8), {"out_dtype": FP8, "scale": torch.ones(1, requires_grad=True)}, RuntimeError, "no gradient"),
    ],
)
def test_a_bad_call_names_its_cause(dtypes, keywords, kind, message):
    x, w = (torch.ones(1, 16, 3, 3).to(dtype) for dtype in dtypes)
    with pytest.raises(kind, match=message):
        vk.conv2d(x, w, **keywords)

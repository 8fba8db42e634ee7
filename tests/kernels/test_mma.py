"""The mma.sync kernel: on a GPU, and from the same source on the CPU."""

import math
import random
from dataclasses import replace
from functools import partial
from operator import attrgetter

import pytest
import simulator
import torch
from oracle import (
    ERROR_LIMITS,
    PRECISIONS,
    assert_same,
    error,
    float64,
    following,
    integers,
    layer,
    normals,
    ours,
    random_geometry,
)
from views import VIEWS, among_nans, shifted

from vggkernels import runtime
from vggkernels.planner.machine import H100
from vggkernels.planner.plans import Math
from vggkernels.planner.sm80.mma import BLOCK_SHAPES, mma_plans


@pytest.fixture(scope="session")
def simulated_kernels(tmp_path_factory):
    return simulator.build(tmp_path_factory.mktemp("simt"))


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    kernels = request.getfixturevalue("simulated_kernels")
    monkeypatch.setattr(runtime._C, "mma", kernels.mma, raising=False)
    return "cpu"


@pytest.fixture(params=["fp16", "bf16", "tf32"])
def precision(request, device):
    machine = runtime.machine_of(torch.device(device, 0)) or H100
    if machine.capability < Math[request.param].least_capability:
        pytest.skip(f"this card has no {request.param} tensor cores")
    with following(request.param):
        yield request.param


def on_mma(*operands, pick=lambda plans: plans[-2:][0], **options):
    """The plan that ran, and its result."""

    def chooser(problem, machine):
        return pick(list(mma_plans(problem, machine or H100)))

    with runtime.choosing(chooser), runtime.recording() as plans:
        result = ours(*operands, **options)
    return plans[0], result


def check(*operands, pick=lambda plans: plans[-2:][0], **options):
    plan, got = on_mma(*operands, pick=pick, **options)
    assert_same(got, float64(*operands, **options), f"{plan!r} {[tensor.shape for tensor in operands]} {options}")
    return plan


@pytest.mark.parametrize("shape", range(len(BLOCK_SHAPES)))
def test_any_geometry_on_every_block_shape(device, precision, dtype, shape):
    rng, ran = random.Random(f"{precision} {shape}"), []
    sizes = [(8, 8), (72, 24), (3, 7), (40, 136), (200, 16), (37, 65)]
    for case in range(6 if device == "cpu" else 36):
        layouts = [("nhwc", "nhwc"), ("nhwc", "nchw"), ("nchw", "nchw")][case // 2 % 3]
        pool = 2 if case % 2 else None
        operands, options = random_geometry(rng, dtype, device, layouts, *sizes[(case + case // 6) % 6], pool)
        ran.append(check(*operands, pick=lambda plans: min(plans, key=lambda p: abs(p.shape - shape)), **options))
    exact = [plan for plan in ran if plan.shape == shape]
    for switch in ("gather", "pack_weight", "vector_output"):
        assert {getattr(plan, switch) for plan in exact} == {True, False}, switch


@pytest.mark.parametrize("shape", [(1, 1032), (5, 37), (70, 520)], ids=str)
def test_linear_turns_the_pipeline_of_patches(device, dtype, shape):
    for pick in (partial(extreme, key=attrgetter("shape")) for extreme in (min, max)):
        check(*layer(shape, 24, dtype, device), pick=pick, activation="relu")


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, dtype, view):
    x = among_nans(integers((3, 32, 8, 8), dtype, device, "nhwc"), VIEWS[view])
    w, b = layer((1, 32, 3, 3), 16, dtype, device, "nhwc")[1:]
    check(x, among_nans(w, lambda t: t[::2, 8:24]), b[::2], padding=1)


@pytest.mark.parametrize("operand", range(3))
def test_misaligned_operands(device, dtype, operand):
    operands = layer((1, 16, 6, 8), 16, dtype, device, "nhwc")
    operands[operand] = shifted(operands[operand])
    check(*operands)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_special_values_reach_exactly_the_outputs_that_read_them(device, dtype, special):
    x, w, b = layer((1, 24, 8, 8), 16, dtype, device, "nhwc")
    x[0, 2, 4, 7] = special
    check(x, w, b, padding=1, activation="relu", pool=2)
    check(x, w, b, stride=2)


@pytest.mark.parametrize("precision", ["tf32"], indirect=True)
def test_tf32_is_rounded_and_keeps_range_and_nan(device, precision):
    x, w, _ = (tensor.abs() for tensor in layer((16, 256), 32, device=device, make=normals))
    for scale in (1, 1e-30, 1e30):
        assert abs((on_mma(x * scale, w)[1].cpu() / float64(x * scale, w)).mean() - 1) < 1e-4
    x.view(torch.int32)[:2, 0] = torch.tensor([0x7F800001, 0x7FFFFFFF])
    assert on_mma(x, w)[1].isnan().all(1).tolist() == [True] * 2 + [False] * 14


def test_error_on_random_data(device, precision):
    operands = layer((1, 72, 8, 8), 16, PRECISIONS[precision], device, make=normals)
    assert error(on_mma(*operands)[1], float64(*operands)) <= ERROR_LIMITS[precision]


@pytest.mark.parametrize("device", ["simulated"], indirect=True)
def test_the_simulator_catches_a_copy_into_a_patch_that_is_in_use(device):
    operands = layer((4, 512), 16, torch.float16, device)
    assert on_mma(*operands, pick=lambda plans: replace(plans[-1], patch_slots=7))[1].isnan().any()

"""The kernels of the ladder's steps: on a GPU, and from the same source on the CPU."""

import itertools
import math
import random

import pytest
import simulator
import torch
from oracle import assert_same, error, float64, following, layer, normals, ours, random_geometry

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.study.hopper import HopperPlan, HopperStep
from vggkernels.planner.study.product import ProductPlan
from vggkernels.planner.study.winograd import WinogradPlan

on_hopper = pytest.mark.parametrize(
    "device", ["simulated", pytest.param("cuda", marks=pytest.mark.hopper)], indirect=True
)
each_step = pytest.mark.parametrize("step", HopperStep, ids=lambda step: step.name)


@pytest.fixture(scope="session")
def simulated_steps(tmp_path_factory):
    return simulator.build(tmp_path_factory.mktemp("ladder"), "ladder")


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    kernels = request.getfixturevalue("simulated_steps")
    for plan in (ProductPlan, WinogradPlan, HopperPlan):
        monkeypatch.setattr(runtime._C, plan.kernel, getattr(kernels, plan.kernel), raising=False)
    return "cpu"


def run(plan, *operands, **options):
    with following("fp32"), runtime.choosing(lambda *_: plan), runtime.recording() as plans:
        result = ours(*operands, **options)
    assert plans == [plan]
    return result


def check(plan, *operands, **options):
    label = f"{plan!r} {[tuple(tensor.shape) for tensor in operands]} {options}"
    assert_same(run(plan, *operands, **options), float64(*operands, **options), label)


@pytest.mark.parametrize("switches", list(itertools.product([False, True], repeat=5)), ids=str)
def test_matrix_products_with_every_set_of_switches(device, switches):
    rng = random.Random(str(switches))
    cases = [(layer((3, 616), 21, device=device), {"activation": "relu"})]
    cases += [
        random_geometry(rng, torch.float32, device, ["nhwc"] * 2, *size, None) for size in ((4, 7), (72, 24), (100, 17))
    ]
    for operands, options in cases:
        check(ProductPlan(*switches), *operands, **options)


@pytest.mark.parametrize(
    "shape", [(1, 4, 1, 1), (3, 36, 7, 9), (2, 64, 14, 14), (1, 100, 2, 35), (1, 132, 5, 4)], ids=str
)
def test_winograd_on_whole_and_ragged_tiles(device, shape):
    x, w, b = layer(shape, 21, device=device, layout="nhwc")
    check(WinogradPlan(), x, w, b, padding=1, activation="relu")
    check(WinogradPlan(), x, w, padding=2)


def test_winograds_error_is_that_of_fp32(device):
    operands = layer((1, 256, 8, 8), 16, device=device, layout="nhwc", make=normals)
    assert 0 < error(run(WinogradPlan(), *operands, padding=1), float64(*operands, padding=1)) < 1e-6


@on_hopper
@each_step
@pytest.mark.parametrize(
    ("shape", "outputs", "blocks"),
    [((1, 8, 1, 1), 8, 1), ((2, 24, 17, 7), 16, 3), ((1, 136, 14, 19), 72, 2)],
    ids=["one pixel", "uneven shares", "more taps than barriers"],
)
def test_hopper_steps_on_ragged_layers(device, step, shape, outputs, blocks):
    x, w, b = layer(shape, outputs, torch.float16, device, "nhwc")
    check(HopperPlan(step, blocks), x, w, b, padding=1, activation="relu")


@on_hopper
@each_step
def test_hopper_steps_keep_nan_to_the_outputs_that_read_it(device, step):
    x, w, _ = layer((1, 8, 12, 12), 8, torch.float16, device, "nhwc")
    x[0, 3, 5, 8] = math.nan
    check(HopperPlan(step, 1), x, w, padding=1)


@pytest.mark.hopper
@each_step
@pytest.mark.parametrize(("shape", "outputs"), [((2, 64, 224, 224), 64), ((5, 512, 14, 14), 512)], ids=str)
def test_hopper_steps_on_the_studys_layers(step, shape, outputs):
    operands = layer(shape, outputs, torch.float16, "cuda", "nhwc")
    check(HopperPlan(step, 32), *operands, padding=1, activation="relu")


@pytest.mark.hopper
def test_an_overlapped_launch_waits_for_the_layer_before_it():
    """Each filter moves the image by one pixel, so the chain stays exact. Poisoning would put a kernel between them."""
    x = layer((1, 64, 96, 96), 64, torch.float16, "cuda", "nhwc")[0]
    shift = torch.zeros(64, 64, 3, 3, dtype=torch.float16, device="cuda").to(memory_format=torch.channels_last)
    shift[:, :, 1, 2] = torch.eye(64)
    got, graph = x, torch.cuda.CUDAGraph()
    with runtime.choosing(lambda *_: HopperPlan(HopperStep.overlapped_launch, 36)):
        vk.conv2d(x, shift, padding=1)
        with torch.cuda.graph(graph):
            for _ in range(20):
                got = vk.conv2d(got, shift, padding=1)
    graph.replay()
    assert torch.equal(got, torch.nn.functional.pad(x[..., 20:], (0, 20)))

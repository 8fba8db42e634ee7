"""Streams, graphs, threads, overlapped launches and races."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from oracle import LAYOUTS, assert_same, check_exact, float64, integers, layer, normals, ours, placed

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.registry import candidates
from vggkernels.planner.sm90.tiled.plan import TiledPlan

SHAPES = [(1, 512, 14, 14), (6, 64, 112, 112), (4, 3, 64, 64), (8, 4096), (100, 2048)]


def busy():
    """Holds the current stream up, so that work queued on the wrong stream runs too early."""
    torch.cuda._sleep(20_000_000)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_side_streams_at_once(dtype, layout):
    layers = [layer((1, 256, 10, 10), 64, dtype, "cuda", layout) for _ in range(2)]
    wanted = [float64(*operands) for operands in layers]
    ours(*layers[0])
    torch.cuda.synchronize()
    results = []
    for x, w, b in layers:
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            busy()
            late.copy_(x)
            results.append([ours(late, w, b) for _ in range(10)])
    torch.cuda.synchronize()
    for repeats, want in zip(results, wanted, strict=True):
        for got in repeats:
            assert_same(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 256, 10, 10), (3, 520)], ids=str)
def test_graph_replays_see_new_inputs_and_weights(dtype, shape):
    operands = layer(shape, 64, dtype, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no warm-up call
        got = ours(*operands)
    for _ in range(4):
        for tensor in operands:
            tensor.copy_(integers(tensor.shape))
        for _ in range(10):
            graph.replay()
        assert_same(got, float64(*operands))


def test_first_call_on_a_new_thread(device, dtype):
    layers = [layer((1, 16, 5, 5 + i), 16, dtype, device, "nhwc") for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda operands: vk.conv2d(*operands), layers))
    for operands, got in zip(layers, results, strict=True):
        assert_same(got, float64(*operands))


@pytest.mark.gpu
def test_call_on_the_autograd_thread():
    operands, results = layer((1, 16, 5, 5), 16, torch.float16, "cuda", "nhwc"), []
    leaf = torch.ones(1, device="cuda", requires_grad=True)
    leaf.register_hook(lambda _: results.append(vk.conv2d(*operands)))
    (leaf * 2).backward()
    assert_same(results[0], float64(*operands))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    check_exact(*layer((1, 16, 5, 5), 16, torch.float16, "cuda:1", "nhwc"))
    assert torch.cuda.current_device() == 0


@pytest.mark.hopper
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 512, 14, 14), (2, 64, 56, 56), (8, 1024), (100, 1024)], ids=str)
def test_a_chain_of_dependent_layers(dtype, overlap, layout, shape):
    """Each layer rotates the channels by one. Outputs reuse memory that the layer before has just read."""
    length, channels = 30, shape[1]
    rotation = torch.eye(channels).roll(1, 0)
    convolves = len(shape) == 4
    w = placed(
        torch.nn.functional.pad(rotation[..., None, None], [1] * 4) if convolves else rotation, dtype, "cuda", layout
    )
    step = partial(vk.conv2d, padding=1) if convolves else vk.linear
    y = x = integers(shape, dtype, "cuda", layout)
    step(x, w)
    with runtime.overlapped_launch(overlap):
        busy()  # the whole chain is queued before it starts
        for _ in range(length):
            y = step(y, w)
    assert_same(y, x.roll(length, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_hundreds_of_calls_repeat_bit_for_bit(dtype, layout, shape):
    x, w, b = layer(shape, 128, dtype, "cuda", layout, normals)
    call = vk.conv2d if len(shape) == 4 else vk.linear
    inputs = [x, -x]
    first = [call(each, w, b) for each in inputs]
    differences = sum((call(inputs[i % 2], w, b) != first[i % 2]).sum() for i in range(200))
    assert differences == 0


@pytest.mark.hopper
@pytest.mark.parametrize("rows", [3, 12])
def test_loading_warps_that_drift_apart_finish(dtype, rows):
    """With so few rows each warp fills slots alone, and nothing keeps it in step with the others."""

    def deepest_pipeline(problem, machine):
        plans = [plan for plan in candidates(problem, machine) if isinstance(plan, TiledPlan)]
        return max(plans, key=lambda plan: (plan.loading.input_warps, plan.shared.inputs.slots))

    operands = layer((rows, 9985), 1128, dtype, "cuda")
    with runtime.choosing(deepest_pipeline):
        for _ in range(300):
            got = ours(*operands)
    assert_same(got, float64(*operands))

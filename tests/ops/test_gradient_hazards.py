"""The ways in which convolution kernels break, for every kind of layer, forward and backward."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from oracle import ERROR_LIMITS, LAYOUTS, assert_same, error, following
from reference import (
    LARGE,
    SMALL,
    Call,
    channels_last,
    check_both_ways,
    gradients,
    in_float64,
    leaves,
    normals,
    signs,
    with_epilogues,
    without_cudnn,
)
from views import VIEWS, among_nans, shifted

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.machine import H100
from vggkernels.planner.selection import solution

# The host has one kernel, which small layers test as well as large ones.
LAYERS = pytest.mark.parametrize(
    ("where", "call"),
    [
        *(pytest.param("cpu", call, id=f"cpu-{call.name}") for call in SMALL),
        *(pytest.param("cuda", call, id=f"cuda-{name}", marks=pytest.mark.gpu) for name, call in LARGE.items()),
    ],
)
GPU_LAYERS = pytest.mark.parametrize("call", LARGE.values(), ids=LARGE)
BLOCK = LARGE["3x3"].changed(activation="relu", pool=2)


def step(call, tensors, upstream=None):
    """The output and every gradient."""
    tensors = leaves(tensors)
    (output,) = call.ours(tensors)
    return {"output": output.detach()} | gradients(output, tensors, output.detach() if upstream is None else upstream)


def exact_step(call, tensors, upstream):
    tensors = leaves(in_float64(tensors))
    with without_cudnn():
        (output,) = call.theirs(tensors)
        found = {"output": output.detach()} | gradients(output, tensors, upstream.double())
    return {name: tensor.cpu() for name, tensor in found.items()}


def upstream_of(call, tensors, make=signs):
    (output,) = call.ours(tensors)
    return torch.empty_like(output).copy_(make(output.shape))


@pytest.mark.hopper
@pytest.mark.parametrize("layout", LAYOUTS)
@GPU_LAYERS
def test_fast_kernels_run_all_three_directions(call, layout, precision, dtype):
    plans = check_both_ways(call, call.tensors(dtype, "cuda", layout, signs))
    assert precision == "fp32" or "direct" not in {plan.kernel for plan in plans}


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "call",
    with_epilogues(
        [LARGE[name] for name in ("3x3", "odd 3x3", "first", "strided", "depthwise", "transposed", "linear")]
    ),
    ids=str,
)
def test_every_epilogue_on_the_fast_kernels(call, layout):
    check_both_ways(call, call.tensors(torch.bfloat16, "cuda", layout, signs))
    check_both_ways(call, call.tensors(torch.float32, "cuda", layout, signs))
    check_both_ways(call.changed(out_dtype=torch.float32), call.tensors(torch.float16, "cuda", layout, signs))


@pytest.mark.parametrize("channels", [(1, 16), (16, 1), (16, 16)])
@pytest.mark.parametrize("image", [(1, 1), (1, 5), (3, 3)])
def test_ambiguous_and_mixed_layouts(device, channels, image):
    call = Call("conv2d", (2, channels[0], *image), (channels[1], channels[0], 3, 3), {"padding": 1})
    tensors = call.tensors(torch.float16, device)
    for name in ("input", "weight"):
        check_both_ways(call, tensors | {name: tensors[name].to(memory_format=torch.channels_last)})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", VIEWS)
def test_views_as_input_residual_and_gradient(device, layout, view):
    def viewed():
        whole = signs((3, 32, 12, 16)).to(device, torch.float16, memory_format=LAYOUTS[layout])
        return among_nans(whole, VIEWS[view])

    input = viewed()
    for activation in (None, "relu"):
        call = Call("conv2d", input.shape, (16, 16, 3, 3), {"padding": 1, "activation": activation})
        tensors = call.tensors(torch.float16, device, layout, signs) | {"input": input, "residual": viewed()}
        check_both_ways(call, tensors, upstream=[viewed()])


@LAYERS
def test_a_gradient_of_stride_zero_and_a_sliced_weight(where, call):
    tensors = call.tensors(torch.bfloat16, where, "nhwc", signs)
    upstream = upstream_of(call, tensors)
    doubled = channels_last(torch.cat([tensors["weight"]] * 2, 1))
    tensors["weight"] = among_nans(doubled, lambda weight: weight[:, : call.weight[1]])
    check_both_ways(call, tensors, upstream=[upstream.new_ones(()).expand_as(upstream)])


@LAYERS
def test_alignment_is_checked_on_every_call(where, call):
    for call in (call.changed(("scale", "residual"), activation="relu"), call):  # noqa: B020
        tensors = call.tensors(torch.float16, where, "nhwc", signs)
        check_both_ways(call, tensors)  # caches plans for the same shapes and strides
        for name in tensors:
            check_both_ways(call, tensors | {name: shifted(tensors[name])})
        check_both_ways(call, tensors, upstream=[shifted(upstream_of(call, tensors))])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stride", [1, 2])
def test_either_side_of_each_edge(layout, stride):
    sizes = [(2, 16, side, 64) for edge in (8, 16, 32) for side in (edge - 1, edge, edge + 1)]
    sizes += [(2, count, 6, 64) for count in (4, 5, 15, 17, 63, 65, 129)]
    sizes += [(2, 16, 6, count) for count in (4, 15, 17, 63, 65, 129)] + [(133, 16, 6, 16)]
    for batch, inputs, side, outputs in sizes:
        options = {"padding": 1, "stride": stride, "activation": "relu", "pool": 2}
        call = Call("conv2d", (batch, inputs, side, side + 1), (outputs, inputs, 3, 3), options)
        check_both_ways(call, call.tensors(torch.float16, "cuda", layout, signs))


@pytest.mark.parametrize(
    "call",
    [
        Call("conv2d", (1, 16, 20, 20), (16, 16, 3, 3), {"stride": 9}),
        Call("conv2d", (1, 16, 4, 4), (16, 16, 3, 3), {"dilation": 70000, "padding": 70000}),
        Call("conv3d", (1, 16, 2, 2, 2), (16, 16, 2, 1, 1), {"padding": (17, 0, 1)}),
        Call("conv_transpose2d", (1, 16, 3, 3), (16, 16, 2, 2), {"stride": 9, "output_padding": 8}),
        Call("conv1d", (66000, 2, 2), (2, 2, 2)),
        Call("conv1d", (1, 66000, 3), (66000, 1, 2), {"groups": 66000}),
    ],
    ids=str,
)
def test_geometry_beyond_tma_and_beyond_a_grid(device, call):
    check_both_ways(call, call.tensors(torch.float16, device, "nhwc", signs))


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["3x3", "strided", "depthwise"])
def test_more_than_2_to_the_31_elements(name):
    """All images but the first and the last are zero, so two images give the whole answer."""
    call = LARGE[name].changed(activation="relu")
    call = replace(call, input=(2, call.input[1], 64, 64), extras=())
    tensors = call.tensors(torch.float16, "cuda", "nhwc", signs)
    upstream = upstream_of(call, tensors)
    count = 2**31 // tensors["input"][0].numel() + 2

    def spread(pair):
        many = pair.new_zeros(count, *pair.shape[2:], pair.shape[1]).movedim(-1, 1)
        many[:: count - 1] = pair
        return many

    got = step(call, tensors | {"input": spread(tensors["input"])}, spread(upstream))
    for key, want in exact_step(call, tensors, upstream).items():
        assert_same(got[key] if key == "weight" else got[key][:: count - 1], want, key)


@LAYERS
def test_an_empty_batch_has_zero_gradients(where, call):
    call = replace(call, input=(0, *call.input[1:]))
    for fused in (call, call.changed(("scale",), activation="relu")):
        tensors = fused.tensors(torch.float16, where)
        found = step(fused, tensors)
        assert found.pop("output").shape[0] == 0
        for name, gradient in found.items():
            assert_same(gradient, torch.zeros_like(tensors[name]), name)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@LAYERS
def test_special_values_reach_exactly_the_results_that_read_them(where, call, special, dtype):
    """Without padding, as libraries differ on whether it is a zero that infinity multiplies."""
    call = call.changed(padding=0) if "padding" in call.options else call
    tensors = call.tensors(dtype, where, "nhwc", signs)
    upstream = upstream_of(call, tensors)
    for tensor in (tensors["input"], upstream):
        middle = tuple(size // 2 for size in tensor.shape)
        tensor[middle] = special
        check_both_ways(call, tensors, upstream=[upstream])
        tensor[middle] = 1


@pytest.mark.parametrize("layout", LAYOUTS)
@LAYERS
def test_error_of_tiny_gradients(where, call, layout, precision, dtype):
    tensors = call.tensors(dtype, where, layout, normals)
    upstream = upstream_of(call, tensors, normals) * (1 if precision == "fp16" else 1e-9)
    got, want = step(call, tensors, upstream), exact_step(call, tensors, upstream)
    for name in want:
        assert error(got[name], want[name]) <= ERROR_LIMITS[precision], name


@pytest.mark.parametrize("mode", ["tf32", "fp32"])
@LAYERS
def test_no_channel_costs_its_neighbours_precision_and_tf32_is_unbiased(where, call, mode):
    tensors = {name: each.abs() for name, each in call.tensors(torch.float32, where, make=normals).items()}
    upstream = upstream_of(call, tensors, normals).abs()
    upstream *= torch.logspace(-25, 25, upstream.shape[1], device=where).view(-1, *[1] * (upstream.dim() - 2))
    with following(mode):
        got = step(call, tensors, upstream)
    for name, want in exact_step(call, tensors, upstream).items():
        ratios = (got[name].cpu() / want)[want != 0] - 1
        assert ratios.abs().max() <= 4 * ERROR_LIMITS[mode], name
        assert ratios.mean().abs() < 1.5e-4, name  # truncating both operands would lose 7e-4


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["tf32", "fp32"])
def test_error_of_a_weight_gradient_over_a_million_pixels(mode):
    call = Call("conv2d", (16, 16, 256, 256), (16, 16, 3, 3), {"padding": 1})
    tensors = call.tensors(torch.float32, "cuda", make=lambda shape: torch.rand(shape, device="cuda"))
    upstream = torch.rand_like(tensors["input"])
    with following(mode):
        got = step(call, tensors, upstream)
    for name, want in exact_step(call, tensors, upstream).items():
        assert error(got[name], want) <= ERROR_LIMITS[mode], name


@LAYERS
def test_updated_weights_are_used_at_once(where, call):
    tensors = call.tensors(torch.float32, where, make=signs)
    check_both_ways(call, tensors)
    tensors["weight"].data.copy_(signs(call.weight))  # leaves the version counter alone
    check_both_ways(call, tensors)


@pytest.mark.gpu
@GPU_LAYERS
def test_graph_replays_of_a_training_step(call):
    call = call.changed(activation="relu")
    tensors = call.tensors(torch.bfloat16, "cuda", "nhwc", signs)
    upstream, graph = upstream_of(call, tensors), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(call, tensors, upstream)
    for _ in range(2):
        for tensor in (*tensors.values(), upstream):
            tensor.copy_(signs(tensor.shape))
        for _ in range(10):
            graph.replay()
        for name, want in exact_step(call, tensors, upstream).items():
            assert_same(got[name], want, name)


@pytest.mark.gpu
@GPU_LAYERS
def test_backward_on_two_side_streams_at_once(call):
    sets = [call.tensors(torch.float16, "cuda", "nhwc", signs) for _ in range(2)]
    upstream = upstream_of(call, sets[0])
    wanted, results = [step(call, tensors, upstream) for tensors in sets], []
    torch.cuda.synchronize()
    for tensors in sets:
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(upstream)
            torch.cuda._sleep(20_000_000)  # work on the wrong stream would run too early
            results.append([step(call, tensors, late.copy_(upstream)) for _ in range(4)])
    torch.cuda.synchronize()
    for repeats, want in zip(results, wanted, strict=True):
        torch.testing.assert_close(repeats, [want] * len(repeats), rtol=0, atol=0)


def test_training_on_several_new_threads(device):
    calls = [replace(SMALL[2], input=(2, 3, 5, 20 + i)).changed(activation="relu") for i in range(4)]
    sets = [call.tensors(torch.float32, device) for call in calls]

    def train(call, tensors):
        tensors = leaves(tensors)
        return gradients(vk.conv2d(**tensors, **call.options).sum(), tensors, None)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(train, calls, sets))
    for call, tensors, got in zip(calls, sets, results, strict=True):
        want = exact_step(call, tensors, torch.ones_like(call.ours(tensors)[0]))
        for name in got:
            assert_same(got[name], want[name], name)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_training_on_another_gpu():
    check_both_ways(BLOCK, BLOCK.tensors(torch.float16, "cuda:1", "nhwc", signs))
    assert torch.cuda.current_device() == 0


@pytest.mark.hopper
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chain_of_dependent_gradients(layout, dtype):
    """Overlapped launches must give what separate ones do, although they reuse memory that was just read."""
    call = Call("conv2d", (2, 64, 28, 28), (64, 64, 3, 3), {"padding": 1, "activation": "relu"})
    tensors = leaves(call.tensors(dtype, "cuda", layout, normals))

    def chain():
        value, weight = tensors["input"], tensors["weight"] / 17
        torch.cuda._sleep(40_000_000)  # the whole chain is queued before it starts
        for _ in range(12):
            value = vk.conv2d(value, weight, tensors["bias"], **call.options)
        return gradients(value, tensors, tensors["input"].detach() / 256)

    with runtime.overlapped_launch(False):
        want = chain()
    torch.testing.assert_close(chain(), want, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@GPU_LAYERS
def test_a_hundred_steps_repeat_bit_for_bit(call, layout):
    call = replace(call, input=(8 * call.input[0], *call.input[1:])).changed(activation="relu")
    sets = [call.tensors(torch.bfloat16, "cuda", layout, normals) for _ in range(2)]
    first = [step(call, tensors) for tensors in sets]
    steps = ((step(call, sets[i % 2]), first[i % 2]) for i in range(100))
    assert sum((got[name] != want[name]).sum() for got, want in steps for name in want) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@GPU_LAYERS
def test_memory_stays_in_proportion_to_the_operands(call, layout):
    """An im2col buffer would be as many times the input as the filter has taps."""
    call = replace(call, input=(2**25 // math.prod(call.input[1:]), *call.input[1:]))
    tensors = call.tensors(torch.bfloat16, "cuda", layout, lambda shape: torch.ones(shape, device="cuda"))
    gc.collect()  # what an earlier test left would hide some of the peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = sum(tensor.nbytes for tensor in step(call, tensors).values())
    peak = torch.cuda.max_memory_allocated() - before
    assert peak <= 2 * results + 64e6, f"a peak of {peak / 1e6:.0f} MB for {results / 1e6:.0f} MB of results"


@pytest.mark.parametrize("layout", LAYOUTS)
@GPU_LAYERS
def test_an_h100s_workspaces_stay_in_proportion_too(call, layout):
    """The planner's part of the test above, which needs no GPU."""
    call = replace(call, input=(2**25 // math.prod(call.input[1:]), *call.input[1:]))
    tensors, descriptions = call.tensors(torch.bfloat16, "cpu", layout, torch.ones), []
    with runtime.rehearsing(lambda description, _: descriptions.append(description)):
        results = sum(tensor.nbytes for tensor in step(call, tensors).values())
    workspaces = [solution(each.problem, H100)[0].workspace_bytes for each in descriptions if not each.planner]
    assert max(workspaces) <= results + 64e6

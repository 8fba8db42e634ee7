"""A replayed region computes on each call's own tensors, whatever they were when it was recorded."""

import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from models import Perceptual, Upscaler, accelerated, assert_same, conv, images, outputs_and_gradients, small_vgg
from torch import nn

import vggkernels as vk
from vggkernels import runtime
from vggkernels.compiler import policy
from vggkernels.ops import convolution
from vggkernels.runtime import launch, replay, segment
from vggkernels.runtime.replay import Replayed


@pytest.fixture(autouse=True)
def everything():
    with policy.taking_everything():
        yield


@pytest.fixture
def loss(device):
    model = Perceptual(small_vgg(), (4, 7), F.mse_loss).to(device, torch.float64).requires_grad_()
    return model, accelerated(model), [images(2, 3, 6, 6, device=device, grad=True) for _ in range(2)]


def test_a_replay_decides_nothing_and_takes_new_values(device, monkeypatch):
    model = Upscaler().to(device, torch.float64)
    fast = accelerated(model)
    earlier = outputs_and_gradients(fast, [x := images(2, 3, 5, 5, device=device, grad=True)])
    for name in ("forward", "input_gradient", "weight_gradient"):
        monkeypatch.delattr(convolution, name)
    other = [images(2, 3, 5, 5, device=device, grad=True)]
    assert_same(outputs_and_gradients(fast, other), outputs_and_gradients(model, other))
    assert_same(earlier, outputs_and_gradients(model, [x]))


def test_weights_that_were_one_tensor_may_part(device):
    def twice(x, first, second):
        return F.conv2d(F.conv2d(x, first.double()).relu(), second.double())

    x, (first, second) = images(1, 8, 7, 7, device=device), images(2, 8, 8, 3, 3, device=device)
    fast = vk.accelerate(twice)
    for weights in ((first, first), (first, second)):
        assert_same(fast(x, *weights), twice(x, *weights))


def test_a_hook_may_change_the_strides_of_what_was_saved(loss):
    model, fast, inputs = loss
    outputs_and_gradients(fast, inputs)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        assert_same(outputs_and_gradients(fast, inputs), outputs_and_gradients(model, inputs))


def test_a_weight_may_lose_its_alignment(loss):
    model, fast, inputs = loss
    outputs_and_gradients(fast, inputs)
    for weight in fast.parameters():
        weight.data = weight.new_empty(weight.numel() + 1)[1:].view(weight.shape).copy_(weight.data)
    assert_same(outputs_and_gradients(fast, inputs), outputs_and_gradients(model, inputs))


def test_other_gradients_may_be_asked_for(loss):
    model, fast, inputs = loss
    for wanted in (inputs[:1], inputs[1:], inputs, inputs[:1]):
        assert_same(*(torch.autograd.grad(module(*inputs), wanted) for module in (fast, model)))


def test_an_upstream_gradient_may_have_any_strides(device):
    model, x = small_vgg().to(device, torch.float64), images(2, 3, 8, 8, device=device, grad=True)
    fast, upstream = accelerated(model), images(2, 8, 4, 4, device=device)
    views = upstream.mT, upstream[:1].expand_as(upstream), upstream.to(memory_format=torch.channels_last)
    for each in (upstream, *views):
        assert_same(*(torch.autograd.grad(module(x), x, each) for module in (fast, model)))


def test_a_freed_weight_is_refused():
    weight = images(4, 4, 3, 3)
    replayed = Replayed(lambda tensors: ([vk.conv2d(*tensors, alpha=2)], None), paused=lambda: False)
    replayed([images(1, 4, 5, 5), weight], ())
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="holds no data"):
        replayed([images(1, 4, 5, 5), weight], ())


@pytest.mark.parametrize("segment_bytes", [1, 6200, replay.SEGMENT_BYTES])
def test_temporaries_share_one_allocation_and_reuse_its_space(device, monkeypatch, segment_bytes):
    monkeypatch.setattr(replay, "SEGMENT_BYTES", segment_bytes)
    model = nn.Sequential(*(conv(4, 4) for _ in range(8))).to(device, torch.float64).requires_grad_(False)
    fast, x, sizes = accelerated(model), images(1, 4, 8, 8, device=device), []
    fast(x)

    def allocator(*where):
        return lambda *given: sizes.append((made := launch.allocator(*where)(*given)).nbytes) or made

    monkeypatch.setattr(segment, "allocator", allocator)
    assert_same(fast(x), model(x))
    assert {1: [1] * 8, 6200: [1, 2, 1, 2, 1, 1]}.get(segment_bytes, [1, 2]) == [size // x.nbytes for size in sizes]


@pytest.fixture
def chain():
    """Ten small layers, which replay as one CUDA graph."""
    layers = (each for _ in range(10) for each in (conv(64, 64), nn.LeakyReLU()))
    model = nn.Sequential(*layers).to("cuda", torch.half, memory_format=torch.channels_last).requires_grad_(False)
    x = images(2, 64, 14, 14, device="cuda", dtype=torch.half).to(memory_format=torch.channels_last)
    fast = accelerated(model)

    def one_by_one():
        with runtime.overlapped_launch(False):
            return fast(x).cpu()

    return fast, x, one_by_one


def launch_calls(run):
    with torch.profiler.profile() as trace:
        run()
    return Counter(name for event in trace.events() for name in re.findall("GraphLaunch|LaunchKernel", event.name))


@pytest.mark.hopper
def test_a_graph_is_one_launch_and_takes_new_values(chain):
    fast, x, one_by_one = chain
    for _ in range(6):
        x.uniform_()
        fast[4].weight.data.neg_()
        assert torch.equal(fast(x).cpu(), one_by_one())
    assert launch_calls(lambda: fast(x)) == {"GraphLaunch": 1}
    assert launch_calls(one_by_one)["LaunchKernel"] >= 10


@pytest.mark.hopper
def test_a_graph_keeps_to_its_stream_and_stays_out_of_a_capture(chain):
    fast, x, one_by_one = chain
    side, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(5):
            torch.cuda._sleep(2_000_000)
            x.uniform_()
            assert torch.equal(fast(x).cpu(), one_by_one())
    with torch.cuda.graph(captured):
        for _ in range(4):
            fast(x)
        result = fast(x)
    x.uniform_()
    captured.replay()
    assert torch.equal(result.cpu(), one_by_one())


@pytest.mark.hopper
def test_a_graph_follows_its_tensors_while_earlier_calls_still_wait(chain):
    fast, x, _ = chain
    inputs = [torch.rand_like(x) for _ in range(30)]
    with runtime.overlapped_launch(False):
        wanted = list(map(fast, inputs))
    torch.cuda._sleep(100_000_000)
    assert all(map(torch.equal, list(map(fast, inputs)), wanted))

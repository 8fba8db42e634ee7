"""Random graphs keep their values and gradients: exactly in float64, and to PyTorch's own error in the other types."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, accelerated, assert_same, check, cosines, heard, images, outputs_and_gradients
from oracle import ERROR_LIMITS, PRECISIONS
from stock import DRAWS, errors_beside_pytorchs
from torch.utils._pytree import tree_leaves

from vggkernels import runtime
from vggkernels.compiler import observer, policy
from vggkernels.planner.plans import DirectPlan
from vggkernels.planner.sm90.single_tap.plan import SingleTapPlan
from vggkernels.planner.sm90.tiled.plan import TiledPlan

OVERWRITTEN = "modified by an inplace operation"


def random_program(rng, more=()):
    """Instructions that each make a tensor from earlier ones of one size, and the tensors to return."""
    kinds = ["conv"] * 7 + ["relu", "relu_", "relu_", "leaky_", "silu", "prelu", "norm", "norm", "scale", "add", "add"]
    kinds += ["add_", "pool", "pool", "tanh", "alias", "detach", "l1", "mse", "offset", "gelu", *more]
    levels, program = [0], []
    for _ in range(rng.randint(10, 18)):
        kind = rng.choice(kinds) if program else "conv"
        first = len(levels) - 1 if rng.random() < 0.8 else rng.randrange(len(levels))
        second = rng.choice([index for index, level in enumerate(levels) if level == levels[first]])
        kind = "conv" if kind == "pool" and levels[first] == 2 else kind
        program.append((kind, first, second, rng.randrange(4)))
        levels.append(levels[first] + (kind == "pool"))
    return program, [len(program), *rng.sample(range(1, len(program)), rng.randint(0, 2))]


def interpreter(program, returned):
    def body(m, x):
        values, loss = [x * 1], x.new_zeros(())
        for kind, first, second, which in program:
            a, b = values[first], values[second]
            if kind in ("l1", "mse"):
                loss = loss + (F.l1_loss if kind == "l1" else F.mse_loss)(a, b)
            values.append(INSTRUCTIONS[kind](m, a, b, which))
        return loss, [values[index] for index in returned]

    return body


INSTRUCTIONS = {
    "conv": lambda m, a, b, which: m.convs[which](a),
    "norm": lambda m, a, b, which: m.norms[which % 2](a),
    "relu": lambda m, a, b, which: torch.relu(a),
    "relu_": lambda m, a, b, which: a.relu_(),
    "leaky_": lambda m, a, b, which: F.leaky_relu(a, 0.3, True),
    "silu": lambda m, a, b, which: F.silu(a),
    "prelu": lambda m, a, b, which: m.prelu(a),
    "scale": lambda m, a, b, which: a * -0.7,
    "add": lambda m, a, b, which: b + a,
    "add_": lambda m, a, b, which: a.add_(b) if which % 2 else b.add_(a),
    "pool": lambda m, a, b, which: F.max_pool2d(a, 2),
    "tanh": lambda m, a, b, which: a.tanh(),
    "gelu": lambda m, a, b, which: F.gelu(a),
    "offset": lambda m, a, b, which: a + m.offsets[which % 2] if a.shape == m.offsets[0].shape else a * 2,
    "alias": lambda m, a, b, which: a.view_as(a),
    "detach": lambda m, a, b, which: a.detach(),
    "l1": lambda m, a, b, which: m.convs[which](a),
    "mse": lambda m, a, b, which: a.relu(),
}


def over_channels(function, a, *given):
    return function(a.permute(0, 2, 3, 1), *given).permute(0, 3, 1, 2)


def over_replicated_edges(a, weight):
    """On the CPU, PyTorch 2.11's padding keeps channels_last while its fake tensors do not, so the layout is named."""
    return F.conv2d(F.pad(a, (0, 2, 2, 0), "replicate"), weight).contiguous()


BETWEEN_LAYERS = {
    # On the CPU, PyTorch's GroupNorm keeps channels_last while its fake tensors do not.
    "group": lambda m, a, b, which: F.group_norm(a.contiguous(), 2, m.a.bias, m.c.bias if which % 2 else None),
    "batch": lambda m, a, b, which: F.batch_norm(a, None, None, m.a.bias, m.d.bias, training=True),
    "layer": lambda m, a, b, which: over_channels(F.layer_norm, a, a.shape[1:2], m.c.bias),
    "rms": lambda m, a, b, which: a * (a.square().mean(1, keepdim=True) + 0.1).rsqrt(),
    "linear": lambda m, a, b, which: over_channels(F.linear, a, m.convs[which].weight[:, :, 0, 0]),
    "gate": lambda m, a, b, which: a * m.convs[which](b.mean((2, 3), keepdim=True)).sigmoid(),
    "shift": lambda m, a, b, which: a + F.adaptive_avg_pool2d(b, 1),
    "cat": lambda m, a, b, which: F.conv2d(torch.cat([a, b], 1), m.convs[which].weight.repeat(1, 2, 1, 1), padding=1),
    "chunk": lambda m, a, b, which: torch.cat([a.chunk(2, 1)[1], b.chunk(2, 1)[0]], 1),
    "replicate": lambda m, a, b, which: over_replicated_edges(a, m.convs[which].weight),
    "resample": lambda m, a, b, which: F.avg_pool2d(m.convs[which](F.interpolate(a, scale_factor=2)), 2),
    "widen": lambda m, a, b, which: a + m.a.bias.view(-1, 1, 1),
}
INSTRUCTIONS |= BETWEEN_LAYERS


def random_graph(seed, width, side, dtype, device, more=()):
    """A model, and a function that draws its inputs."""
    rng = random.Random(seed)
    model, height = Written(interpreter(*random_program(rng, more)), width), side + rng.randint(-2, 1)
    model.offsets = torch.nn.ParameterList(torch.randn(2, width, height, side) for _ in range(2))
    model.to(device, dtype)
    model.to(memory_format=rng.choice([torch.contiguous_format] * 3 + [torch.channels_last]))
    for parameter in model.parameters():
        parameter.requires_grad_(rng.random() < 0.6)
    grad = rng.random() < 0.7
    return model, lambda: [images(2, width, height, side, device=device, dtype=dtype, grad=grad)]


def differentiable(model, inputs):
    """A context in which the graph has gradients, even if it overwrites a tensor that is saved for them."""
    try:
        outputs_and_gradients(model, inputs)
    except RuntimeError as error:
        if OVERWRITTEN not in str(error):
            raise
        return torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy)
    return nullcontext()


@pytest.mark.parametrize("seed", range(24))
def test_in_float64(seed, device):
    model, draw = random_graph(seed, WIDTH, 8, torch.float64, device)
    fast, inputs = accelerated(model), draw()
    with differentiable(model, inputs):
        assert check(model, *inputs, fast=fast)
        want = outputs_and_gradients(model, inputs)
    # A region saves less than PyTorch does. Where it gets by without the copies, it must still be right.
    with policy.taking_everything(), differentiable(fast, inputs):
        assert_same(outputs_and_gradients(fast, inputs), want)


@pytest.mark.parametrize("seed", range(12))
def test_with_what_lies_between_layers(seed):
    model, draw = random_graph(seed, WIDTH, 8, torch.float64, "cpu", [*BETWEEN_LAYERS] * 2)
    inputs = draw()
    with differentiable(model, inputs):
        assert check(model, *inputs)
    with torch.no_grad():
        assert check(model, *inputs)


@pytest.mark.parametrize("seed", range(12))
def test_autocast_keeps_the_graph_whole_and_every_dtype(seed):
    model, draw = random_graph(seed, WIDTH, 8, torch.float32, "cpu", [*BETWEEN_LAYERS] * 2)
    inputs, events = draw(), []
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False), differentiable(model, inputs):
        want = outputs_and_gradients(model, inputs)
        with policy.taking_everything(), observer.observing(events.append):
            got = outputs_and_gradients(accelerated(model), inputs)
    assert [event for event in events if isinstance(event, observer.InPython)] == []
    assert list(map(form, got[0])) == list(map(form, want[0]))
    assert [each is None for each in got[1]] == [each is None for each in want[1]]


def session(model, inputs, hooked):
    """All that a user sees of two steps. Each output goes back on its own, and the gradients accumulate."""
    seen = {}
    model.convs[hooked].register_forward_hook(lambda _, __, output: seen.update(hooked=output))
    inputs = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
    for _ in range(2):
        outputs = tree_leaves(model(*inputs))
        for output in (each for each in outputs[:2] if each.requires_grad):
            output.backward(cosines(output).to(output), retain_graph=True)
    return [*outputs, seen.get("hooked"), *(each.grad for each in (*inputs, *model.parameters())), *model.buffers()]


def form(tensor):
    strides = (
        () if tensor is None else [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    )
    return tensor is not None and (tensor.shape, tensor.dtype, tensor.requires_grad, strides)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(100, 106))
def test_hooks_and_accumulated_gradients(seed, dtype, device):
    """Values are compared in float64. The tests below bound the rounding of the other types."""
    seed = 4 * seed + dtype.itemsize + (dtype is torch.bfloat16)
    model, draw = random_graph(seed, WIDTH, 8, dtype, device)
    fast, inputs = accelerated(model), draw()
    with differentiable(model, inputs):
        want = session(model, inputs, seed % 4)
        with policy.taking_everything():
            got = session(fast, inputs, seed % 4)
    assert list(map(form, got)) == list(map(form, want))
    gradients = [each.grad.data_ptr() for each in fast.parameters() if each.grad is not None]
    assert len(set(gradients)) == len(gradients)
    if dtype is torch.float64:
        assert_same(got, want)


def check_rounding(model, draw, precision):
    """Each step may add its documented error, where that is more than PyTorch's. Returns the plans that ran."""
    fast, draws = accelerated(model), [draw() for _ in range(DRAWS)]
    with differentiable(model, draws[0]), policy.taking_everything():
        with heard() as (steps, _), runtime.recording() as plans:
            stepped = outputs_and_gradients(fast, draws[0])
        errors = [*itertools.chain(*errors_beside_pytorchs(fast, model, draws, precision))]
        replayed = outputs_and_gradients(fast, draws[0])
    assert steps
    floor = len(steps) * ERROR_LIMITS[precision]
    assert all(each.within(floor) for each in errors), f"floor {floor:.1e}: " + "; ".join(map(str, errors))
    torch.testing.assert_close(replayed, stepped, rtol=0, atol=0)
    return plans


def graphs(count):
    """The precisions take turns, so that each graph is a new one."""
    cases = list(zip(range(count), itertools.cycle(PRECISIONS)))
    return pytest.mark.parametrize(("seed", "precision"), cases, indirect=["precision"])


@graphs(12)
def test_in_every_precision_on_the_host(seed, precision, dtype):
    check_rounding(*random_graph(seed, 8, 16, dtype, "cpu"), precision)


@pytest.mark.hopper
@graphs(48)
def test_in_every_precision_on_the_fast_kernels(seed, precision, dtype):
    plans = check_rounding(*random_graph(seed, 64, 16, dtype, "cuda"), precision)
    ran = sorted(set(map(str, plans)))
    assert any(isinstance(plan, TiledPlan | SingleTapPlan) for plan in plans), ran
    assert DirectPlan() not in plans, ran

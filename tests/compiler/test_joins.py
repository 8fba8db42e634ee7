"""Concatenations copy nothing where no one can tell, and stay copies where someone could."""

import random

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, accelerated, assert_same, check, images
from torch.utils._pytree import tree_leaves

from vggkernels.compiler import policy
from vggkernels.ops.passes import JoinPass


def squeezed(m, x):
    """A layer for any multiple of the width."""
    return F.conv2d(x, m.wide[:, : x.shape[1]], padding=1)


def written(body, device):
    model = Written(body)
    model.wide = torch.nn.Parameter(torch.randn(WIDTH, 16 * WIDTH, 3, 3, dtype=torch.float64) / 8)
    return model.to(device).requires_grad_(False)


def dense(m, x):
    features = [x, m.b(x)]
    for _ in range(2):
        features.append(F.leaky_relu(squeezed(m, torch.cat(features, 1)), 0.2, True))
    return squeezed(m, torch.cat(features, 1)) * 0.2 + x


def nested(m, x):
    joined = m.a(x)
    for _ in range(2):
        joined = torch.cat([joined, squeezed(m, joined)], 1)
    return squeezed(m, joined)


def split(m, x):
    first, second = m.a(x).chunk(2, 1)
    return squeezed(m, torch.cat([first, second, m.b(torch.cat([second, first], 1))], 1))


def unet(m, x):
    skip = m.a(x).relu()
    low = m.b(F.max_pool2d(skip, 2))
    return squeezed(m, torch.cat([F.interpolate(low, scale_factor=2, mode="bilinear"), skip], 1))


def edited(which):
    def body(m, x):
        part = m.a(x)
        joined = torch.cat([part, m.b(x)], 1)
        (part, joined)[which][:, 0].zero_()
        return squeezed(m, joined) + m.c(part)

    return body


def cached(m, x):
    y = m.a(x).relu()
    return m.b(torch.cat([x[:, :, -2:], y], 2)), y[:, :, -2:].clone()


# With the parts that each concatenation copies.
CASES = {
    "dense": (lambda m, x: dense(m, m.a(x)), [0, 0, 0]),
    "dense from an input": (lambda m, x: dense(m, x), [1, 0, 0]),
    "nested": (nested, [0, 0]),
    "split": (split, [2, 0]),
    "unet": (unet, [0]),
    "returned": (lambda m, x: torch.cat([m.a(x), m.b(x)], 1), [0]),
    "a part is returned": (lambda m, x: (part := m.a(x), squeezed(m, torch.cat([part, m.b(x)], 1))), [1]),
    "twice": (lambda m, x: squeezed(m, torch.cat([part := m.a(x), part], 1)), [1]),
    "batches": (lambda m, x: m.c(torch.cat([m.a(x), m.b(x)])), [0]),
    "columns": (lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], -1)), [2]),
    "edited part": (edited(0), [2]),
    "edited result": (edited(1), [2]),
    "cached rows": (cached, [1, 1]),
}


def copies(steps, counts):
    joins = [step for step in steps if isinstance(step, JoinPass)]
    return [count - len(step.in_place) for step, count in zip(joins, counts, strict=True)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_copies(device, monkeypatch, name, layout):
    (body, expected), counts, write = CASES[name], [], JoinPass.write
    monkeypatch.setattr(
        JoinPass, "write", lambda step, parts, out: counts.append(len(parts)) or write(step, parts, out)
    )
    x = images(2, WIDTH, 6, 4, device=device).to(memory_format=layout)
    steps = check(written(body, device).to(memory_format=layout), x)
    assert copies(steps, counts[: len(expected)]) == expected


@pytest.mark.parametrize("name", CASES)
def test_values_and_copies_in_training(device, monkeypatch, name):
    """A buffer that the user can see, and so change, shares nothing that a backward pass reads."""
    (body, expected), counts, write = CASES[name], [], JoinPass.write
    expected = {"returned": [2], "split": [2, 2], "unet": [1]}.get(name, expected)
    monkeypatch.setattr(
        JoinPass, "write", lambda step, parts, out: counts.append(len(parts)) or write(step, parts, out)
    )
    steps = check(written(body, device).requires_grad_(), images(2, WIDTH, 6, 4, device=device, grad=True))
    assert copies(steps, counts[: len(expected)]) == expected


def across_regions(m, x):
    skip, other = m.a(x), m.b(x.flip(2))
    return squeezed(m, torch.cat([skip, other], 1)), m.c(other)


@pytest.mark.parametrize("body", [unet, across_regions, CASES["dense"][0]], ids=["unet", "across regions", "dense"])
def test_a_gradient_penalty_through_shared_buffers(body):
    model, x, gradients = written(body, "cpu").requires_grad_(), images(2, WIDTH, 6, 4, grad=True), []
    for module in (accelerated(model), model):
        with policy.taking_everything():
            loss = sum(each.square().sum() for each in tree_leaves(module(x)))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        gradients.append(torch.autograd.grad(slope.square().sum(), [module.a.weight, module.b.weight, module.wide]))
    assert_same(*gradients)


def test_a_shared_buffer_ties_no_graphs_together():
    model, x = written(across_regions, "cpu").requires_grad_(), images(2, WIDTH, 6, 4)
    fast = accelerated(model)
    with policy.taking_everything():
        _, second = fast(x)
    second.sum().backward()
    assert fast.b.weight.grad is not None
    assert fast.a.weight.grad is None


def test_a_norm_adds_a_skips_other_gradients(device):
    """The skip's gradient has three shares: the concatenation's, the residual's and the norm's own."""

    def body(m, x):
        skip = m.a(x)
        return squeezed(m, torch.cat([m.c(m.b(F.silu(F.group_norm(skip, 2))) + skip), skip], 1))

    model, x = written(body, device).requires_grad_(), images(2, WIDTH, 6, 4, device=device)
    fast = accelerated(model)
    check(model, x, fast=fast)
    with policy.taking_everything():
        output = fast(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        output.backward(torch.ones_like(output))
    assert "aten::add" not in {event.name for event in trace.events()}


def test_at_several_sizes(device):
    model = written(lambda m, x: dense(m, unet(m, x)), device)
    fast = accelerated(model)
    for shape in [(2, WIDTH, 6, 4), (3, WIDTH, 8, 10), (2, WIDTH, 4, 4)]:
        check(model, images(*shape, device=device), fast=fast)
    with policy.taking_everything(), pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fast(images(2, WIDTH, 7, 4, device=device))


def test_a_result_is_no_view(device):
    fast, x = accelerated(written(CASES["returned"][0], device)), images(2, WIDTH, 6, 4, device=device)
    with policy.taking_everything(), torch.no_grad():
        joined = fast(x)
    assert joined._base is None
    assert joined.add_(torch.ones((), device=device, requires_grad=True)).requires_grad


def test_a_part_that_is_saved_for_a_gradient_is_its_own_tensor(device):
    model = written(lambda m, x: (m.c(part := m.a(x)), torch.cat([part, m.b(x)], 1)), device)
    model.c.requires_grad_()
    x, gradients = images(2, WIDTH, 6, 4, device=device), []
    for module in (accelerated(model), model):
        with policy.taking_everything():
            trained, joined = module(x)
        joined.zero_()
        gradients.append(torch.autograd.grad(trained.square().sum(), module.c.weight))
    assert_same(*gradients)


STEPS = {
    "conv": lambda m, a, b: squeezed(m, a),
    "cat": lambda m, a, b: torch.cat([a, b], 1),
    "cat three": lambda m, a, b: torch.cat([b, a, squeezed(m, a)], 1),
    "slice": lambda m, a, b: a[:, -WIDTH:],
    "chunks": lambda m, a, b: torch.cat([*a.chunk(2, 1), b], 1),
    "clone": lambda m, a, b: a.clone(),
    "contiguous": lambda m, a, b: a.contiguous(),
    "relu_": lambda m, a, b: a.relu_(),
    "add": lambda m, a, b: a[:, :WIDTH] * 0.5 + b[:, :WIDTH],
    "add_": lambda m, a, b: a[:, :WIDTH].add_(b[:, -WIDTH:].tanh()),
    "norm": lambda m, a, b: F.silu(F.group_norm(a.contiguous(), 2)),
    "layer norm": lambda m, a, b: F.layer_norm(a.movedim(1, -1), a.shape[1:2]).movedim(-1, 1),
    "pool": lambda m, a, b: F.max_pool2d(a, 3, 1, 1),
    "gate": lambda m, a, b: a * a.mean((2, 3), keepdim=True).sigmoid(),
    "reshape": lambda m, a, b: a.flatten(2).reshape(a.shape),
    "foreign": lambda m, a, b: a.flip(2),
}


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(device, seed, trains):
    rng = random.Random(seed)
    # PyTorch itself cannot go back through a tensor that was saved and then changed.
    kinds = rng.choices([*(name for name in STEPS if not (trains and name.endswith("_"))), *["conv", "cat"] * 3], k=14)
    program = [(kind, rng.choice([at, at, rng.randint(0, at)]), rng.randint(0, at)) for at, kind in enumerate(kinds)]
    returned = [-1, *rng.sample(range(14), rng.randrange(3))]

    def body(m, x):
        values = [m.a(x)]
        for kind, first, second in program:
            value = STEPS[kind](m, values[first], values[second])
            values.append(value if value.shape[1] <= 5 * WIDTH else squeezed(m, value))
        return [values[at] for at in returned]

    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = images(2, WIDTH, 5, 4, device=device).to(memory_format=layout)
    assert check(written(body, device).to(memory_format=layout).requires_grad_(trains), x)


@pytest.mark.parametrize(
    "copy", [lambda leaf, y: leaf.clone() + y, lambda leaf, y: torch.cat([leaf, y])], ids=["clone", "cat"]
)
def test_two_copied_leaves_accumulate_apart(copy):
    model = Written(lambda m, x: m.b(copy(m.leaves[1], m.c(x)) + copy(m.leaves[0], m.a(x))))
    model.leaves = torch.nn.ParameterList(images(2, WIDTH, 5, 5) for _ in range(2))
    model.leaves.to(memory_format=torch.channels_last)
    fast, x = accelerated(model), images(2, WIDTH, 5, 5)
    for each in [model, fast] * 3:
        with policy.taking_everything():
            each(x).square().sum().backward()
    torch.testing.assert_close(*([leaf.grad for leaf in each.leaves] for each in (fast, model)))

"""Under autocast a region casts its float32 weights in one launch, and its layers write float32 gradients."""

import copy

import pytest
import torch
from models import Written, accelerated, conv, heard, images, outputs_and_gradients
from oracle import LAYOUTS
from stock import DRAWS, MARGIN, errors_beside_pytorchs, relative_error
from torch import nn

from vggkernels import runtime
from vggkernels.compiler import policy
from vggkernels.ops.casting import cast_together

SHAPES = [(8, 4, 3, 3), (5, 3, 3, 3), (7, 1, 5, 5), (3, 9), (40, 136, 2, 3, 1), (6, 12, 7), (9, 8, 1, 1)]


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_the_casts_are_pytorchs(device, narrow):
    dense = [torch.randn(shape, device=device) for shape in SHAPES]
    others = [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in dense] + [each.mT for each in dense]
    weights = (dense + others) * 6  # more than one launch holds
    casts = cast_together(weights, narrow)
    assert all(torch.equal(cast, weight.to(narrow)) for cast, weight in zip(casts, weights, strict=True))
    assert [cast.stride(1) == 1 for cast in casts[: len(dense)]] == [shape[1] > 3 for shape in SHAPES]


def network(device, layout):
    layers = conv(3, 16), nn.ReLU(), conv(16, 16, groups=16), nn.Conv2d(16, 32, 1), nn.ConvTranspose2d(32, 16, 2, 2)
    return nn.Sequential(*layers, conv(16, 16, groups=2)).to(device, memory_format=LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_cast_and_float32_gradients(device, layout, monkeypatch):
    model, x, casts, cast = network(device, layout), torch.randn(3, 3, 8, 8, device=device), [], runtime.cast
    monkeypatch.setattr(runtime, "cast", lambda rows, *rest: casts.append(len(rows)) or cast(rows, *rest))
    fast, exact = accelerated(model), outputs_and_gradients(copy.deepcopy(model).double(), [x.double()])[1]
    with torch.autocast(device, torch.bfloat16), policy.taking_everything():
        ours, replayed, eager = (outputs_and_gradients(each, [x])[1] for each in (fast, fast, model))
    assert casts == [5]
    for got, again, theirs, want, weight in zip(ours, replayed, eager, exact, model.parameters(), strict=True):
        assert torch.equal(got, again)
        assert got.dtype is torch.float32
        assert all(a == b for a, b, size in zip(got.stride(), weight.stride(), got.shape, strict=True) if size > 1)
        assert not torch.equal(got, got.bfloat16().float())
        assert relative_error(got, want) <= MARGIN * relative_error(theirs, want)


def test_the_weights_may_change_before_the_backward_pass(device):
    """Autocast saves its copies."""
    model, found = nn.Sequential(conv(4, 4), conv(4, 4)).to(device), []
    x = torch.randn(2, 4, 5, 5, device=device, requires_grad=True)
    for each in (accelerated(model), model):
        with torch.autocast(device, torch.bfloat16), policy.taking_everything():
            loss = each(x).float().sum()
        with torch.no_grad():
            each[1].weight.zero_()
        found.append(torch.autograd.grad(loss, x)[0])
    assert relative_error(*found) < 0.02


def test_a_gate_gets_its_gradient_in_its_own_dtype(device):
    model = Written(lambda m, x: m.b((y := m.a(x)) * m.c(y.mean((2, 3), keepdim=True)).sigmoid()), 8).to(device).half()
    draws = [[images(2, 8, 6, 5, device=device, dtype=torch.float16, grad=True)] for _ in range(DRAWS)]
    with policy.taking_everything():
        _, gradients = errors_beside_pytorchs(accelerated(model), model, draws, "fp16")
    assert all(each.within(0) for each in gradients), list(map(str, gradients))


@pytest.mark.parametrize("grad", [False, True])
def test_a_layer_reads_a_pass_in_float32(device, grad):
    model = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), conv(4, 4), nn.ReLU(), conv(4, 4)).to(device)
    x = torch.randn(2, 4, 6, 6, device=device)
    with (
        torch.set_grad_enabled(grad),
        torch.autocast(device, torch.bfloat16),
        policy.taking_everything(),
        heard() as (steps, _),
    ):
        got, want = accelerated(model)(x), model(x)
    assert [step.parts for step in steps] == [("GroupNorm", "SiLU"), ("bias", "ReLU"), ("bias",)]
    assert relative_error(got, want) < 0.02

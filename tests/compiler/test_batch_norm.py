"""BatchNorm in train mode under `vk.accelerate`: gradients, running statistics and second derivatives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, accelerated, assert_same, check, conv, heard, images, outputs_and_gradients
from oracle import ERROR_LIMITS
from stock import DRAWS, errors_beside_pytorchs
from torch import nn
from torch.utils.checkpoint import checkpoint

from vggkernels import runtime
from vggkernels.compiler import policy
from vggkernels.ops.norm_pass import NormPass

ALONE = ("BatchNorm",)


def block(m, x):
    y = m.norms[0](m.a(x)).relu_()
    y = m.norms[1](m.b(y))
    y += x
    return y.relu_()


CASES = {
    "block": (lambda m, x: m.c(block(m, m.d(x))), [(*ALONE, "ReLU"), (*ALONE, "residual", "ReLU")]),
    "returned": (block, [(*ALONE, "ReLU"), (*ALONE, "residual", "ReLU")]),
    "first": (lambda m, x: m.a(F.silu(m.norms[0](x))) + x, [(*ALONE, "SiLU")]),
    "residual before SiLU": (lambda m, x: F.silu(m.norms[0](m.a(x)) + x), [(*ALONE, "residual")]),
    "used twice": (lambda m, x: m.norms[0](m.a(m.norms[0](x))), []),
    "statistics read": (lambda m, x: m.norms[0](m.a(x)) + m.norms[0].running_mean.view(-1, 1, 1), []),
    "no statistics": (lambda m, x: F.batch_norm(m.a(x), None, None, training=True).tanh(), [(*ALONE, "tanh")]),
    "joined": (lambda m, x: F.conv2d(torch.cat([m.norms[0](m.a(x)), x], 1), m.b.weight.repeat(1, 2, 1, 1)), [ALONE]),
    "padded": (lambda m, x: m.b(F.pad(m.norms[0](m.a(x)), (0, 1, 2, 0))), [ALONE]),
}


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def norms(steps):
    return [step.parts for step in steps if isinstance(step, NormPass) and step.norm]


@pytest.mark.parametrize("grad", [True, False], ids=["training", "no_grad"])
@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_statistics(device, name, grad):
    body, expected = CASES[name]
    expected = [(*expected[0], "SiLU")] if name == "residual before SiLU" and not grad else expected
    model = Written(body).to(device).train()
    fast = accelerated(model)
    with torch.set_grad_enabled(grad):
        assert norms(check(model, images(3, WIDTH, 6, 5, device=device, grad=True), fast=fast)) == expected
    assert_same(fast.state_dict(), model.state_dict())


@pytest.mark.parametrize("momentum", [None, 0.3])
def test_a_checkpoint_and_any_momentum(device, momentum):
    model = nn.Sequential(conv(4, 4), nn.BatchNorm2d(4, momentum=momentum), nn.ReLU(), conv(4, 4)).to(device).double()
    fast, x = accelerated(model), images(2, 4, 5, 5, device=device, grad=True)
    for _ in range(3):
        with policy.taking_everything():
            got, want = (
                torch.autograd.grad(checkpoint(each, x, use_reentrant=False).square().sum(), x)
                for each in (fast, model)
            )
        assert_same(got, want)
    assert_same(fast.state_dict(), model.state_dict())


def test_a_gradient_penalty(device):
    model = Written(lambda m, x: m.c(F.silu(F.group_norm(block(m, m.d(x)), 2)))).to(device).train()
    fast, x, found = accelerated(model), images(2, WIDTH, 5, 5, device=device, grad=True), []
    for each in (fast, model):
        with policy.taking_everything():
            [slope] = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [each.a.weight, each.norms[0].weight]))
    assert_same(*found)
    assert_same(fast.state_dict(), model.state_dict())


def test_a_bias_before_a_norm_needs_no_pass_of_its_own(device):
    model = nn.Sequential(conv(8, 8), nn.GroupNorm(2, 8), nn.SiLU()).to(device)
    with policy.taking_everything(), runtime.recording() as plans:
        outputs_and_gradients(accelerated(model), [torch.randn(2, 8, 6, 6, device=device)])
    assert "norm's gradient" in map(str, plans)
    assert not any("channel sums" in str(plan) for plan in plans)


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm2d(40), nn.GroupNorm(4, 40), nn.InstanceNorm2d(40, affine=True), LayerNorm2d(40)],
    ids=["batch", "group", "instance", "layer"],
)
def test_rounding(device, precision, dtype, norm):
    model = Written(lambda m, x: m.b((m.own(m.a(x)) + x).relu()) + F.silu(m.other(x)), 40)
    model.own, model.other = copy.deepcopy(norm), nn.GroupNorm(5, 40)
    model = model.to(device, dtype).train()
    model.a.bias.requires_grad_(
        isinstance(norm, nn.GroupNorm | nn.LayerNorm)
    )  # before the others its gradient is only noise
    draws = [[images(3, 40, 9, 11, device=device, dtype=dtype, grad=True)] for _ in range(DRAWS)]
    with policy.taking_everything(), heard() as (steps, _):
        outputs, gradients = errors_beside_pytorchs(accelerated(model), model, draws, precision)
    assert len(norms(steps)) == 2 * DRAWS
    assert all(each.within(2 * ERROR_LIMITS[precision]) for each in outputs + gradients), list(map(str, gradients))

"""GroupNorm and InstanceNorm under `vk.accelerate`, and the idle operations around them."""

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, accelerated, check, conv, heard, images
from torch import nn

import vggkernels as vk
from vggkernels.compiler import policy
from vggkernels.ops.norm import NormStep


def norms(steps):
    return [(*step.parts, step.channels_last) for step in steps if isinstance(step, NormStep)]


def written(body, device):
    model = Written(body)
    model.group, model.instance = nn.GroupNorm(2, WIDTH), nn.InstanceNorm2d(WIDTH, affine=True)
    for parameter in (*model.group.parameters(), *model.instance.parameters()):
        nn.init.normal_(parameter)
    return model.to(device, torch.float64).requires_grad_(False)


def block(m, x):
    return (m.b(F.silu(m.group(x))) + m.c(x.contiguous())) / 1.0


def reread(m, x):
    normal = m.group(m.a(x))
    return m.b(normal.relu()) + normal


def edited_input(m, x):
    y = m.a(x)
    normal = m.group(y)
    y.mul_(2)
    return normal.tanh() + y


FUSED = ("GroupNorm", "SiLU", True)
CASES = {
    "blocks": (lambda m, x: m.d(block(m, block(m, m.a(x)))), [FUSED, FUSED]),
    "first": (lambda m, x: m.a(F.silu(m.group(x), inplace=True)), [FUSED]),
    "last": (lambda m, x: m.group(m.a(x)), [("GroupNorm", False)]),
    "padded": (lambda m, x: m.b(F.pad(F.silu(m.group(m.a(x))), (0, 1, 0, 1))), [FUSED]),
    "viewed": (lambda m, x: m.group(m.a(x).flatten(2)).view(-1), [("GroupNorm", False)]),
    "instance": (lambda m, x: m.b(F.leaky_relu_(m.instance(m.a(x)), 0.3)), [("InstanceNorm", "leaky ReLU", True)]),
    "bare": (lambda m, x: m.b(F.instance_norm(m.a(x), eps=0.1)), [("InstanceNorm", True)]),
    "prelu": (lambda m, x: m.prelu(m.group(x)), [("GroupNorm", False)]),
    "reread": (reread, [("GroupNorm", True)]),
    "edited input": (edited_input, [("GroupNorm", "tanh", False)]),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_strides(device, name):
    body, expected = CASES[name]
    assert norms(check(written(body, device), images(2, WIDTH, 6, 5, device=device))) == expected


def test_a_channels_last_model_at_several_sizes(device):
    model = written(CASES["blocks"][0], device).to(memory_format=torch.channels_last)
    fast = accelerated(model)
    for shape in [(2, WIDTH, 6, 5), (3, WIDTH, 9, 4), (2, WIDTH, 7, 7), (2, WIDTH, 1, 1)]:
        check(model, images(*shape, device=device).contiguous(memory_format=torch.channels_last), fast=fast)


def test_a_norm_that_needs_a_gradient_stays_with_pytorch(device):
    model = written(CASES["blocks"][0], device)
    assert not norms(check(model, images(2, WIDTH, 6, 5, device=device, grad=True)))


def test_a_frozen_norm_before_a_trained_layer(device):
    model = written(lambda m, x: m.b(F.silu(m.group(m.a(x)))), device)
    model.b.requires_grad_()
    x = images(2, WIDTH, 6, 5, device=device)
    assert norms(check(model, x)) == [FUSED]
    with policy.taking_everything():
        losses = [(each, each(x).square().sum()) for each in (model, accelerated(model))]
    torch.testing.assert_close(*(torch.autograd.grad(loss, each.b.weight, create_graph=True) for each, loss in losses))


def test_running_statistics_stay_with_pytorch(device):
    model = nn.Sequential(conv(4, 4), nn.InstanceNorm2d(4, track_running_stats=True)).to(device).double()
    fast = accelerated(model.requires_grad_(False))
    assert not norms(check(model, images(2, 4, 6, 5, device=device), fast=fast))
    torch.testing.assert_close(fast[1].running_var, model[1].running_var)


def test_a_scaling_by_one_stays_where_the_user_could_tell(device):
    model = written(lambda m, x: (y := m.a(x), y / 1, x * 1), device)
    x = images(2, WIDTH, 6, 5, device=device)
    with policy.taking_everything():
        outputs = accelerated(model)(x)
    assert len({each.data_ptr() for each in (x, *outputs)}) == 4


@pytest.mark.parametrize("norm", [nn.GroupNorm(4, 16), nn.InstanceNorm2d(16, affine=True)], ids=["group", "instance"])
@pytest.mark.parametrize("last", [conv(16, 16), nn.Identity()], ids=["inside", "last"])
@torch.no_grad()
def test_under_autocast(device, norm, last):
    model = nn.Sequential(conv(3, 16), norm, nn.SiLU(), last).to(device)
    x = torch.randn(2, 3, 12, 12, device=device)
    with torch.autocast(device, torch.bfloat16), policy.taking_everything(), heard() as (steps, _):
        got, eager = accelerated(model)(x), model(x)
    assert (got.dtype, got.stride()) == (eager.dtype, eager.stride())
    assert (got - model(x)).norm() <= 1.2 * (eager - model(x)).norm()
    assert bool(norms(steps)) == (eager.dtype is torch.bfloat16)


def test_explain_names_the_norm(device):
    with policy.taking_everything():
        text = vk.explain(written(CASES["first"][0], device), images(2, WIDTH, 6, 5, device=device))
    assert "group + GroupNorm + SiLU" in text
    assert "kernel: norm, with SiLU fused" in text

"""Norms under `vk.accelerate`, and the idle operations around them."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, accelerated, check, conv, heard, images
from torch import nn

import vggkernels as vk
from vggkernels.compiler import policy
from vggkernels.ops.norm_pass import NormPass


def norms(steps):
    return [step.parts for step in steps if isinstance(step, NormPass) and step.norm]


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


def over_last(function, x, *arguments):
    return function(x.permute(0, 2, 3, 1), *arguments).movedim(-1, 1)


def gain(m):
    return m.group.weight[:, None, None]


def rms_of_rows(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) * weight


def centred_twice(x):
    mean = x.mean(1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-3)


def by_var_mean(x):
    variance, mean = torch.var_mean(x, dim=1, unbiased=False, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-3)


FUSED, GROUP, LAYER, RMS = ("GroupNorm", "SiLU"), ("GroupNorm",), ("LayerNorm",), ("RMS norm",)
CASES = {
    "blocks": (lambda m, x: m.d(block(m, block(m, m.a(x)))), [FUSED, FUSED]),
    "first": (lambda m, x: m.a(F.silu(m.group(x), inplace=True)), [FUSED]),
    "last": (lambda m, x: m.group(m.a(x)), [GROUP]),
    "padded": (lambda m, x: m.b(F.pad(F.silu(m.group(m.a(x))), (0, 1, 0, 1))), [FUSED]),
    "viewed": (lambda m, x: m.group(m.a(x).flatten(2)).view(-1), [GROUP]),
    "instance": (lambda m, x: m.b(F.leaky_relu_(m.instance(m.a(x)), 0.3)), [("InstanceNorm", "leaky ReLU")]),
    "bare": (lambda m, x: m.b(F.instance_norm(m.a(x), eps=0.1)), [("InstanceNorm",)]),
    "prelu": (lambda m, x: m.prelu(m.group(x)), [GROUP]),
    "reread": (reread, [GROUP]),
    "edited input": (edited_input, [("GroupNorm", "tanh")]),
    "residual": (lambda m, x: (m.group(m.a(x)) + x).relu(), [("GroupNorm", "residual", "ReLU")]),
    "time": (lambda m, x: F.silu(m.group(m.a(x) + x[:, :, :1, :1].exp())), [("shift", *FUSED)]),
    "modulated": (lambda m, x: F.silu(m.group(m.a(x)) * (1 + x[:, :, :1, :1]) + x[:, :, 1:2, :1]), [GROUP]),
    "by image": (
        lambda m, x: F.silu(F.group_norm(m.a(x), 2) * x[:, :, :1, :1] + x[:, :, 1:2, :1]),
        [("GroupNorm", "scale", "shift", "SiLU")],
    ),
    "permuted": (lambda m, x: m.b(over_last(F.layer_norm, m.a(x), [WIDTH], *m.group.parameters())), [LAYER]),
    "rms_norm": (lambda m, x: m.b(F.gelu(over_last(F.rms_norm, m.a(x), [WIDTH]))), [(*RMS, "GELU")]),
    "two dimensions": (lambda m, x: F.layer_norm(m.a(x), [6, 5]), []),
    "normalize": (lambda m, x: F.normalize(m.a(x)) * 2.0 * gain(m) + 0.0, [(*RMS, "×2", "scale")]),
    "normalize rows": (lambda m, x: F.normalize(m.a(x), dim=2), []),
    "pixel norm": (lambda m, x: (y := m.a(x)) / torch.sqrt(torch.mean(y**2, dim=1, keepdim=True) + 1e-3), [RMS]),
    "rsqrt": (lambda m, x: (1e-3 + ((y := m.a(x)) * y).sum(-3, keepdim=True)).rsqrt() * y, [RMS]),
    "rsqrt, last": (lambda m, x: over_last(rms_of_rows, m.a(x), m.group.weight), [(*RMS, "scale")]),
    "centred twice": (lambda m, x: gain(m) * centred_twice(m.a(x)) + gain(m), [(*LAYER, "scale", "shift")]),
    "var": (lambda m, x: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 1e-3).sqrt(), [LAYER]),
    "var_mean": (lambda m, x: by_var_mean(m.a(x)), [LAYER]),
    "var about another mean": (lambda m, x: x / (x.var(1, keepdim=True) + 1e-3).sqrt(), []),
    "statistics returned": (lambda m, x: (x * (r := x.square().mean(1, keepdim=True).rsqrt()), r), []),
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


@pytest.mark.parametrize("name", CASES)
def test_gradients(device, name):
    """A norm stays with PyTorch if its input is edited later."""
    body, expected = CASES[name]
    model, x = written(body, device).requires_grad_(), images(2, WIDTH, 6, 5, device=device, grad=name != "first")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone) if "edited" in name else nullcontext():
        steps = check(model, x)
    assert norms(steps) == ([] if "edited" in name else expected)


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


ROUND_TRIPS = {
    "nothing": (lambda m, x: m.b(m.a(x).float().type_as(x)), [("bias",), ()]),
    "norm": (lambda m, x: F.silu(F.normalize(x.float()).to(x.dtype) * gain(m)), [(*RMS, "scale", "SiLU")]),
    "rows": (lambda m, x: over_last(lambda y: rms_of_rows(y.float(), 2).half(), x), [(*RMS, "×2")]),
    "upsampling": (lambda m, x: m.b(F.interpolate(x.float(), scale_factor=2).type_as(x)), [("nearest ×2",)]),
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_a_round_trip_through_float32_costs_nothing(device, name):
    body, expected = ROUND_TRIPS[name]
    model, x = written(body, device).half(), images(2, WIDTH, 6, 5, device=device, dtype=torch.float16)
    with policy.taking_everything(), heard() as (steps, _):
        got, want = accelerated(model)(x), model(x)
    assert [step.parts for step in steps] == expected
    torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3, check_stride=True)


def test_explain_names_the_norm(device):
    with policy.taking_everything():
        text = vk.explain(written(CASES["first"][0], device), images(2, WIDTH, 6, 5, device=device))
    assert "group + GroupNorm + SiLU" in text
    assert "kernel: norm, with SiLU fused" in text

"""What lies between layers under `vk.accelerate`: terms, padding, resampling, permutes and linear layers on images."""

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, accelerated, check, heard, images, outputs_and_gradients, package, with_statistics
from stock import joined
from torch import nn

from vggkernels.compiler import policy

BIAS = ("bias",)


def frozen(m, x):
    norm = m.norms[0]
    scale = (norm.weight * (norm.running_var + 1e-3).rsqrt()).reshape(1, -1, 1, 1)
    return x * scale + (norm.bias.reshape(1, -1, 1, 1) - norm.running_mean.reshape(1, -1, 1, 1) * scale)


def excite(m, x):
    return x * m.c(x.mean((2, 3), keepdim=True)).sigmoid()


def mixer(m, x):
    rows = F.gelu(F.linear(m.a(x).permute(0, 2, 3, 1), m.b.weight[:, :, 0, 0], m.c.bias))
    return (m.d.bias * F.linear(rows, m.b.weight[:, :, 1, 1], m.a.bias)).permute(0, 3, 1, 2) + x


def by_frames(m, x):
    video = F.conv3d(x.unsqueeze(2).expand(-1, -1, 3, -1, -1), m.a.weight.unsqueeze(2), padding=(0, 1, 1))
    frames = m.b(video.permute(0, 2, 1, 3, 4).reshape(-1, WIDTH, 6, 5))
    return frames.view(2, 3, WIDTH, 6, 5).permute(0, 2, 1, 3, 4).relu()


def edited_reshape(m, x):
    y = m.a(x)
    y.reshape(2, WIDTH, -1).mul_(2)
    return m.b(y)


def causal(m, x):
    return F.conv1d(F.pad(F.elu(x.flatten(2)), (4, 0)), m.a.weight[:, :, 0], dilation=2)


CASES = {
    "BatchNorm first": (lambda m, x: m.b(m.norms[0](x).relu()), [("BatchNorm", "ReLU"), ()]),
    "frozen BatchNorm": (lambda m, x: frozen(m, m.a(x)).relu(), [("bias", "scale", "shift", "ReLU")]),
    "standardised": (
        lambda m, x: (x - m.a.bias.view(-1, 1, 1)) / m.c.bias.view(-1, 1, 1) + 1,
        [("shift", "scale", "shift")],
    ),
    "divided": (lambda m, x: m.a(x) / 4 - 0.5, [("bias", "×0.25", "shift")]),
    "gate": (lambda m, x: m.b(excite(m, m.a(x))), [BIAS, ("mean",), ("bias", "sigmoid"), ("scale",), ()]),
    "late residual": (lambda m, x: x + F.silu(m.a(x)), [("bias", "SiLU"), ("residual",)]),
    "zero padding": (lambda m, x: m.a(F.pad(x, (2, 0, 0, 3))), [("zero padding", "bias")]),
    "causal": (causal, [("zero padding",)]),
    "padding with ones": (lambda m, x: m.a(F.pad(x, (1, 1), value=1)), [("pad",), BIAS]),
    "cropping": (lambda m, x: m.a(F.pad(x, (1, -1))), [BIAS]),
    "reflection": (lambda m, x: m.b(F.pad(m.a(x), (1, 1, 1, 1), "reflect")), [BIAS, ("pad",), ()]),
    "pool": (lambda m, x: m.b(F.avg_pool2d(m.a(x), 2)), [BIAS, ("avg_pool2d",), ()]),
    "pool with indices": (lambda m, x: F.max_pool2d(m.a(x), 3, return_indices=True), [BIAS]),
    "pool without a batch": (lambda m, x: F.avg_pool2d(m.a(x)[0], 2), [BIAS]),
    "shuffle": (lambda m, x: F.pixel_shuffle(m.a(x), 2), [BIAS, ("pixel_shuffle",)]),
    "odd factor": (lambda m, x: m.b(F.interpolate(m.a(x), scale_factor=1.5)), [BIAS, ()]),
    "mixer": (mixer, [BIAS, ("bias", "GELU"), ("bias", "scale", "residual")]),
    "tokens": (lambda m, x: F.linear(m.a(x).flatten(2).transpose(1, 2), m.b.weight[:, :, 0, 0]), [BIAS, ()]),
    "frames": (by_frames, [(), (), ("ReLU",)]),
    "edited reshape": (edited_reshape, [BIAS, ()]),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_strides(device, name):
    body, expected = CASES[name]
    steps = check(Written(body).to(device).requires_grad_(False), images(2, WIDTH, 6, 5, device=device))
    assert [step.parts for step in steps] == expected


def test_a_gate_for_one_image_is_not_folded_before_it_exists(device):
    model = Written(lambda m, x: m.d(y := m.a(x)) * m.c(y.mean((2, 3), keepdim=True)).sigmoid() + 1)
    assert check(model.to(device).requires_grad_(False), images(1, WIDTH, 6, 5, device=device))


def test_a_batch_norm_subtracts_a_large_mean_first(device):
    norm, x = nn.BatchNorm2d(8).to(device).eval(), torch.randn(2, 8, 9, 9, device=device) + 1000
    norm.running_mean += 1000
    with torch.no_grad(), policy.taking_everything(), heard() as (steps, _):
        got = accelerated(norm)(x)
    assert steps
    torch.testing.assert_close(got, norm.double()(x.double()).float(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("library", "name", "parts"),
    [
        ("torchvision", "convnext_tiny", {"LayerNorm": 22, "GELU": 18, "residual": 18}),
        ("torchvision", "efficientnet_b0", {"adaptive_avg_pool2d": 17, "scale": 16, "residual": 9}),
        ("torchvision", "squeezenet1_1", {"concatenation": 8, "max_pool2d": 3}),
        ("timm", "convnext_atto", {"LayerNorm": 16, "GELU": 12, "residual": 12}),
        ("timm", "resnet10t", {"avg_pool2d": 3, "residual": 4}),
    ],
)
@torch.no_grad()
def test_real_classifiers(library, name, parts):
    models = package("torchvision").models
    model = models.get_model(name) if library == "torchvision" else pytest.importorskip("timm").create_model(name)
    model, x = with_statistics(model).eval(), torch.rand(1, 3, 64, 64)
    with policy.taking_everything(), heard() as (steps, _):
        got, want = accelerated(model)(x), model(x)
    assert {part: sum(part in step.parts for step in steps) for part in parts} == parts
    assert (got - want).norm() < 1e-5 * want.norm()


@pytest.mark.parametrize("name", CASES)
def test_gradients(device, name):
    model, x = Written(CASES[name][0]).to(device), images(2, WIDTH, 6, 5, device=device, grad=True)
    assert check(model, x)


def shared(body):
    """The first layer's output has a second reader, so that the layer cannot absorb what follows."""
    return lambda m, x: m.b(body(m, y := m.a(x), x[:, :, :1, :1].exp())) + y


BEFORE_A_LAYER = {
    ("BatchNorm", "ReLU"): lambda m, y, vector: m.norms[0](y).relu(),
    ("BatchNorm", "GELU"): lambda m, y, vector: F.gelu(m.norms[1](y)),
    ("×2", "tanh"): lambda m, y, vector: (2 * y).tanh(),
    ("scale",): lambda m, y, vector: y * vector,
    ("shift",): lambda m, y, vector: y - vector,
    ("shift", "ReLU"): lambda m, y, vector: (y - vector).relu(),
    ("scale", "shift", "SiLU"): lambda m, y, vector: F.silu(y * vector + vector.sqrt()),
    ("scale", "residual", "ReLU"): lambda m, y, vector: (y * m.d.bias.view(-1, 1, 1) + y.sin()).relu(),
}


@pytest.mark.parametrize("parts", BEFORE_A_LAYER, ids=" ".join)
def test_what_comes_before_a_layer_has_its_gradient(device, parts):
    model = Written(shared(BEFORE_A_LAYER[parts])).to(device)
    assert parts in [step.parts for step in check(model, images(2, WIDTH, 6, 5, device=device, grad=True))]


def test_an_activation_leaves_an_input_that_the_user_may_change(device):
    """PyTorch saves only the result of tanh."""
    model, found = Written(lambda m, x: m.a(x.tanh())).to(device), []
    leaf = images(2, WIDTH, 6, 5, device=device, grad=True)
    for each in (accelerated(model), model):
        with policy.taking_everything():
            output = each(x := leaf * 1)
        x.zero_()
        found.append(torch.autograd.grad(output.sum(), leaf))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("name", "parts"), [("convnext_tiny", {"LayerNorm": 22, "GELU": 18}), ("efficientnet_b0", {"scale": 16})]
)
def test_real_classifiers_have_their_gradients(name, parts):
    model = with_statistics(package("torchvision").models.get_model(name)).eval()
    x = torch.rand(2, 3, 64, 64)
    with policy.taking_everything(), heard() as (steps, _):
        got, want = (joined(outputs_and_gradients(each, [x])[1]) for each in (accelerated(model), model))
    assert all(sum(part in step.parts for step in steps) >= count for part, count in parts.items())
    assert (got - want).norm() < 1e-4 * want.norm()

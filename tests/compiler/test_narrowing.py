"""FP8 on request, and fp16 in place of TF32, where a norm bounds a layer's input."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from models import conv, heard
from oracle import ERROR_LIMITS, error
from torch import nn

import vggkernels as vk
from vggkernels.compiler import narrowing, policy
from vggkernels.compiler.narrow_step import NarrowStep

WIDTH = 32
FP8_ERROR = 0.05  # of one layer: both operands have three bits


@pytest.fixture(autouse=True)
def everywhere(monkeypatch):
    monkeypatch.setattr(narrowing, "_in_tf32", lambda step, _: step.layer.tf32)
    with policy.taking_everything(), torch.no_grad():
        yield


def normed(activation=None, groups=4, **options):
    model = nn.Sequential(nn.GroupNorm(groups, WIDTH), activation or nn.SiLU(), conv(WIDTH, WIDTH, **options))
    for parameter in model[0].parameters():
        nn.init.normal_(parameter)
    return model


def passing():
    """A last layer that changes nothing."""
    layer = nn.Conv2d(WIDTH, WIDTH, 1, bias=False)
    nn.init.dirac_(layer.weight)
    return layer


def pictures(device, dtype=torch.float32, side=12):
    return torch.randn(2, WIDTH, side, side, device=device).to(dtype)


def run(model, *inputs, **options):
    """The result, that in float64, and the narrow steps. The recorded call and its replay must agree with the first."""
    fast = vk.accelerate(copy.deepcopy(model), **options)
    with heard() as (steps, _):
        got = fast(*inputs)
    for _ in range(5):
        torch.testing.assert_close(fast(*inputs), got, rtol=0, atol=0, equal_nan=True)
    want = copy.deepcopy(model).double()(*(each.double() for each in inputs)).cpu()
    return got, want, [step for step in steps if isinstance(step, NarrowStep)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = normed(), normed()

    def forward(self, x):
        return self.second(self.first(x)) + x


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_fp8_between_norms_and_not_in_the_last_layer(device, dtype):
    model = nn.Sequential(conv(WIDTH, WIDTH), Block(), normed()).to(device, dtype)
    got, want, steps = run(model, pictures(device, dtype), precision="fp8")
    in_fp8 = [step.name for step in steps if step.dtype.bytes == 1]
    assert (in_fp8, got.dtype) == (["1.first.2", "1.second.2"], dtype)
    assert 5e-3 < error(got, want) < 1.5 * FP8_ERROR
    text = vk.explain(vk.accelerate(model.eval(), precision="fp8"), pictures(device, dtype))
    assert "In FP8:\n   1.first.2, 1.second.2" in text
    assert "Not in FP8: no norm bounds its input\n   0" in text
    assert "Not in FP8: it is the last layer\n   2.2" in text


def test_fp8_needs_a_request_and_no_gradients(device):
    model, x = nn.Sequential(normed(), passing()).to(device, torch.bfloat16), pictures(device, torch.bfloat16)
    assert not run(model, x)[2]
    with torch.enable_grad(), pytest.warns(UserWarning, match="is for inference"):
        assert not run(model, x, precision="fp8")[2]
    with pytest.raises(ValueError, match="precision must be None or 'fp8'"):
        vk.accelerate(model, precision="int8")


def test_fp8_follows_new_weights_other_sizes_and_copies(device):
    model = nn.Sequential(normed(), passing()).to(device)
    fast = pickle.loads(pickle.dumps(vk.accelerate(copy.deepcopy(model), precision="fp8")))
    for side in (8, 8, 8, 8, 11, 14):
        for ours, theirs in zip(fast[0].parameters(), model[0].parameters(), strict=True):
            ours.data.copy_(theirs.normal_(std=side**2))
        x = pictures(device, side=side)
        assert 5e-3 < error(fast(x), model(x).cpu()) < FP8_ERROR


def test_fp8_under_autocast(device):
    model, x = nn.Sequential(conv(WIDTH, WIDTH), normed(), passing()).to(device), pictures(device)
    with torch.autocast(device, torch.bfloat16):
        got, want, steps = run(model, x, precision="fp8")
    assert len(steps) == 1
    assert error(got, want) < FP8_ERROR


def test_fp8_never_clips_an_outlier(device):
    model, x = nn.Sequential(normed(groups=1), passing()).to(device), pictures(device, side=32)
    model[0][0].weight.fill_(1)
    x[0, 3, 5, 5] = 1e6
    got, want, _ = run(model, x, precision="fp8")
    assert error(got[0, :, 4:7, 4:7], want[0, :, 4:7, 4:7]) < FP8_ERROR


@pytest.mark.parametrize("activation", [nn.Sigmoid(), nn.LeakyReLU(3.0)], ids=str)
def test_an_activation_that_grows_bounds_nothing(activation):
    assert not run(nn.Sequential(normed(activation), passing()), pictures("cpu"), precision="fp8")[2]


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.causal, self.last = (
            nn.Parameter(torch.randn(WIDTH, 1, 1, 1)),
            nn.Conv3d(WIDTH, 16, 3),
            nn.Conv3d(16, 16, 1),
        )

    def forward(self, past, x):
        x = F.silu(F.normalize(x) * WIDTH**0.5 * self.gain)
        return self.last(self.causal(F.pad(torch.cat([past, x], 2), (1, 1, 1, 1))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_cached_frames_beyond_the_bound_are_not_clipped(device, dtype):
    model, x = Causal().to(device, dtype), torch.randn(2, WIDTH, 3, 6, 7, device=device).to(dtype)
    past = F.silu(F.normalize(x[:, :, :2]) * WIDTH**0.5 * model.gain)
    got, want, [step, *_] = run(model, past, x, precision="fp8")
    assert (step.normalises, step.guarded) == (False, True)
    assert 1e-2 < error(got, want) < FP8_ERROR
    assert error(*run(model, 1000 * past, x, precision="fp8")[:2]) < 1e-2


def tiny_image(model, x):
    model[0].bias.zero_()
    x[1] *= 1e-12


def tiny_channels(model, x):
    model[0].bias.zero_()
    x[:, :8] *= 1e-12
    model[2].weight[0, 8:] = 0


def far_apart_scales(model, x):
    scales = 10.0 ** torch.linspace(-20, 20, WIDTH, device=x.device)
    model[0].weight *= scales
    model[0].bias *= scales
    model[2].weight /= scales[:, None, None]


def far_apart_filters(model, x):
    model[2].weight *= 10.0 ** torch.linspace(-30, 30, WIDTH, device=x.device).view(-1, 1, 1, 1)


def outlier_input(model, x):
    model[0].bias.zero_()
    x[0, 0, 0, 0] = 1e15


def outlier_weight(model, x):
    model[2].weight[:, 0, 0, 0] = 1e20  # the first row meets it only in the padding


def huge_gain(model, x):
    model[0].weight[0], model[0].bias[0] = 1e-3, -1e30  # ReLU shuts that channel


@pytest.mark.parametrize(
    "prepare",
    [None, tiny_image, tiny_channels, far_apart_scales, far_apart_filters, outlier_input, outlier_weight, huge_gain],
)
def test_fp16_has_the_range_of_tf32(device, prepare):
    """Each image, channel and row counts on its own."""
    model, x = normed(nn.ReLU(), bias=False).to(device), pictures(device)
    if prepare:
        prepare(model, x)
    got, want, [step] = run(model, x)
    assert step.dtype.name == "float16"
    misses = (got.cpu() - want).norm(dim=3) / want.norm(dim=3)
    assert misses.max() < 4 * ERROR_LIMITS["tf32"]
    assert misses.median() < ERROR_LIMITS["tf32"]


def test_ordinary_values_raise_no_guard():
    """The host would compute them in full precision otherwise."""
    assert error(*run(normed(), pictures("cpu"))[:2]) > 1e-4


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_stays_in_its_image_or_filter(device, value):
    model, x = normed().to(device), pictures(device)
    x[0, 0, 0, 0] = model[2].weight[3, 0, 1, 1] = value
    got, want, _ = run(model, x)
    assert torch.equal(got.isfinite().cpu(), want.isfinite())


def test_full_fp32_stays(device, precision):
    assert bool(run(normed().to(device), pictures(device))[2]) == (precision == "tf32")


@pytest.mark.hopper
@pytest.mark.parametrize("scale", [1, 1e-12])
def test_a_raised_guard_voids_the_moments(scale):
    model = nn.Sequential(normed(bias=False), nn.GroupNorm(4, WIDTH, eps=1e-30)).cuda()
    model[0][0].bias.zero_()
    x = pictures("cuda", side=512) * scale
    got, want, [step] = run(model, x)
    assert step.leaves_moments
    assert "the next norm's moments" in vk.explain(model.eval(), x)
    assert error(got, want) < ERROR_LIMITS["tf32"]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dtype", "options", "limit"), [(torch.float32, {}, 1e-3), (torch.bfloat16, {"precision": "fp8"}, 0.08)]
)
def test_large_blocks_with_residuals_and_moments(dtype, options, limit):
    model = nn.Sequential(conv(WIDTH, WIDTH), Block(), Block(), normed()).to("cuda", dtype)
    got, want, steps = run(model, pictures("cuda", dtype, side=500), **options)
    assert len(steps) >= 4
    assert error(got, want) < limit

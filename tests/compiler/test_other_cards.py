"""On a card without Hopper's kernels, our passes run around cuDNN's convolutions."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import Perceptual, UNet, Written, accelerated, check, images, small_vgg, with_statistics
from test_random_graphs import differentiable, random_graph
from torch import nn

import vggkernels as vk
from vggkernels.compiler import policy
from vggkernels.compiler.layer_patterns import CACHED_FRAMES
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.ops import vendor


@pytest.fixture
def by_cudnn(monkeypatch):
    """Every convolution is given to PyTorch's, on any device."""
    usual = policy.objections

    def objections(graph, matches, effects):
        for match in matches:
            if isinstance(step := match.step, LayerStep) and step.layer.rank and CACHED_FRAMES not in step.parts:
                match.step = replace(step, layer=step.layer._replace(plan=vendor.PLAN))
        return usual(graph, matches, effects)

    monkeypatch.setattr(policy, "objections", objections)


def check_by_cudnn(model, *inputs):
    layers = [step for step in check(model, *inputs) if isinstance(step, LayerStep)]
    assert {step.layer.plan for step in layers} == {vendor.PLAN}


@pytest.mark.usefixtures("by_cudnn")
@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(seed, device):
    model, draw = random_graph(seed, 4, 8, torch.float64, device)
    with differentiable(model, inputs := draw()):
        assert check(model, *inputs)


@pytest.mark.usefixtures("by_cudnn")
def test_pools_masks_and_skips(device):
    x = images(2, 3, 12, 8, grad=True, device=device)
    check_by_cudnn(with_statistics(UNet()).to(device, torch.float64).eval(), x)
    check_by_cudnn(Perceptual(small_vgg(), (2, 4, 7)).to(device, torch.float64), x, x.detach().flip(0))


@pytest.mark.usefixtures("by_cudnn")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_uneven_padding_and_transposed_layers_of_any_rank(rank, device):
    forward, transposed = (getattr(nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose"))
    model = Written(lambda m, x: m.z(m.y(F.pad(m.x(x).relu(), (0, 1) * rank))))
    model.x, model.y = forward(4, 4, 2, padding="same"), forward(4, 4, 3, stride=2, groups=2)
    model.z = transposed(4, 2, 3, stride=2, padding=1, output_padding=1)
    check_by_cudnn(model.to(device, torch.float64), images(2, 4, *[6] * rank, grad=True, device=device))


@pytest.mark.usefixtures("by_cudnn")
def test_a_replay_survives_switching_cudnn_off(device):
    model, x = (
        small_vgg().to(device, torch.float64, memory_format=torch.channels_last),
        images(2, 3, 8, 8, device=device),
    )
    fast = accelerated(model)
    check(model, x, fast=fast)
    with (
        torch.backends.cudnn.flags(enabled=False),
        torch.backends.mkldnn.flags(enabled=False),
        policy.taking_everything(),
    ):
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.usefixtures("by_cudnn")
def test_explain_says_whose_convolution_it_is():
    with policy.taking_everything():
        text = vk.explain(small_vgg().eval(), torch.randn(1, 3, 8, 8))
    assert text.startswith("Our kernels ran 0 of 4 captured layers, with 0% of their arithmetic.")
    assert "On cuDNN's convolution, with our epilogue and in our layout:\n   0, 2, 5, 7" in text


WITHOUT_HOPPER = """
import torch, vggkernels as vk
from torch import nn
def block(): return nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 128, 3, padding=1)
model = nn.Sequential(nn.Conv2d(3, 128, 3), *block(), *block(), nn.GroupNorm(32, 128)).cuda().half().eval()
x = torch.randn(1, 3, 512, 512).cuda().half()
with torch.no_grad():
    want = model(x)
    assert (vk.accelerate(model)(x) - want).float().norm() < 3e-3 * want.float().norm()
print(vk.explain(model, x))
"""


@pytest.mark.gpu
def test_by_default_norms_are_ours_and_wide_layers_cudnns():
    text = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_HOPPER], env=os.environ | {"VGGKERNELS_HOPPER": "0"}, text=True
    )
    assert "kernel: norm, with SiLU fused" in text
    assert "in our layout:\n   3, 6" in text

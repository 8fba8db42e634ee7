"""A causal 3-D layer reads its cached frames where they lie."""

import pytest
import torch
import torch.nn.functional as F
from models import accelerated, check, heard, images
from oracle import assert_same, integers
from torch import nn

from vggkernels import runtime
from vggkernels.compiler import policy
from vggkernels.ops.passes import JoinPass

WIDTH = 8


class Causal(nn.Module):
    def __init__(self, between=lambda past, x: None, width=WIDTH, **options):
        super().__init__()
        self.first, self.causal = nn.Conv3d(width, width, 1), nn.Conv3d(width, width, 3, **options)
        self.between = between
        self.double().requires_grad_(False)

    def forward(self, past, video):
        x = self.first(video).relu()
        joined = torch.cat([past, x], 2)
        self.between(past, x)
        return self.causal(F.pad(joined, (1, 1, 1, 1, 2 - past.shape[2], 0))).relu()


def clips(past, frames, device="cpu", **options):
    return [images(2, WIDTH, count, 4, 5, device=device, **options) for count in (past, frames)]


def reads_in_place(steps):
    cached = any("cached frames" in step.parts for step in steps)
    assert cached != any(isinstance(step, JoinPass) for step in steps)
    return cached


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=["NCDHW", "NDHWC"])
@pytest.mark.parametrize(("past", "frames", "options"), [(2, 4, {}), (1, 1, {}), (2, 3, {"stride": (2, 1, 2)})])
def test_nothing_is_concatenated(device, layout, past, frames, options):
    inputs = [each.to(memory_format=layout) for each in clips(past, frames, device)]
    assert reads_in_place(check(Causal(**options).to(device, memory_format=layout), *inputs))


def test_the_lengths_may_change_and_the_images_must_agree():
    model = Causal()
    fast = accelerated(model)
    for counts in [(2, 4), (2, 3), (1, 5), (2, 2)]:
        check(model, *clips(*counts), fast=fast)
    with policy.taking_everything(), pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fast(images(2, WIDTH, 2, 3, 5), images(2, WIDTH, 4, 4, 5))


def test_a_part_that_changes_after_the_concatenation_is_copied():
    assert not reads_in_place(check(Causal(lambda past, x: x[:, :1].zero_()), *clips(2, 3)))


def test_gradients_reach_both_parts():
    assert not reads_in_place(check(Causal(), *clips(2, 3, grad=True)))


@pytest.mark.hopper
@pytest.mark.parametrize("past", [1, 2])
def test_the_tiled_kernel_reads_them(precision, dtype, past):
    model = Causal(width=72).to("cuda", dtype)
    for parameter in model.parameters():
        parameter.copy_(integers(parameter.shape, dtype, "cuda").sign())
    whole = integers((2, 72, 7, 13, 20), dtype, "cuda").sign().to(memory_format=torch.channels_last_3d)
    inputs = whole[:, :, :past], whole[:, :, 3:]
    with policy.taking_everything(), heard() as (steps, _), runtime.recording() as plans:
        got = accelerated(model)(*inputs)
    assert reads_in_place(steps)
    assert plans[-1].kernel == ("direct" if precision == "fp32" else "tiled")
    assert_same(got, model.cpu().double()(*(each.cpu().double() for each in inputs)))

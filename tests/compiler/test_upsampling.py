"""A 3×3 layer absorbs the nearest upsampling before it, and no other."""

import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, accelerated, check, conv, heard, images
from torch import nn

from vggkernels.compiler import policy, upsampling


def up(x, factor=2, **options):
    return F.interpolate(x, scale_factor=factor, **options)


def absorbed(steps):
    return any(upsampling.PART in step.parts for step in steps)


def edited(which):
    def body(m, x):
        small = m.a(x)
        large = up(small)
        (small, large)[which].view(-1)[:7].zero_()
        return m.b(large)

    return body


CASES = {
    "inside": (lambda m, x: m.c(F.leaky_relu(m.norms[0](m.b(up(m.a(x).relu()))), 0.2)), True),
    "exact": (lambda m, x: m.a(up(x, (2.0, 2.0), mode="nearest-exact")), True),
    "residual and pool": (lambda m, x: F.max_pool2d((m.a(up(x)) + up(x)).relu(), 2), True),
    "same": (lambda m, x: F.conv2d(up(x), m.a.weight, padding="same"), True),
    "one pixel": (lambda m, x: m.a(up(x[:, :, :1, :1])), True),
    "bilinear": (lambda m, x: m.a(up(x, mode="bilinear")), False),
    "threefold": (lambda m, x: m.a(up(x, (2, 3))), False),
    "unpadded": (lambda m, x: F.conv2d(up(x), m.a.weight), False),
    "strided": (lambda m, x: F.conv2d(up(x), m.a.weight, stride=2, padding=1), False),
    "grouped": (lambda m, x: F.conv2d(up(x), m.a.weight[:, :2], padding=1, groups=2), False),
    "computed filter": (lambda m, x: F.conv2d(up(x), m.a(x[:, :, :3]), padding=1), False),
    "reread": (lambda m, x: m.a(large := up(x)) + large, False),
    "small edited": (edited(0), False),
    "large edited": (edited(1), False),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_strides(device, name, layout):
    body, expected = CASES[name]
    layout = torch.contiguous_format if "edited" in name else layout
    model = Written(body).to(device, memory_format=layout).requires_grad_(False)
    assert absorbed(check(model, images(2, WIDTH, 5, 3, device=device).to(memory_format=layout))) == expected


@pytest.mark.parametrize("name", ["inside", "exact"])
def test_gradients(device, name):
    """An input of the graph stays out of it: the user may change that before the backward pass."""
    steps = check(Written(CASES[name][0]).to(device), images(2, WIDTH, 5, 3, device=device, grad=True))
    assert absorbed(steps) == (name == "inside")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_the_summed_taps_round_about_as_much_as_pytorch_does(device, dtype, autocast):
    """The reference has the weights before they were rounded, as a model that was trained in float32 has."""
    model = nn.Sequential(conv(8, 64), nn.Upsample(scale_factor=2), conv(64, 64)).to(device)
    x = torch.randn(2, 8, 9, 11, device=device)
    exact = model.double()(x.double())
    model, x = (each.to(torch.float32 if autocast else dtype) for each in (model, x))
    with torch.autocast(device, dtype, autocast), policy.taking_everything(), heard() as (steps, _):
        got, eager = accelerated(model)(x), model(x)
    assert absorbed(steps)
    assert got.dtype == eager.dtype
    assert (got - exact).norm() <= 1.2 * (eager - exact).norm()

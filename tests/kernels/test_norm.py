"""The GroupNorm kernels against float64, on the host and on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from vggkernels.ops.activations import ACTIVATIONS, activated
from vggkernels.ops.norm import NormStep

EPSILON, SLOPE = 1e-6, 0.2
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [
    ((2, 32, 5, 7), 4),
    ((1, 96, 61, 47), 32),  # a group ends inside a vector, and the last chunk is ragged
    ((3, 8, 1001), 8),
    ((2, 24, 3, 9, 11), 1),
    ((1, 2568, 2, 3), 3),  # more channels than a block has threads for
    ((700, 16, 1, 2), 2),
]


def innermost(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def ours(x, groups, scale=None, bias=None, activation=None, channels_last=True):
    return NormStep("", (), groups, EPSILON, activation, SLOPE, channels_last).run((x, scale, bias))[0]


def check(x, groups, scale=None, bias=None, activation=None, channels_last=True):
    """We may err as much as twice PyTorch's own error, or as one rounding of the largest result."""

    def pytorchs(dtype):
        vectors = (None if each is None else each.to(dtype) for each in (scale, bias))
        return activated(activation, F.group_norm(x.to(dtype).contiguous(), groups, *vectors, EPSILON), SLOPE)

    got, want = ours(x, groups, scale, bias, activation, channels_last), pytorchs(torch.float64)
    assert got.dtype == x.dtype
    assert (got.movedim(1, -1) if channels_last else got).is_contiguous()
    rounding = max(torch.finfo(x.dtype).eps * (1 if x.element_size() == 2 else 3), 1e-11) * want.abs().max()
    assert (got - want).abs().max() <= max(2 * (pytorchs(x.dtype) - want).abs().max(), rounding)
    return got


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "groups"), SHAPES, ids=str)
def test_shapes(device, dtype, shape, groups):
    x = innermost(
        (torch.randn(shape, device=device) + torch.rand(shape[1], *[1] * (len(shape) - 2), device=device)).to(dtype)
    )
    scale, bias = torch.randn(2, shape[1], device=device, dtype=dtype)
    assert torch.equal(check(x, groups, scale, bias, "silu"), ours(x, groups, scale, bias, "silu"))


@pytest.mark.parametrize("activation", [None, *(name for name in ACTIVATIONS if name != "prelu")])
def test_activations(device, activation):
    check(
        innermost(torch.randn(2, 16, 9, 9, device=device)), 4, torch.full((16,), 3.0, device=device), None, activation
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_any_view_and_either_layout(device, channels_last):
    whole, vectors = torch.randn(2, 32, 6, 10, device=device).half(), torch.randn(16, 2, device=device)
    unaligned = whole.flatten()[1:961].view(2, 6, 5, 16).movedim(-1, 1)
    for x in (whole[:, :16], innermost(whole)[:, 8:24], whole[:1, :16].expand(3, -1, -1, -1), unaligned):
        check(x, 4, *vectors.unbind(1), "relu", channels_last)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_a_mean_of_a_thousand_deviations(device, dtype):
    check(innermost((torch.randn(1, 32, 150, 150, device=device) + 1000).to(dtype)), 4)


def test_an_outlier_in_the_first_pixel(device):
    x = innermost(torch.randn(1, 32, 150, 150, device=device))
    x[:, :, 0, 0] = 300
    check(x, 4)


def test_a_constant_image_gives_the_bias(device):
    x, bias = innermost(torch.full((2, 16, 33, 33), 1234.567, device=device)), torch.randn(16, device=device)
    assert torch.equal(ours(x, 4, None, bias), bias.view(16, 1, 1).expand_as(x))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("pixel", [0, 8])
def test_a_bad_value_stays_in_its_image_and_group(device, value, pixel):
    x = innermost(torch.randn(2, 24, 9, 9, device=device).half())
    x[1, 6, pixel, pixel] = value
    spoilt = torch.zeros_like(x, dtype=torch.bool)
    spoilt[1, 6:9] = True
    assert torch.equal(ours(x, 8, activation="relu").isnan(), spoilt)


@pytest.mark.gpu
def test_more_than_2_to_the_31_values_in_a_group():
    tile = torch.randn(1, 64, 4096, 128, device="cuda", dtype=torch.bfloat16)
    got = ours(tile.repeat(1, 65, 1, 1).movedim(-1, 1), 1).movedim(1, -1)
    want = F.group_norm(tile.movedim(-1, 1).float(), 1, eps=EPSILON).movedim(1, -1)
    for part in (got[:, :64], got[:, -64:]):
        torch.testing.assert_close(part.float(), want, rtol=2**-8, atol=1e-5)

"""The norms' kernels against float64, on the host and on a GPU."""

import pytest
import torch
import torch.nn.functional as F

import vggkernels as vk
from vggkernels.ops.activations import ACTIVATIONS, activated
from vggkernels.ops.norm_pass import NormPass
from vggkernels.planner.simt.norm import OverChannels, OverGroups

EPSILON, SLOPE = 1e-6, 0.2
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [
    ((2, 32, 5, 7), 4),
    ((1, 96, 61, 47), 32),  # a group ends inside a vector, and the last chunk is ragged
    ((3, 8, 1001), 8),
    ((2, 24, 3, 9, 11), 1),
    ((1, 2568, 2, 3), 3),  # more channels than a block has threads for
    ((700, 16, 1, 2), 2),
    ((2, 15, 6, 7), 5),  # no whole vectors
]


def innermost(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def ours(x, groups, scale=None, bias=None, activation=None, channels_last=True):
    out = innermost(torch.empty_like(x)) if channels_last else x.new_empty(x.shape)
    slope = SLOPE if activation == "leaky_relu" else None
    return vk.group_norm(x, groups, scale, bias, EPSILON, activation=activation, slope=slope, out=out)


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


def check_pass(step, *operands):
    """Against the pass's own definition in float64, to one rounding of the largest result or a few of float32."""
    [got], dtype = step.run([*operands, None]), operands[0].dtype
    [want] = step.reference([*(None if each is None else each.double() for each in operands), None])
    assert (got - want).abs().max() <= max(
        torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 4), 1e-11
    ) * want.abs().max()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", [None, OverGroups(4, EPSILON)], ids=["no norm", "groups"])
@pytest.mark.parametrize("channels", [12, 40])
def test_vectors_for_each_image_and_a_residual(device, dtype, norm, channels):
    x, residual = (
        innermost(torch.randn(3, 2 * channels, 9, 7, device=device).to(dtype))[:, :channels] for _ in range(2)
    )
    shift, scale, bias = torch.randn(3, 3, channels, 1, 1, device=device).to(dtype)
    step = NormPass("", (), norm, "silu", (0.7, -1.0, 0.0))
    check_pass(step, x, shift, scale, bias, residual)
    check_pass(step, x, shift[0], scale[:1], bias[0, :, 0, 0], residual.contiguous())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [2, 8, 24, 96, 101, 128, 768, 776, 4096])
@pytest.mark.parametrize("kind", ["layer", "rms", "unit"])
def test_over_channels(device, dtype, channels, kind):
    norm = OverChannels(False, 1, 0.0, 1e-12) if kind == "unit" else OverChannels(kind == "layer", channels, 0.01)
    x, residual = (innermost(torch.randn(3, channels, 5, 7, device=device).to(dtype)) for _ in range(2))
    x[0, :, 0, 0] = 0
    scale, bias = torch.randn(2, channels, device=device).to(dtype)
    check_pass(NormPass("", (), norm, "gelu", (1.5, 1.0, 0.0)), x, None, scale, bias, residual)
    check_pass(NormPass("", (), norm), x[:, :, 1:], None, None, None, None)


def test_a_layer_norm_with_a_mean_of_a_thousand_deviations(device):
    x = innermost(torch.randn(2, 96, 33, 40, device=device) + 1000)
    check_pass(NormPass("", (), OverChannels(True, 96, EPSILON)), x, None, None, None, None)


def test_a_bad_value_stays_in_its_pixel(device):
    x = torch.randn(50, 96, device=device).half()
    x[17, 5] = torch.nan
    assert torch.equal(vk.layer_norm(x, [96]).isnan(), (torch.arange(50, device=device) == 17)[:, None].expand_as(x))


@pytest.mark.gpu
def test_more_than_2_to_the_31_values_in_a_group():
    tile = torch.randn(1, 64, 4096, 128, device="cuda", dtype=torch.bfloat16)
    got = ours(tile.repeat(1, 65, 1, 1).movedim(-1, 1), 1).movedim(1, -1)
    want = F.group_norm(tile.movedim(-1, 1).float(), 1, eps=EPSILON).movedim(1, -1)
    for part in (got[:, :64], got[:, -64:]):
        torch.testing.assert_close(part.float(), want, rtol=2**-8, atol=1e-5)

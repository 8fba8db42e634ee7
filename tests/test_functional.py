"""vk.conv2d and vk.linear take what torch.nn.functional takes, and answer in its shapes and layouts."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, assert_same, check_every_kernel, check_exact, float64, integers, layer, ours

import vggkernels as vk


def real_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("activation", "pool"), [(None, None), ("relu", None), (None, 2), ("relu", 2)])
def test_epilogues(device, dtype, layout, activation, pool):
    check_every_kernel(*layer((2, 72, 9, 11), 24, dtype, device, layout), padding=1, activation=activation, pool=pool)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("taps", [(3, 3), (2, 4), (1, 1)])
@pytest.mark.parametrize("padding", ["same", "valid", [1, 2], (1,)])
def test_ways_to_write_padding(device, taps, padding):
    check_exact(integers((2, 8, 7, 9), device=device), integers((8, 8, *taps), device=device), padding=padding)


def test_arguments_come_in_pytorchs_order(device):
    x, w, b = (integers(shape, device=device) for shape in ((1, 4, 12, 12), (6, 2, 3, 3), (6,)))
    assert_same(
        vk.conv2d(x, w, b, [2, 1], 3, (1, 2), 2), float64(x, w, b, stride=(2, 1), padding=3, dilation=(1, 2), groups=2)
    )


@pytest.mark.parametrize("channels_innermost", [False, True])
def test_unbatched_image(device, dtype, channels_innermost):
    x, w, b = layer((1, 8, 6, 5), 8, dtype, device)
    image = x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1) if channels_innermost else x[0]
    check_exact(image, w, b, padding=1)
    assert ours(image, w, b).stride() == F.conv2d(image, w, b).stride()


@pytest.mark.parametrize("element", [torch.float16, torch.float32, torch.float64])
def test_output_layout_is_pytorchs_even_where_layouts_are_ambiguous(device, element):
    shapes = itertools.product((1, 2), (1, 8), ((1, 1), (1, 5), (4, 5)), (1, 3), LAYOUTS, LAYOUTS)
    for batch, channels, image, taps, input_layout, weight_layout in shapes:
        x = integers((batch, channels, *image), element, device, input_layout)
        w = integers((8, channels, taps, taps), element, device, weight_layout)
        check_exact(x, w, padding=1)
        assert real_strides(ours(x, w, padding=1)) == real_strides(F.conv2d(x, w, padding=1)), (x.stride(), w.stride())


@pytest.mark.parametrize("leading", [(), (1,), (5,), (2, 3), (2, 1, 3), (0,), (2, 0)])
def test_linear_keeps_leading_dimensions(device, dtype, leading):
    _, w, b = layer((1, 40), 24, dtype, device)
    x = integers((*leading, 40), dtype, device)
    check_exact(x, w, b, activation="relu")
    assert ours(x, w, b).is_contiguous()


def test_linear_takes_a_vector_weight_and_a_scalar_bias(device, dtype):
    x, w, b = layer((5, 40), 24, dtype, device)
    check_exact(x, w[0])
    check_exact(x[0], w[0])
    check_exact(x, w, b[3])


def test_linear_without_features_is_its_bias(device):
    check_exact(*layer((3, 0), 5, device=device))


def test_empty_batch(device, dtype):
    result = ours(*layer((0, 8, 6, 6), 16, dtype, device), padding=1, pool=2)
    assert (result.shape, result.dtype, result.device.type) == ((0, 16, 3, 3), dtype, device)


def test_parameters_work_without_gradients(device):
    x, w, b = layer((1, 8, 4, 4), 8, device=device)
    w = torch.nn.Parameter(w)
    assert vk.conv2d(x, w, b).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            check_exact(x, w, b)
            assert not vk.conv2d(x, w, b).requires_grad


BAD_CONVOLUTIONS = [
    ({"input": [1.0]}, TypeError, "input must be a tensor"),
    ({"input": torch.ones(4, 4)}, ValueError, "input must have 4 dimensions"),
    ({"input": torch.ones(1, 5, 6, 6)}, ValueError, "input has 5 channels"),
    ({"input": torch.ones(1, 4, 2, 6)}, ValueError, "smaller than weight's 3×3"),
    ({"input": torch.ones(1, 4, 0, 6), "padding": 2}, ValueError, "at least one pixel"),
    ({"input": torch.ones(1, 4, 6, 6).bool()}, TypeError, "input must be float16"),
    ({"input": torch.ones(1, 4, 6, 6).to_sparse()}, TypeError, "input must be a plain dense"),
    ({"input": torch.ones(1, 4, 6, 6, dtype=torch.cfloat).conj().imag}, TypeError, "input must be a plain dense"),
    ({"weight": torch.ones(6, 4, 3, 3, device="meta")}, ValueError, "weight is on meta"),
    ({"weight": torch.ones(6, 4, 3)}, ValueError, "weight must have 4 dimensions"),
    ({"weight": torch.ones(0, 4, 3, 3)}, ValueError, "weight must not be empty"),
    ({"weight": torch.ones(6, 4, 3, 3).half()}, TypeError, "weight is torch.float16"),
    ({"bias": torch.ones(5)}, ValueError, r"bias must have shape \(6,\)"),
    ({"bias": torch.ones(6).double()}, TypeError, "bias is torch.float64"),
    ({"stride": 0}, ValueError, "stride must be between 1"),
    ({"stride": 1.5}, TypeError, "stride takes integers"),
    ({"dilation": {1}}, TypeError, "dilation takes integers"),
    ({"padding": [[1], [1]]}, TypeError, "padding takes integers"),
    ({"stride": (1, 1, 1)}, ValueError, "stride must be one integer or two"),
    ({"padding": -1}, ValueError, "padding must be between 0"),
    ({"padding": "full"}, ValueError, "padding must be 'same', 'valid'"),
    ({"padding": "same", "stride": 2}, ValueError, "needs stride 1"),
    ({"dilation": 2**31}, ValueError, "dilation must be between"),
    ({"groups": 4}, ValueError, "groups=4 does not divide"),
    ({"activation": "gelu"}, ValueError, "activation must be None or 'relu'"),
    ({"pool": 3}, ValueError, "pool must be None or 2"),
    ({"pool": 2, "stride": 4}, ValueError, "pool=2 does not fit"),
]


@pytest.mark.parametrize(("change", "kind", "message"), BAD_CONVOLUTIONS)
def test_bad_convolution_names_the_argument_and_the_next_call_works(change, kind, message):
    good = dict(zip(("input", "weight", "bias"), layer((1, 4, 6, 6), 6), strict=True))
    check_exact(*good.values())
    with pytest.raises(kind, match=message):
        vk.conv2d(**good | change)
    check_exact(*good.values())


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((), (4, 1)), "input must have at least 1 dimension"),
        (((2, 5), (4, 6)), "input has 5 features"),
        (((2, 5), (1, 4, 5)), "weight must have 1 or 2 dimensions"),
        (((2, 5), (4, 5), (5,)), r"bias must have shape \(4,\)"),
    ],
)
def test_bad_linear_names_the_argument(shapes, message):
    with pytest.raises(ValueError, match=message):
        vk.linear(*map(torch.ones, shapes))


@pytest.mark.gpu
def test_devices_must_agree():
    x, w, b = layer((2, 8), 8, device="cuda")
    with pytest.raises(ValueError, match="bias is on cpu"):
        vk.linear(x, w, b.cpu())
    check_exact(x, w, b)

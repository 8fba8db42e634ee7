"""Our functions take what torch.nn.functional takes, and answer in its shapes and layouts."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, assert_same, check_every_kernel, check_exact, float64, integers, layer, ours
from reference import SMALL, Call, channels_last, check_both_ways, leaves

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


def random_call(rng):
    """About one in five is not a valid call."""
    rank, transposed, groups = rng.randint(1, 3), rng.random() < 0.5, rng.choice([1, 1, 2, 3])
    inputs, outputs = rng.randint(1, 3), rng.randint(1, 3)

    def axes(least, most):
        return tuple(rng.randint(least, most) for _ in range(rank))

    options = {"stride": axes(1, 3), "padding": axes(0, 2), "dilation": axes(1, 2), "groups": groups}
    if transposed:
        options["output_padding"] = axes(0, 1)
    elif rng.random() < 0.25:
        options |= {"padding": rng.choice(["same", "valid"]), "stride": 1}
    weight = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    name = f"conv{'_transpose' * transposed}{rank}d"
    return Call(name, (rng.randint(1, 2), inputs * groups, *axes(1, 6)), (*weight, *axes(1, 4)), options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_random_geometry_runs_or_raises_as_in_pytorch(device):
    rng, valid = random.Random(0), 0
    for _ in range(300):
        call = random_call(rng)
        bare = {"input": torch.ones(call.input).double(), "weight": torch.ones(call.weight).double()}
        try:
            empty = not call.theirs(bare)[0].numel()
        except RuntimeError:
            empty = True
        if empty:
            with pytest.raises(ValueError, match=r"smaller than|leaves an output"):
                call.ours(bare)
        else:
            check_both_ways(call, call.tensors(torch.float32, device, rng.choice(list(LAYOUTS))))
            valid += 1
    assert 150 < valid < 280


@pytest.mark.gpu
@pytest.mark.parametrize("call", SMALL[1:], ids=str)
def test_output_layout_is_pytorchs_in_every_rank(call):
    """On the CPU, PyTorch's own layout depends on which of its backends runs."""
    for element, *arranged in itertools.product((torch.half, torch.double), *[(torch.clone, channels_last)] * 2):
        tensors = call.tensors(element, "cuda")
        input, weight = (arrange(tensors[name]) for arrange, name in zip(arranged, tensors, strict=False))
        got, want = (getattr(library, call.name)(input, weight, **call.options) for library in (vk, F))
        assert real_strides(got) == real_strides(want), (element, input.stride(), weight.stride())


def test_flip_is_a_true_convolution(device):
    first, second = (torch.tensor([[each]], dtype=torch.float32, device=device) for each in ([1, 2, 3], [4, 5]))
    assert vk.conv1d(first, second, padding=1, flip=True).tolist() == [[[4, 13, 22, 15]]]  # a product of polynomials


@pytest.mark.parametrize("element", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_around(device, element):
    limits = torch.iinfo(element)
    x, w, b = (torch.randint(limits.min, limits.max, shape, dtype=element) for shape in ((3, 50), (4, 50), (4,)))
    assert torch.equal(vk.linear(x.to(device), w.to(device), b.to(device)).cpu(), F.linear(x, w, b))


def test_integer_sums_that_could_round_are_refused():
    with pytest.raises(ValueError, match="stay exact"):
        vk.linear(*[torch.ones(1, 1, dtype=torch.int8).expand(1, 2**21)] * 2)


def test_conjugated_complex_operands(device):
    x, w, b = (torch.randn(shape, dtype=torch.cdouble, device=device).conj() for shape in ((2, 3, 9), (4, 3, 2), (4,)))
    torch.testing.assert_close(vk.conv1d(x, w, b), F.conv1d(*(each.resolve_conj() for each in (x, w, b))))


@pytest.mark.parametrize("operand", range(3))
def test_lazily_negated_operands(device, operand):
    operands = [torch.complex(each, each).imag for each in layer((1, 4, 6, 6), 6, device=device)]
    check_exact(*operands)
    operands[operand] = operands[operand]._neg_view()
    check_exact(*operands)


BAD_CONVOLUTIONS = [
    ({"input": [1.0]}, TypeError, "input must be a tensor"),
    ({"input": torch.ones(4, 4)}, ValueError, "input must have 4 dimensions"),
    ({"input": torch.ones(1, 5, 6, 6)}, ValueError, "input has 5 channels"),
    ({"input": torch.ones(1, 4, 2, 6)}, ValueError, "smaller than weight's 3×3"),
    ({"input": torch.ones(1, 4, 0, 6), "padding": 2}, ValueError, "at least one pixel"),
    ({"input": torch.ones(1, 4, 6, 6).bool()}, TypeError, "input must be float16"),
    ({"input": torch.ones(1, 4, 6, 6).to_sparse()}, TypeError, "input must be a plain dense"),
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
    ({"activation": "softmax"}, ValueError, "activation must be None or 'relu'"),
    ({"activation": "prelu"}, ValueError, "slope must be a tensor for activation='prelu'"),
    ({"activation": "prelu", "slope": torch.ones(5)}, ValueError, r"slope must have shape \(6,\)"),
    ({"activation": "relu", "slope": 0.1}, ValueError, "slope is a number for activation='leaky_relu'"),
    ({"activation": "leaky_relu", "slope": torch.ones(6)}, ValueError, "slope must be a tensor for"),
    ({"activation": "silu", "keep": "both"}, ValueError, "keep must be None"),
    ({"scale": 2.0}, TypeError, "scale must be a tensor"),
    ({"scale": torch.ones(6, 1)}, ValueError, "scale must have shape"),
    ({"residual": torch.ones(1, 6, 2, 2), "pool": 2}, ValueError, "residual has shape"),
    ({"residual": torch.ones(1, 6, 4, 4).half()}, TypeError, "residual is torch.float16"),
    ({"alpha": torch.ones(2)}, TypeError, "alpha must be a number"),
    ({"out_dtype": torch.float16}, TypeError, "out_dtype must be"),
    ({"weight": None}, TypeError, "weight must be a tensor"),
    ({"bias": 1.0}, TypeError, "bias must be a tensor"),
    ({"output_padding": 1}, TypeError, "unexpected keyword argument 'output_padding'"),
    ({"plan": "tiled"}, TypeError, "plan must be a vk.Plan"),
    ({"pool": 3}, ValueError, "pool must be None or 2"),
    ({"pool": 2, "stride": 4}, ValueError, "pool=2 does not fit"),
]


@pytest.mark.parametrize("trained", [(), ("bias",)])
@pytest.mark.parametrize(("change", "kind", "message"), BAD_CONVOLUTIONS)
def test_bad_convolution_names_the_argument_and_the_next_call_works(change, kind, message, trained):
    good = leaves(dict(zip(("input", "weight", "bias"), layer((1, 4, 6, 6), 6), strict=True)), trained)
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


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"padding": "same"}, TypeError, "padding takes integers"),
        ({"padding": 4}, ValueError, "leaves an output of 0 pixels"),
        ({"stride": 2, "output_padding": 2}, ValueError, "output_padding must be smaller"),
        ({"groups": 3}, ValueError, "does not divide weight's 4 input channels"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \(2,\)"),
        ({"pool": 2}, TypeError, "unexpected keyword argument 'pool'"),
    ],
)
def test_bad_transposed_convolution_names_the_argument(change, kind, message):
    with pytest.raises(kind, match=message):
        vk.conv_transpose1d(torch.ones(1, 4, 6), torch.ones(4, 2, 3), **change)


@pytest.mark.parametrize("element", [torch.complex64, torch.int64])
def test_only_real_floats_have_an_epilogue(element):
    with pytest.raises(TypeError, match="only real floating-point layers have an epilogue"):
        vk.linear(*[torch.ones(2, 2, dtype=element)] * 2, activation="relu")


@pytest.mark.gpu
def test_devices_must_agree():
    x, w, b = layer((2, 8), 8, device="cuda")
    with pytest.raises(ValueError, match="bias is on cpu"):
        vk.linear(x, w, b.cpu())
    check_exact(x, w, b)

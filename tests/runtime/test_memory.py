"""Operands as they really lie in memory: views, odd alignment, edges of tiles, and huge sizes."""

import pytest
import torch
from oracle import LAYOUTS, assert_same, check_every_kernel, check_exact, float64, integers, layer, ours
from views import VIEWS, among_nans, shifted

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.plans import DirectPlan
from vggkernels.planner.sm90.tiled.loading import Loader


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", VIEWS)
def test_input_views(device, dtype, layout, view):
    x = among_nans(integers((3, 32, 12, 16), dtype, device, layout), VIEWS[view])
    check_every_kernel(x, *layer(x.shape, 16, dtype, device, layout)[1:], padding=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weight_and_bias_views(device, dtype, layout):
    x, w, b = integers((2, 16, 7, 9), dtype, device, layout), *layer((1, 32, 3, 3), 32, dtype, device, layout)[1:]
    for weight in (
        w[::2, 8:24],
        w[:16, :16].transpose(0, 1),
        w[:16, :16].transpose(2, 3),
        w[:1, :16].expand(16, -1, -1, -1),
    ):
        check_exact(x, weight, b[::2], padding=1)
    check_exact(x, w[:16, :16], b[:1].expand(16), padding=1)


def test_linear_views(device, dtype):
    x, w, b = layer((48, 48), 48, dtype, device)
    for operands in ((x.t(), w, b), (x, w.t(), b), (x[::2, 8:40], w[::3, :32], b[::3]), (x[:1].expand(5, -1), w, b)):
        check_every_kernel(*operands)


@pytest.mark.parametrize("shape", [(2, 16, 6, 8), (1, 3, 9, 9), (5, 64)])
@pytest.mark.parametrize("operand", range(3))
def test_alignment_is_checked_on_every_call(device, dtype, shape, operand):
    operands = layer(shape, 16, dtype, device, "nhwc")
    check_exact(*operands)  # caches a plan for the same shapes and strides
    operands[operand] = shifted(operands[operand])
    check_exact(*operands)


@pytest.mark.parametrize("shape", [(2, 12, 5, 7), (2, 5, 5, 7), (3, 37)])
def test_rows_that_are_no_multiple_of_16_bytes(device, dtype, shape):
    check_every_kernel(*layer(shape, 13, dtype, device, "nhwc"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_updated_weights_are_used_at_once(device, dtype, layout):
    x, w, b = layer((1, 16, 6, 6), 16, dtype, device, layout)
    check_exact(x, w, b)
    w.data.copy_(integers(w.shape))  # leaves the version counter alone
    check_exact(x, w, b)


@pytest.mark.hopper
@pytest.mark.parametrize("layout", LAYOUTS)
def test_either_side_of_each_edge(dtype, layout):
    shapes = [((1, 16, side, side + 1), 64) for edge in (8, 14, 28, 32) for side in (edge - 1, edge, edge + 1)]
    shapes += [((1, 8, 2, width), 8) for width in (253, 254, 255, 256, 257)]
    shapes += [((2, channels, 5, 5), 64) for channels in (4, 5, 15, 17, 31, 32, 33, 63, 65)]
    shapes += [((2, 8, 5, 5), outputs) for outputs in (63, 65, 127, 128, 129)]
    shapes += [((batch, 8, 16, 16), 64) for batch in (131, 132, 133)]
    shapes += [((rows, 1032), 40) for rows in (15, 16, 17, 32, 33, 256, 257)]
    for shape, outputs in shapes:
        options = {"padding": 1} if len(shape) == 4 else {}
        plan = check_exact(*layer(shape, outputs, dtype, "cuda", layout), **options)
        assert not isinstance(plan, DirectPlan)


@pytest.mark.hopper
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_first_layers_take_a_path_of_their_own(dtype, channels):
    operands = layer((2, channels, 33, 47), 72, dtype, "cuda", "nhwc")
    check_every_kernel(*operands, activation="relu", pool=2)
    plan = check_exact(*operands, padding=1)
    assert plan.kernel.startswith(("first_layer", "gather")) or plan.loading.loader is Loader.gather


@pytest.mark.parametrize("geometry", [{"stride": 9}, {"padding": 300}, {"dilation": 70000, "padding": 70000}])
def test_geometry_beyond_tma(device, geometry):
    check_exact(*layer((1, 8, 20, 20), 8, torch.float16, device, "nhwc"), **geometry)


def test_more_than_65535_images_or_groups(device):
    check_exact(*layer((66000, 8, 2, 2), 8, torch.float16, device, "nhwc"), padding=1)
    x, w = (integers(shape, torch.float16, device) for shape in ((1, 66000, 3, 3), (66000, 1, 3, 3)))
    check_exact(x, w, groups=66000)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("channels", "layout", "stride"), [(64, "nhwc", 1), (64, "nchw", 1), (3, "nhwc", 1), (64, "nhwc", 8)]
)
def test_more_than_2_to_the_31_elements(channels, layout, stride):
    images, repeats = 3, 230
    x, w, b = layer((images, channels, 224, 224), 64, torch.float16, "cuda", layout)
    many = torch.cat([x] * repeats)
    got = vk.conv2d(many, w, b, stride, 1)
    assert max(many.numel(), got.numel()) > 2**31
    want = float64(x, w, b, stride=stride, padding=1).to(got)
    assert all(torch.equal(part, want) for part in got.split(images))


@pytest.mark.hopper
@pytest.mark.parametrize("rows", [2, 100])
def test_weights_of_more_than_2_to_the_31_elements(rows):
    x, w, _ = layer((rows, 4096), 1000, torch.float16, "cuda")
    assert_same(ours(x, w.repeat(530, 1))[:, -2000:], float64(x, w).repeat(1, 2))


@pytest.mark.hopper
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "outputs"), [((16, 64, 224, 224), 64), ((64, 512, 14, 14), 512), ((16, 25088), 4096)]
)
def test_a_call_allocates_its_output_and_a_small_workspace(dtype, layout, shape, outputs):
    x, w, b = layer(shape, outputs, dtype, "cuda", layout, lambda s, d, *_: torch.ones(s, dtype=d, device="cuda"))
    if len(shape) == 4:
        x, w = (tensor.contiguous(memory_format=LAYOUTS[layout]) for tensor in (x, w))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with runtime.recording() as plans:
        result = ours(x, w, b)
    assert not isinstance(plans[0], DirectPlan)
    assert torch.cuda.max_memory_allocated() - before <= result.nbytes + 2 * w.nbytes + 32e6

"""Padding, interpolation, pools and shuffles against PyTorch's, on the host and on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx import symbolic_trace

from vggkernels.compiler import facts
from vggkernels.compiler.resample_patterns import match_resampling

MODES = ("constant", "reflect", "replicate", "circular")
SIGNALS, IMAGES, VOLUMES = (13,), (12, 14), (4, 7, 6)
COPIES = {
    **{f"pad {mode}": (IMAGES, lambda x, mode=mode: F.pad(x, (3, 0, 1, 2), mode)) for mode in MODES},
    **{f"pad volumes {mode}": (VOLUMES, lambda x, mode=mode: F.pad(x, (1, 2, 0, 1, 2, 0), mode)) for mode in MODES},
    "pad with a value": (IMAGES, lambda x: F.pad(x, (0, 2), value=-1.5)),
    "pad signals": (SIGNALS, lambda x: F.pad(x, (12, 4), "reflect")),
    "nearest": (IMAGES, lambda x: F.interpolate(x, scale_factor=(3, 7))),
    "nearest to a size": (IMAGES, lambda x: F.interpolate(x, size=(17, 5))),
    "nearest exact": (VOLUMES, lambda x: F.interpolate(x, size=(9, 3, 11), mode="nearest-exact")),
    "max": (IMAGES, lambda x: F.max_pool2d(x, 3, 2, 1)),
    "max dilated": (IMAGES, lambda x: F.max_pool2d(x, (3, 2), (2, 3), 1, (2, 3), ceil_mode=True)),
    "max signals": (SIGNALS, lambda x: F.max_pool1d(x, 4, ceil_mode=True)),
    "max volumes": (VOLUMES, lambda x: F.max_pool3d(x, (1, 3, 3), (1, 2, 2), (0, 1, 1))),
    "adaptive max": (IMAGES, lambda x: F.adaptive_max_pool2d(x, (5, 4))),
    "shuffle": (IMAGES, lambda x: F.pixel_shuffle(x, 2)),
    "unshuffle": (IMAGES, lambda x: F.pixel_unshuffle(x, 2)),
}
SUMS = {
    "bilinear": (IMAGES, lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "bilinear aligned": (IMAGES, lambda x: F.interpolate(x, size=(23, 1), mode="bilinear", align_corners=True)),
    "linear": (SIGNALS, lambda x: F.interpolate(x, size=5, mode="linear")),
    "trilinear": (VOLUMES, lambda x: F.interpolate(x, scale_factor=(1, 2, 3), mode="trilinear")),
    "mean": (IMAGES, lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "mean inside": (IMAGES, lambda x: F.avg_pool2d(x, 3, 2, 1, True, False)),
    "mean volumes": (VOLUMES, lambda x: F.avg_pool3d(x, 2)),
    "adaptive mean": (IMAGES, lambda x: F.adaptive_avg_pool2d(x, (5, 17))),
    "image mean": ((61, 47), lambda x: F.adaptive_avg_pool2d(x, 1)),
    "mean without dimensions": (VOLUMES, lambda x: x.mean((2, 3, -1))),
}


def step_of(function, x):
    """The pass that the compiler makes of the function's one operation."""
    graph = symbolic_trace(lambda image: function(image)).graph
    source, node, _ = graph.nodes
    with torch._subclasses.FakeTensorMode() as mode:
        source.meta["example_value"] = fake = mode.from_tensor(x)
        node.meta["example_value"] = function(fake)
    facts.record(graph)
    return match_resampling(node, None, ()).step


def ours(function, x):
    return step_of(function, x).run([x])[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("channels", [12, 32])
@pytest.mark.parametrize("name", [*COPIES, *SUMS])
def test_values(device, name, channels, dtype):
    sides, function = (COPIES | SUMS)[name]
    x = torch.randn(2, *sides, 2 * channels, device=device).to(dtype)[..., channels:].movedim(-1, 1)
    want, tolerance = function(x.double().contiguous()), 0 if name in COPIES else torch.finfo(dtype).eps
    for layout in (x, x.contiguous()):
        atol = tolerance and max(torch.finfo(torch.promote_types(dtype, torch.float32)).eps * 32, 1e-13)
        torch.testing.assert_close(ours(function, layout).double(), want, rtol=tolerance, atol=atol)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("channels", [12, 32])
@pytest.mark.parametrize("name", [name for name in COPIES | SUMS if name != "adaptive max"])
def test_gradients(device, name, channels, dtype):
    """Small integers give a pool many ties."""
    sides, function = (COPIES | SUMS)[name]
    x = torch.randint(-3, 4, (2, *sides, channels), device=device).to(dtype).movedim(-1, 1)
    step, exact = step_of(function, x), x.double().contiguous().requires_grad_()
    result = function(exact)
    upstream = torch.randint(-3, 4, result.shape, device=device).to(dtype)
    _, saved, note = step.record([x], [True], x.new_empty(result.shape))
    [got], [want] = (
        step.backward([[upstream]], saved, note, [True]),
        torch.autograd.grad(result, exact, upstream.double()),
    )
    torch.testing.assert_close(
        got.double(), want, rtol=torch.finfo(dtype).eps, atol=1e-5 if dtype.itemsize == 2 else 1e-12
    )


def test_a_pool_keeps_nan_and_ignores_its_padding(device):
    x = -1 - torch.rand(1, 8, 6, 6, device=device)
    x[0, 3, 2, 2], x[0, 4] = torch.nan, -torch.inf
    function = COPIES["max"][1]
    torch.testing.assert_close(ours(function, x), function(x), rtol=0, atol=0, equal_nan=True)

"""`gather=` and `scatter=`."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, float64, integers, layer

import vggkernels as vk
from vggkernels import runtime

STRAYS = (-1, -(2**40), 2**32, 2**31 + 1)  # the lower half of two of them would be in range
FILLER = 7


def gathered(x, entries):
    return torch.stack([x[entry] if 0 <= entry < len(x) else torch.zeros_like(x[0]) for entry in entries])


def scattered(results, entries, images):
    out = torch.full((images, *results.shape[1:]), FILLER, dtype=results.dtype)
    for result, entry in zip(results, entries, strict=True):
        if 0 <= entry < images:
            out[entry] = result
    return out


def fenced(shape, dtype, device):
    """A channels_last output between two images that nothing may write."""
    whole = torch.full((shape[0] + 2, *shape[2:], shape[1]), FILLER, device=device).to(dtype).movedim(-1, 1)
    return whole, whole[1:-1]


@pytest.mark.parametrize("seed", range(6))
def test_random_lists_with_entries_out_of_range(device, precision, dtype, seed):
    rng = random.Random(f"{seed} {precision}")
    size = (rng.choice((16, 64, 72) if device == "cuda" else (3, 8)), rng.choice((6, 9, 20)), rng.choice((6, 17)))
    x, w, b = layer((5, *size), rng.choice((8, 72)), dtype, device, rng.choice(("nhwc", "nhwc", "nchw")))
    options = {"padding": 1, "stride": rng.choice((1, 1, 2)), "activation": "relu", "pool": rng.choice((None, None, 2))}
    reads = rng.choices([*range(6), *STRAYS], k=7) if seed % 3 else None
    writes = rng.sample([*range(9), *STRAYS], len(reads or x)) if seed % 3 != 1 else None
    want = float64(gathered(x, reads) if reads else x, w, b, **options)
    lists = {"gather": reads and torch.tensor(reads, device=device)}
    if writes:
        whole, out = fenced((8, *want.shape[1:]), dtype, device)
        lists |= {"scatter": torch.tensor(writes, device=device), "out": out}
    got = vk.conv2d(x, w, b, **options, **lists)
    assert_same(got, scattered(want, writes, 8) if writes else want)
    assert not writes or (got is out and (whole[[0, -1]] == FILLER).all())


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("rank", [2, 3])
def test_the_kernel_follows_the_lists_itself(dtype, rank):
    def rows(shape, dtype):
        return integers((shape[0], *shape[2:], shape[1]), dtype, "cuda").movedim(-1, 1)

    result, sides = torch.half if dtype is torch.int8 else dtype, (3, 24, 20)[-rank:]
    x, w, residual = rows((6, 64, *sides), dtype), rows((64, 64, *[3] * rank), dtype), rows((4, 64, *sides), result)
    reads, writes, (whole, out) = [5, 6, 0, 5], [1, 4, -1, 0], fenced((5, 64, *sides), result, "cuda")
    lists = {"gather": torch.tensor(reads).cuda(), "scatter": torch.tensor(writes).cuda()}
    torch.cuda.reset_peak_memory_stats()
    with runtime.recording() as plans:
        getattr(vk, f"conv{rank}d")(x, w, padding=1, residual=residual, out=out, out_dtype=result, **lists)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < x[0].nbytes
    assert [plan.kernel for plan in plans] == ["tiled"]
    want = getattr(F, f"conv{rank}d")(gathered(x.cpu().double(), reads), w.cpu().double(), padding=1) + residual.cpu()
    assert_same(out, scattered(want, writes, 5))
    assert (whole[[0, -1]] == FILLER).all()


def test_a_gather_has_gradients_and_compiles(device):
    x, w, _ = layer((3, 4, 5, 5), 4, torch.float64, device)
    entries = torch.tensor([2, 2, 9, 0], dtype=torch.int32, device=device)

    def convolve(x, w):
        return vk.conv2d(x, w, gather=entries)

    want = torch.autograd.grad(F.conv2d(gathered(x.requires_grad_(), entries), w.requires_grad_()).sum(), (x, w))
    for function in (convolve, torch.compile(convolve, fullgraph=True, backend="aot_eager")):
        for got, each in zip(torch.autograd.grad(function(x, w).sum(), (x, w)), want, strict=True):
            assert_same(got, each)


def test_fp8_and_empty_lists(device):
    x, w, _ = (each.to(torch.float8_e4m3fn) for each in layer((3, 16, 5, 5), 4, device=device))
    got = vk.conv2d(x, w, gather=torch.tensor([3, 1], device=device), out_dtype=torch.float32)
    assert_same(got, float64(gathered(x.float(), [3, 1]), w.float()))
    nothing = torch.tensor([], dtype=torch.int64, device=device)
    assert vk.conv2d(x.half(), w.half(), gather=nothing).shape == (0, 4, 3, 3)


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"gather": [0]}, TypeError, "gather must be a tensor of"),
        ({"gather": torch.zeros(2)}, TypeError, "gather must be a tensor of"),
        ({"gather": torch.zeros(2, 1).long()}, ValueError, "gather must have one dimension"),
        ({"scatter": torch.arange(2)}, ValueError, "out must be given"),
        ({"scatter": torch.arange(3), "out": torch.zeros(4, 4, 3, 3)}, ValueError, "3 entries, but there are 2"),
        ({"scatter": torch.arange(2), "out": torch.zeros(4, 5, 3, 3)}, ValueError, "out has shape"),
    ],
)
def test_a_bad_list_is_named(keywords, kind, message):
    with pytest.raises(kind, match=message):
        vk.conv2d(*layer((2, 4, 5, 5), 4), **keywords)

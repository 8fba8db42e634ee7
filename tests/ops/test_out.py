"""`out=`, on every function."""

import pytest
import torch
from oracle import assert_same, integers, layer

import vggkernels as vk


def buffer(channels, dtype=torch.float32, device="cpu", layout="nhwc"):
    return integers((2, channels, 9, 7), dtype, device, layout)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_dense_block_writes_beside_its_input(device, dtype, layout, monkeypatch):
    whole, (_, weight, bias) = buffer(64, dtype, device, layout), layer((2, 32, 9, 7), 16, dtype, device, layout)
    want = whole.clone()
    want[:, 32:48] = vk.conv2d(whole[:, :32], weight, bias, padding=1, activation="relu", residual=whole[:, 48:])
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    out, version = whole[:, 32:48], whole._version
    assert vk.conv2d(whole[:, :32], weight, bias, padding=1, activation="relu", residual=whole[:, 48:], out=out) is out
    assert whole._version > version
    assert_same(whole, want)


@pytest.mark.parametrize("start", [0, 4])
def test_an_output_may_overlap_the_input(device, start):
    whole, (_, weight, _) = buffer(16, device=device), layer((2, 8, 9, 7), 8, device=device)
    want = vk.conv2d(whole[:, :8], weight, padding=1)
    assert_same(vk.conv2d(whole[:, :8], weight, padding=1, out=whole[:, start : start + 8]), want)


CALLS = {
    "linear": lambda x, **out: vk.linear(x[0, :, 0], x[1, :3, 0], **out),
    "linear on images": lambda x, **out: vk.linear(x, x[1, :3, 0], **out),
    "unbatched": lambda x, **out: vk.conv1d(x[0, :, 0], x[:, :, 0, :3], **out),
    "transposed": lambda x, **out: vk.conv_transpose3d(x[:, None], x[None, :, :2, :2, :2], stride=2, **out),
    "kept": lambda x, **out: vk.conv2d(x, x[:, :, :2, :2], pool=2, keep="after", **out)[1],
    "integers": lambda x, **out: vk.conv2d(x.long(), x[:, :, :2, :2].long(), **out),
    "group_norm": lambda x, **out: vk.group_norm(x, 2, activation="silu", **out),
    "layer_norm": lambda x, **out: vk.layer_norm(x.movedim(1, -1), [8], **out),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_way_to_call(device, name):
    call, x = CALLS[name], buffer(8, device=device)
    want = call(x)
    for run in (call, torch.compile(call, backend="aot_eager", fullgraph=True)):
        whole = want.new_zeros(*want.shape[:-1], want.shape[-1] + 3)
        run(x, out=whole[..., 1:-2])
        assert_same(whole, torch.nn.functional.pad(want, (1, 2)))


@pytest.mark.parametrize(
    ("out", "error", "cause"),
    [
        (torch.zeros(2, 4, 7, 6), ValueError, "out has shape"),
        (torch.zeros(2, 4, 7, 5).half(), TypeError, "out has dtype"),
        (torch.zeros(2, 4, 7, 5, requires_grad=True), RuntimeError, "no gradient"),
        (torch.zeros(1, 4, 7, 5).expand(2, -1, -1, -1), RuntimeError, "single memory location"),
        ([], TypeError, "out must be a tensor"),
    ],
)
def test_a_bad_output_is_refused_and_left_as_it_was(out, error, cause):
    with pytest.raises(error, match=cause):
        vk.conv2d(*layer((2, 8, 9, 7), 4), out=out)
    assert not torch.as_tensor(out).any()

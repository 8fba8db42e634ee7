"""The public norms beside PyTorch's."""

import pytest
import torch
import torch.nn.functional as F

import vggkernels as vk
from vggkernels import runtime

CALLS = {
    "group_norm": ((2, 12, 5, 3), lambda lib, x, w, b, **more: lib.group_norm(x, 3, w, b, 0.01, **more)),
    "layer_norm": ((2, 5, 3, 12), lambda lib, x, w, b, **more: lib.layer_norm(x, [12], w, b, **more)),
    "two dimensions": ((5, 3, 4), lambda lib, x, w, b, **more: lib.layer_norm(x, (3, 4), w.view(3, 4), **more)),
    "rms_norm": ((12,), lambda lib, x, w, b, **more: lib.rms_norm(x, [12], w, **more)),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("activation", ["leaky_relu", "relu"])
def test_values_and_gradients(device, name, compiled, activation):
    shape, call = CALLS[name]
    tensors = [
        torch.randn(each, dtype=torch.float64, device=device, requires_grad=True) for each in (shape, 12, 12, shape)
    ]

    slope = 0.3 if activation == "leaky_relu" else 0

    def ours(x, weight, bias, residual):
        return call(vk, x, weight, bias, residual=residual, activation=activation, slope=slope or None)

    torch.compiler.reset()
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    results = ours(*tensors), F.leaky_relu(call(F, *tensors[:3]) + tensors[3], slope)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), tensors, allow_unused=True) for each in results))
    with torch.no_grad():
        assert torch.equal(ours(*tensors), results[0])


@pytest.mark.parametrize("name", CALLS)
def test_the_gradient_runs_on_our_kernels_and_has_a_gradient_too(device, name):
    shape, call = CALLS[name]
    tensors = [torch.randn(each, dtype=torch.float64, device=device, requires_grad=True) for each in (shape, 12, 12)]
    with runtime.recording() as plans:
        assert torch.autograd.gradcheck(lambda *each: call(vk, *each, activation="silu"), tensors, fast_mode=True)
    assert "norm's gradient" in map(str, plans)
    assert torch.autograd.gradgradcheck(lambda *each: call(vk, *each, activation="silu"), tensors, fast_mode=True)


def test_the_layout_and_the_dtype_are_the_inputs(device):
    x, weight = torch.randn(2, 16, 4, 4, device=device).half(), torch.randn(16, device=device)
    for each in (x, x.to(memory_format=torch.channels_last)):
        got = vk.group_norm(each, 4, weight, weight.half())
        assert (got.dtype, got.stride()) == (x.dtype, each.stride())
    assert vk.group_norm(x[:0], 4).shape == (0, 16, 4, 4)


X = torch.randn(2, 8, 3)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: vk.group_norm(X, 3), ValueError, "num_groups=3 does not divide"),
        (lambda: vk.group_norm(X, 2.0), TypeError, "num_groups takes integers"),
        (lambda: vk.group_norm(X[0, 0], 1), ValueError, "2 to 5 dimensions"),
        (lambda: vk.group_norm(X.long(), 2), TypeError, "input must be float16"),
        (lambda: vk.group_norm(X, 2, torch.ones(3)), ValueError, "weight must have shape"),
        (lambda: vk.group_norm(X, 2, None, torch.ones(8).double()), TypeError, "bias is torch.float64"),
        (lambda: vk.group_norm(X, 2, residual=X[:1]), ValueError, "residual must have shape"),
        (lambda: vk.group_norm(X, 2, activation="swish"), ValueError, "activation must be"),
        (lambda: vk.group_norm(X, 2, activation="prelu"), ValueError, "slope is a number"),
        (lambda: vk.group_norm(X, 2, pool=2), TypeError, "pool"),
        (lambda: vk.layer_norm(X, [8]), ValueError, "normalized_shape is"),
        (lambda: vk.rms_norm(torch.ones(5000), [5000]), ValueError, "at most 4096"),
    ],
)
def test_bad_calls(call, error, cause):
    with pytest.raises(error, match=cause):
        call()

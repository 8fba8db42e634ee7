"""Layers of any rank with any epilogue: operands for them, and their values and gradients in PyTorch's float64."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from oracle import assert_same, poisoned

import vggkernels as vk
from vggkernels import runtime

TENSORS = ("input", "weight", "bias", "scale", "residual", "slope")


def pytorchs(activation):
    return partial(F.gelu, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)


def reference(name, input, weight, bias=None, *, scale=None, residual=None, slope=None, **options):
    """What `vk.<name>` computes. `stored` is the dtype in which pooling compares."""
    epilogue = {"activation": None, "pool": None, "keep": None, "alpha": 1, "beta": 1, "flip": False, "stored": None}
    activation, pool, keep, alpha, beta, flip, stored = (options.pop(*item) for item in epilogue.items())
    geometry = {key: value for key, value in options.items() if key not in ("out_dtype", "plan")}
    rank = 0 if name == "linear" else weight.dim() - 2

    def channelwise(vector):
        return vector.reshape(-1, *[1] * rank)

    before = alpha * getattr(F, name)(input, weight.flip(list(range(2, rank + 2))) if flip else weight, **geometry)
    before = before if scale is None else before * channelwise(scale)
    before = before if bias is None else before + (channelwise(bias) if rank else bias)
    before = before if residual is None else before + beta * residual
    if activation in ("leaky_relu", "prelu"):
        factor = channelwise(slope) if activation == "prelu" else 0.01 if slope is None else slope
        after = torch.where(before > 0, before, before * factor)
    else:
        after = pytorchs(activation)(before) if activation else before
    if pool and stored:
        after = after + (after.to(stored) - after).nan_to_num(0, 0, 0).detach()
    output = F.max_pool2d(after, 2) if pool else after
    return ({"before": before, "after": after}[keep], output) if keep else output


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def small_integers(shape):
    return torch.randint(-2, 3, shape).double()


def signs(shape):
    """Sums of a thousand of their products still fit bfloat16."""
    return torch.randint(-1, 2, shape).double()


def normals(shape):
    return torch.randn(shape, dtype=torch.float64)


@dataclass
class Call:
    """`extras` names the optional tensors that the call has."""

    name: str
    input: tuple
    weight: tuple
    options: dict = field(default_factory=dict)
    extras: tuple = ("bias",)

    def __str__(self):
        words = [*(f"{key}={value}" for key, value in self.options.items()), *self.extras]
        return f"{self.name} {self.input} {self.weight} {' '.join(words)}"

    def changed(self, extras=None, **options):
        return Call(self.name, self.input, self.weight, self.options | options, self.extras + tuple(extras or ()))

    def tensors(self, dtype=torch.float64, device="cpu", layout="nchw", make=small_integers):
        """With small integers and slopes that are powers of two, every sum is exact."""
        geometry = {key: self.options[key] for key in self.options.keys() & GEOMETRY}
        meta = (torch.empty(shape, device="meta") for shape in (self.input, self.weight))
        output = getattr(F, self.name)(*meta, **geometry).shape
        channels = (output[-1 if self.name == "linear" else 1 - len(self.weight)],)
        shapes = {"input": self.input, "weight": self.weight, "residual": output}
        made = {name: make(shapes.get(name, channels)) for name in ("input", "weight", *self.extras)}
        arrange = channels_last if layout == "nhwc" and self.name != "linear" else torch.Tensor.contiguous
        return {name: arrange(tensor.to(device, dtype)) for name, tensor in made.items()}

    def ours(self, tensors, **more):
        with poisoned():
            return as_tuple(getattr(vk, self.name)(**tensors, **self.options, **more))

    def theirs(self, tensors, **more):
        return as_tuple(reference(self.name, **tensors, **self.options, **more))


GEOMETRY = {"stride", "padding", "dilation", "groups", "output_padding"}


def leaves(tensors, wanted=TENSORS):
    return {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}


def in_float64(tensors):
    """On a GPU too: PyTorch's float64 convolution of small integers is exact there, and quick."""
    return {name: tensor.detach().double().requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}


def gradients(outputs, tensors, upstream, **options):
    asked = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    return dict(zip(asked, torch.autograd.grad(outputs, list(asked.values()), upstream, **options), strict=True))


@contextmanager
def without_cudnn():
    """Some of its algorithms are not exact on integers."""
    before = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


def check_both_ways(call, tensors, wanted=TENSORS, upstream=None, **more):
    """Outputs and gradients equal float64's after one rounding. Returns the plans that ran."""
    tensors = leaves(tensors, wanted)
    with runtime.recording() as plans:
        outputs = call.ours(tensors, **more)
        upstream = upstream or [torch.empty_like(each).copy_(small_integers(each.shape)) for each in outputs]
        with poisoned():
            got = gradients(outputs, tensors, upstream)
    exact = in_float64(tensors)
    with without_cudnn():
        wanted_outputs = call.theirs(exact, stored=outputs[0].dtype)
        want = gradients(wanted_outputs, exact, [each.double() for each in upstream])
    label = f"{call}: {', '.join(map(str, plans))}"
    for output, wanted_output in zip(outputs, wanted_outputs, strict=True):
        assert_same(output.detach(), wanted_output.detach(), f"output of {label}")
    for name in want:
        assert got[name].dtype == tensors[name].dtype
        assert_same(got[name], want[name], f"{name}'s gradient of {label}")
    return plans


# One small layer of each function, with every geometric option in play.
SMALL = [
    Call("linear", (3, 5), (6, 5)),
    Call("conv1d", (2, 4, 7), (6, 2, 3), {"stride": 2, "padding": 1, "groups": 2}),
    Call("conv2d", (2, 3, 5, 6), (5, 3, 3, 2), {"padding": (1, 2), "dilation": (1, 2)}),
    Call("conv3d", (1, 2, 3, 4, 3), (3, 2, 2, 3, 1), {"stride": (1, 2, 1), "padding": 1}),
    Call("conv_transpose1d", (2, 4, 3), (4, 3, 3), {"stride": 2, "dilation": 3, "output_padding": 2, "groups": 2}),
    Call(
        "conv_transpose2d", (2, 3, 3, 2), (3, 5, 3, 2), {"stride": (2, 3), "padding": (1, 0), "output_padding": (0, 1)}
    ),
    Call("conv_transpose3d", (1, 2, 2, 3, 2), (2, 1, 2, 2, 3), {"stride": 2, "padding": (0, 1, 1), "groups": 2}),
]

# Layers that reach each family of fast kernels.
LARGE = {
    "3x3": Call("conv2d", (2, 64, 14, 20), (72, 64, 3, 3), {"padding": 1}),
    "odd 3x3": Call("conv2d", (3, 40, 9, 11), (64, 40, 3, 3), {"padding": 1}),
    "first": Call("conv2d", (2, 3, 18, 32), (64, 3, 3, 3), {"padding": 1}),
    "1x1": Call("conv2d", (2, 128, 8, 8), (64, 128, 1, 1)),
    "strided": Call("conv2d", (2, 32, 17, 20), (64, 32, 3, 3), {"stride": 2, "padding": 1}),
    "dilated": Call("conv2d", (1, 32, 16, 16), (32, 32, 3, 3), {"dilation": 3, "padding": "same"}),
    "stem": Call("conv2d", (2, 3, 32, 32), (32, 3, 7, 7), {"stride": 2, "padding": 3}),
    "grouped": Call("conv2d", (2, 64, 10, 10), (64, 16, 3, 3), {"padding": 1, "groups": 4}),
    "depthwise": Call("conv2d", (2, 48, 14, 14), (48, 1, 5, 5), {"padding": 2, "groups": 48}),
    "1-D": Call("conv1d", (2, 64, 104), (48, 64, 5), {"padding": 2}),
    "3-D": Call("conv3d", (1, 32, 5, 8, 8), (32, 32, 3, 3, 3), {"padding": 1, "stride": (1, 2, 1)}),
    "transposed 1-D": Call("conv_transpose1d", (2, 64, 24), (64, 32, 8), {"stride": 4, "padding": 2}),
    "transposed": Call("conv_transpose2d", (2, 64, 7, 8), (64, 32, 4, 4), {"stride": 2, "padding": 1}),
    "transposed 3-D": Call("conv_transpose3d", (1, 32, 3, 4, 4), (32, 16, 2, 2, 2), {"stride": 2}),
    "linear": Call("linear", (70, 520), (136, 520)),
    "few rows": Call("linear", (4, 1024), (256, 1024)),
}

# Keywords and extra tensors. With small integers these are exact.
EPILOGUES = {
    "plain": ({}, ()),
    "relu": ({"activation": "relu"}, ()),
    "leaky": ({"activation": "leaky_relu", "slope": 0.25}, ()),
    "prelu": ({"activation": "prelu"}, ("slope",)),
    "relu6": ({"activation": "relu6"}, ()),
    "residual block": ({"activation": "relu", "alpha": 0.5, "beta": -2.0}, ("scale", "residual")),
    "kept before relu": ({"activation": "relu", "keep": "before"}, ()),
    "pool": ({"pool": 2}, ()),
    "relu, pool": ({"activation": "relu", "pool": 2}, ()),
    "kept after, pool": ({"activation": "relu", "pool": 2, "keep": "after"}, ()),
    "kept before, pool": ({"activation": "relu", "pool": 2, "keep": "before"}, ("residual",)),
    "kept, pool alone": ({"pool": 2, "keep": "after"}, ()),
    "prelu, pool": ({"activation": "prelu", "pool": 2, "keep": "before"}, ("slope",)),
    "kept after leaky": ({"activation": "leaky_relu", "slope": -0.5, "pool": 2, "keep": "after"}, ("scale",)),
}


def with_epilogues(calls, epilogues=EPILOGUES):
    return [
        call.changed(extras, **options)
        for call in calls
        for options, extras in epilogues.values()
        if "pool" not in options or call.name.endswith("2d")
    ]

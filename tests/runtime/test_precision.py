"""TF32 is used only where PyTorch could use it, and a backward pass keeps its forward call's precision."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import ERROR_LIMITS, error, following
from reference import without_cudnn
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import vggkernels as vk
from vggkernels import runtime
from vggkernels.compiler import policy


@contextmanager
def flags(**precisions):
    """Sets the whole tree of `fp32_precision` settings. Those that are not named inherit."""
    nodes = {"conv": ("cuda", "conv"), "matmul": ("cuda", "matmul"), "cuda": ("cuda", "all"), "all": ("generic", "all")}
    before = {name: torch._C._get_fp32_precision_getter(*node) for name, node in nodes.items()}
    for name, node in nodes.items():
        torch._C._set_fp32_precision_setter(*node, precisions.get(name, "none"))
    try:
        yield
    finally:
        for name, node in nodes.items():
            torch._C._set_fp32_precision_setter(*node, before[name])


@contextmanager
def settings(cudnn=True, override=None, **precisions):
    with ExitStack() as stack:
        stack.enter_context(flags(**precisions))
        if not cudnn:
            stack.enter_context(without_cudnn())
        if override:
            stack.enter_context(mock.patch.dict(os.environ, NVIDIA_TF32_OVERRIDE=override))
        yield


# The settings, and whether they allow TF32 in a convolution and in a linear layer.
SETTINGS = [
    ({"conv": "tf32"}, True, False),
    ({"conv": "tf32", "cudnn": False}, False, False),
    ({"conv": "ieee", "matmul": "tf32"}, False, True),
    ({"conv": "ieee", "matmul": "tf32", "cudnn": False}, True, True),
    ({"conv": "tf32", "matmul": "tf32", "override": "0"}, False, False),
    ({"conv": "tf32", "override": "1"}, True, False),
    ({"all": "tf32"}, True, True),
    ({"all": "tf32", "cuda": "ieee"}, False, False),
    ({"cuda": "tf32", "matmul": "ieee"}, True, False),
    ({}, False, False),
]


class Network(nn.Module):
    def __init__(self, library, **keywords):
        super().__init__()
        self.conv2d, self.linear, self.keywords = library.conv2d, library.linear, keywords
        self.filter, self.matrix = nn.Parameter(torch.randn(4, 2, 3, 3)), nn.Parameter(torch.randn(3, 16))

    def forward(self, image):
        return self.linear(self.conv2d(image, self.filter, **self.keywords).flatten(1), self.matrix, **self.keywords)


def compiled(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def exported(image, **options):
    return torch.export.export(Network(vk), (image,), **options)


# Each makes a model, given an image.
TRAINABLE = {
    "eager": lambda _: Network(vk),
    "keywords": lambda _: Network(vk, alpha=2, scale=nn.Parameter(torch.ones(1))),
    "compiled": lambda _: compiled(Network(vk)),
    "exported": lambda image: exported(image).module(),
    "exported by Dynamo": lambda image: exported(image, strict=True).module(),
    "accelerated": lambda _: vk.accelerate(Network(F)),
    "our functions, accelerated": lambda _: vk.accelerate(Network(vk)),
}
FOR_INFERENCE = {
    "decomposed": lambda image: exported(image).run_decompositions().module(),
    "make_fx": lambda image: make_fx(Network(vk).requires_grad_(False))(image),
}


@pytest.fixture
def image():
    torch.compiler.reset()
    with policy.taking_everything():
        yield torch.randn(2, 2, 4, 4)


@contextmanager
def products():
    """A set that gains (whether it is linear, whether it may use TF32) for each product that is launched."""
    seen = set()

    def note(plan, problem, _):
        if "pointwise" not in plan.kernel:
            seen.add((problem.linear, problem.tf32))

    with runtime.observing(note):
        yield seen


@pytest.mark.parametrize("path", TRAINABLE | FOR_INFERENCE)
def test_every_call_follows_the_settings(image, path):
    model = (TRAINABLE | FOR_INFERENCE)[path](image)
    for given, convolution, linear in SETTINGS:
        with settings(**given), products() as seen, torch.no_grad():
            model(image)
        assert seen == {(False, convolution), (True, linear)}, given


@pytest.mark.parametrize("path", TRAINABLE)
def test_backward_keeps_its_forward_calls_precision(image, path):
    model = TRAINABLE[path](image)
    for _ in range(2):  # an accelerated model replays the second time
        losses = {}
        for tf32 in (True, False):
            with settings(conv="tf32" if tf32 else "ieee"):
                losses[tf32] = model(image.requires_grad_()).sum()
        for tf32, loss in losses.items():
            with settings(all="ieee" if tf32 else "tf32"), products() as seen:
                loss.backward()
            assert seen == {(False, tf32), (True, False)}


def test_inductors_caches_tell_the_precisions_apart(image):
    weight = torch.randn(4, 2, 3, 3, requires_grad=True)
    for precision in ("tf32", "fp32"):
        torch.compiler.reset()
        with following(precision), products() as seen:
            output = torch.compile(lambda: vk.conv2d(image, weight), fullgraph=True)()
            output.backward(torch.ones_like(output))
        assert seen == {(False, precision == "tf32")}


def test_a_program_compiled_after_export_has_its_gradients_in_full_fp32(image):
    """No guard ties such a graph to the settings, so its backward pass cannot know what its forward call did."""
    model = compiled(exported(image).module())
    for tf32 in (True, False):
        with settings(all="tf32" if tf32 else "ieee"), products() as seen:
            loss = model(image).sum()
        assert seen == {(False, tf32), (True, tf32)}
        with settings(all="tf32"), products() as seen:
            loss.backward()
        assert seen == {(False, False), (True, False)}


def test_a_model_that_switches_cudnn_off_for_one_layer(image):
    first, second = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)

    def model(x):
        x = first(x)
        with torch.backends.cudnn.flags(enabled=False):
            return second(x)

    rounded = []
    with runtime.observing(lambda _, problem, __: rounded.append(problem.tf32)), torch.no_grad():
        vk.accelerate(model)(image)
    assert rounded in ([True, False], [True], [])  # Dynamo may leave a layer to PyTorch


MEASURE = """
import json, torch, vggkernels as vk
from vggkernels.compiler import policy
layer, x = torch.nn.Conv2d(64, 64, 3).cuda(), torch.randn(4, 64, 32, 32, device="cuda")
want = torch.conv2d(x.double(), layer.weight.double(), layer.bias.double())
with policy.taking_everything():
    results = [layer(x), vk.conv2d(x, layer.weight, layer.bias), vk.accelerate(layer)(x)]
print(json.dumps([((each - want).norm() / want.norm()).item() for each in results]))
"""


@pytest.mark.gpu
def test_the_override_gives_full_fp32_as_in_pytorch():
    """NVIDIA's libraries read the variable when they start."""
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}
    output = subprocess.check_output([sys.executable, "-c", MEASURE], env=environment, timeout=300)
    theirs, *ours = json.loads(output.splitlines()[-1])
    assert theirs < ERROR_LIMITS["tf32"] / 50
    assert max(ours) < ERROR_LIMITS["fp32"]


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_without_cudnn_both_passes_are_full_fp32_as_in_pytorch(compile):
    operands = [torch.randn(shape, device="cuda", requires_grad=True) for shape in ((4, 64, 18, 18), (64, 64, 3, 3))]
    upstream = torch.randn(4, 64, 16, 16, device="cuda")
    exact = F.conv2d(*(each.double() for each in operands))
    want = [exact, *torch.autograd.grad(exact, operands, upstream.double())]
    torch.compiler.reset()
    with settings(conv="tf32", cudnn=False):
        theirs, ours = F.conv2d(*operands), (compiled(vk.conv2d) if compile else vk.conv2d)(*operands)
    assert error(theirs, exact.cpu()) < ERROR_LIMITS["tf32"] / 50
    for got, wanted in zip([ours, *torch.autograd.grad(ours, operands, upstream)], want, strict=True):
        assert error(got, wanted.cpu().double()) < ERROR_LIMITS["fp32"]

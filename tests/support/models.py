"""Models as their users write them, and the comparison of an accelerated one with its original."""

import contextlib
import copy
import importlib
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import vggkernels as vk
from vggkernels.bench.networks.models import LPIPS, build
from vggkernels.compiler import observer, policy

WIDTH = 4


def package(name):
    """PyPI's torchvision needs a CUDA build of torch for its detection operators, and cannot be imported unless two
    of them are declared. Its models use none."""
    if "torchvision" not in sys.modules and torch.version.cuda is None:
        try:
            importlib.import_module("torchvision")
        except RuntimeError:
            for operator in ("nms", "qnms"):
                torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")
    return importlib.import_module(name)


def lpips_vgg():
    package("torchvision")
    return build(LPIPS)


def with_statistics(model):
    """Fresh BatchNorms do nothing, which would hide a wrong fold."""
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for vector in (norm.running_mean, norm.bias):
            nn.init.normal_(vector, std=0.2) if vector is not None else None
        for vector in (norm.running_var, norm.weight):
            nn.init.uniform_(vector, 0.6, 1.4) if vector is not None else None
    return model


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def small_vgg(width=8):
    features = [conv(3, width), nn.ReLU(True), conv(width, width), nn.ReLU(True), nn.MaxPool2d(2)]
    return nn.Sequential(*features, conv(width, 2 * width), nn.ReLU(True), conv(2 * width, width))


class Written(nn.Module):
    """`body(self, x)` with a few layers of one width to call."""

    def __init__(self, body, width=WIDTH):
        super().__init__()
        self.convs = nn.ModuleList(conv(width, width, bias=index != 1) for index in range(4))
        self.a, self.b, self.c, self.d = self.convs
        self.norms = nn.ModuleList([nn.BatchNorm2d(width), nn.BatchNorm2d(width, eps=0.1, affine=False)])
        self.prelu, self.body = nn.PReLU(width), body
        with_statistics(self).double().eval()

    def forward(self, x):
        return self.body(self, x)


class Perceptual(nn.Module):
    """Each tap is read by the loss, and each pool opens the next slice."""

    def __init__(self, trunk, cuts, distance=F.l1_loss):
        super().__init__()
        self.slices = nn.ModuleList(trunk[a:b] for a, b in zip((0, *cuts), cuts, strict=False))
        self.distance = distance
        self.requires_grad_(False)

    def forward(self, image, target):
        loss = 0
        for layers in self.slices:
            image, target = layers(image), layers(target)
            loss = loss + self.distance(image, target)
        return loss


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, width), self.block(width, 2 * width)])
        self.middle = self.block(2 * width, 2 * width)
        self.grow = nn.ModuleList([nn.ConvTranspose2d(2 * width, 2 * width, 2, stride=2), nn.Upsample(scale_factor=2)])
        self.up = nn.ModuleList([self.block(4 * width, width), self.block(2 * width, width)])
        self.head = nn.Conv2d(width, 2, 1)

    @staticmethod
    def block(inputs, outputs):
        first = (conv(inputs, outputs, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))
        return nn.Sequential(*first, conv(outputs, outputs), nn.BatchNorm2d(outputs), nn.SiLU())

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], dim=1))
        return self.head(x)


class Upscaler(nn.Module):
    """Scaled residual blocks, a long skip and a pixel shuffle."""

    def __init__(self, width=8):
        super().__init__()
        self.head = nn.Sequential(conv(3, width), nn.PReLU(width))
        activations = (nn.LeakyReLU(0.2, inplace=True), nn.LeakyReLU(0.1), nn.PReLU())
        self.blocks = nn.ModuleList(nn.Sequential(conv(width, width), act, conv(width, width)) for act in activations)
        self.merge = conv(width, width)
        self.tail = nn.Sequential(conv(width, 12), nn.PixelShuffle(2))

    def forward(self, image):
        x = first = self.head(image)
        for block in self.blocks:
            x = block(x) * 0.2 + x
        return self.tail(self.merge(x) + first) + F.interpolate(image, scale_factor=2)


def accelerated(model, **options):
    return vk.accelerate(copy.deepcopy(model), **options)


def images(*shape, device="cpu", dtype=torch.float64, grad=False):
    return torch.rand(shape, dtype=dtype, device=device).requires_grad_(grad)


@contextlib.contextmanager
def heard():
    """The steps that run and the layers that are left, as two lists."""
    steps, left = [], []

    def note(event):
        if isinstance(event, observer.Running):
            steps.append(event.step)
        elif isinstance(event, observer.Left):
            left.append(event)

    with observer.observing(note):
        yield steps, left


def cosines(output):
    return torch.arange(output.numel(), device=output.device).double().cos().view(output.shape)


def outputs_and_gradients(model, inputs, weights=cosines):
    """The loss weighs every element of every output differently."""
    outputs = tree_leaves(model(*inputs))
    leaves = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
    live = [output for output in outputs if output.requires_grad]
    upstream = [weights(each).to(each) for each in live]
    return outputs, torch.autograd.grad(live, leaves, upstream, allow_unused=True) if live else ()


def float64_noise(results):
    """PyTorch's own error. It is all there is of a sum that cancels, as a bias's gradient before a BatchNorm does."""
    peaks = [each.abs().max().item() for each in results if each is not None]
    return max((peak for peak in peaks if peak < 1e-12), default=0)


def assert_same(got, want):
    floor = max(1e-13, 4 * float64_noise(tree_leaves(want)))
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-9 * theirs.abs().max().item() + floor)


def check(model, *inputs, fast=None):
    """Compare float64 values, strides and gradients, with every layer taken. Returns the steps that ran.

    A call that is heard runs its steps. The next is recorded, and the last replayed.
    """
    fast = fast or accelerated(model)

    def compare():
        with policy.taking_everything():
            got = outputs_and_gradients(fast, inputs)
        want = outputs_and_gradients(model, inputs)
        assert_same(got, want)
        for ours, theirs in zip(got[0], want[0], strict=True):
            assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)

    with heard() as (steps, _):
        compare()
    compare()
    compare()
    return steps


def loss_curve(model, batches, steps):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for step in range(steps):
        batch = batches[step % len(batches)]
        loss = F.mse_loss(model(batch), batch[:, :2])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)

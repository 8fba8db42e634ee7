"""What the rewrite fuses, and that it keeps a graph's meaning. Every layer is taken, so the CPU runs these too."""

import pytest
import torch
import torch.nn.functional as F
from models import (
    WIDTH,
    Perceptual,
    UNet,
    Upscaler,
    Written,
    accelerated,
    assert_same,
    check,
    heard,
    images,
    small_vgg,
    with_statistics,
)
from torch import nn

import vggkernels as vk
from vggkernels import runtime
from vggkernels.compiler import policy
from vggkernels.ops.passes import Pass
from vggkernels.planner.problem import Form, Mask


def layers(steps):
    return [step for step in steps if not isinstance(step, Pass)]


def parts(steps):
    return [" ".join(step.parts) for step in steps]


def launches(action):
    problems = []
    with (
        policy.taking_everything(),
        runtime.observing(lambda plan, problem, _: problems.append((plan.kernel, problem))),
    ):
        action()
    return problems


def tap_before_relu(m, x):
    tap = m.a(x)
    return tap.square().mean() + m.b(F.max_pool2d(tap.relu(), 2)).mean()


def tap_after_relu(m, x):
    tap = m.a(x).relu()
    return m.b(F.max_pool2d(tap, 2)), tap.flatten(2) @ tap.flatten(2).mT


def tap_overwritten_by_relu(m, x):
    tap = m.a(x)
    return m.b(F.relu(tap, inplace=True)), tap * 2


def view_sees_relu(m, x):
    y = m.a(x)
    corner = y[:, :, :2]
    y.relu_()
    return m.b(y), corner * 2


def input_changes_before_the_addition(m, x):
    x = x.detach() * 1
    with torch.no_grad():
        y = m.a(x)
        x.mul_(2)
        return y + x


def tap_changes_between_layers(m, x):
    y = m.a(x)
    y[:, 0] = 1
    return m.b(y)


def residual_changes_after_the_addition(m, x):
    skip = x * 2
    y = m.a(x) + skip
    return y * skip.relu_()


def frozen_middle(m, x):
    y = m.a(x).relu()
    with torch.no_grad():
        z = m.b(y).relu()
    return m.c(y) + z


def block_with_projection(m, x):
    y = m.norms[0](m.b(m.a(x).relu()))
    y += m.norms[1](m.c(x))
    return y.relu_()


POOL = "2×2 max-pool"
BODIES = [
    (tap_before_relu, [f"bias ReLU {POOL}", ""]),
    (tap_after_relu, [f"bias ReLU {POOL}", ""]),
    (tap_overwritten_by_relu, ["bias ReLU", ""]),
    (view_sees_relu, ["bias", ""]),
    (input_changes_before_the_addition, ["bias"]),
    (tap_changes_between_layers, ["bias", ""]),
    (residual_changes_after_the_addition, ["bias residual"]),
    (frozen_middle, ["bias ReLU", "ReLU", "bias residual"]),
    (block_with_projection, ["bias ReLU", "BatchNorm", "bias BatchNorm residual ReLU"]),
    (lambda m, x: m.b(F.max_pool2d(m.a(x), 2)), [f"bias {POOL}", ""]),
    (lambda m, x: F.max_pool2d(m.a(x).relu(), 2, ceil_mode=True), ["bias ReLU"]),
    (lambda m, x: m.prelu(0.5 * m.norms[0](m.a(x)) + x.sin()), ["bias BatchNorm ×0.5 residual PReLU"]),
    (lambda m, x: m.a(x) + x.mean((2, 3), keepdim=True), ["bias"]),
    (lambda m, x: m.a(x).relu().mean((2, 3), keepdim=True), ["bias ReLU"]),
    (lambda m, x: m.b(F.dropout(m.a(x), training=False).relu()).view(2, -1), ["bias ReLU", ""]),
]


@pytest.mark.parametrize(("body", "fused"), BODIES)
def test_what_is_fused(body, fused, device):
    model, x = Written(body).to(device), images(2, WIDTH, 6, 7, device=device, grad=True)
    assert parts(layers(check(model, x))) == fused


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("build", [UNet, Upscaler])
def test_image_to_image_networks(build, training, device):
    model = with_statistics(build()).to(device, torch.float64).train(training)
    fast = accelerated(model)
    steps = layers(check(model, images(2, 3, 8, 12, device=device, grad=True), fast=fast))
    assert len(steps) == sum(isinstance(module, nn.modules.conv._ConvNd) for module in model.modules())
    assert any("BatchNorm" in step.parts for step in steps) == (build is UNet and not training)
    assert [step.epilogue.channels_last for step in steps] == [True] * (len(steps) - 1) + [
        build is Upscaler
    ]  # for its shuffle
    assert_same(fast.state_dict(), model.state_dict())


DISTANCES = [
    F.l1_loss,
    lambda a, b: F.mse_loss(a, b.detach(), reduction="sum"),
    lambda a, b: torch.mean(torch.abs(a - b)),
    lambda a, b: ((a - b) ** 2).mean(),
]


@pytest.mark.parametrize("distance", DISTANCES)
def test_distances(distance, device):
    model = Perceptual(small_vgg(), (4, 7), distance).to(device, torch.float64)
    steps = check(model, *(images(2, 3, 7, 6, device=device, grad=True) for _ in range(2)))
    assert sum("distance" in part for part in parts(steps)) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("loss", [F.l1_loss, F.mse_loss])
@pytest.mark.parametrize("side", [2, 128])
def test_a_mean_distance_in_every_precision(side, loss, dtype, device):
    """Small integers and sides of a power of two keep every term exact."""

    def distance(x, weight, target):
        return loss(F.conv2d(x, weight), target)

    def both_ways(function, operands):
        result = function(*operands)
        return result, torch.autograd.grad(result, operands[2], result.new_tensor(512))[0]

    shapes = [(1, 8, side, side), (8, 8, 1, 1), (1, 8, side, side)]
    operands = [torch.randint(-2, 3, shape).to(device, dtype).requires_grad_() for shape in shapes]
    with policy.taking_everything(), heard() as (steps, _):
        got = both_ways(vk.accelerate(distance), operands)
    assert len(steps) == 2
    exact = both_ways(distance, [each.double() for each in operands])
    assert all(torch.equal(ours, want.to(dtype)) for ours, want in zip(got, exact, strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [8, 72, 1032])
def test_lpips_distance_in_every_precision(channels, layout, dtype, device):
    def distance(a, b, weights):
        u, v = (each / (each.square().sum(1, keepdim=True).sqrt() + 1e-3) for each in (a, b))
        return F.conv2d((u - v) ** 2, weights)

    def both_ways(function, operands):
        result = function(*operands)
        return result, *torch.autograd.grad(result, operands, upstream.to(result))

    maps = [torch.randn(3, channels, 5, 3).to(device, dtype, memory_format=layout) for _ in range(2)]
    operands = [each.requires_grad_() for each in (*maps, images(1, channels, 1, 1, device=device, dtype=dtype))]
    upstream, fast = torch.rand(3, 1, 5, 3).to(dtype), vk.accelerate(distance)
    with policy.taking_everything(), heard() as (steps, _):
        got = both_ways(fast, operands)
        assert parts(steps) == ["LPIPS distance"]
        if channels == 8:
            assert not fast(operands[0], operands[0].detach().clone(), operands[2]).any()
    for ours, exact in zip(got, both_ways(distance, [each.double() for each in operands]), strict=True):
        assert (ours.double() - exact).norm() <= max(2 * torch.finfo(dtype).eps, 3e-6) * exact.norm()


@pytest.mark.parametrize("activation", [torch.tanh, torch.sigmoid])
def test_the_input_of_an_activation_that_saves_its_result_may_be_overwritten(activation, device):
    def body(m, x):
        after = activation(before := m.a(x))
        before.detach().mul_(2)
        return m.b(after)

    assert check(Written(body).to(device), images(2, WIDTH, 6, 5, device=device, grad=True))


def test_a_perceptual_loss_needs_no_elementwise_pass_and_saves_no_activation(device):
    model = accelerated(Perceptual(small_vgg(32), (4, 7)).to(device, torch.float64))
    image, target = images(4, 3, 16, 16, device=device, grad=True), images(4, 3, 16, 16, device=device)
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        ran = launches(lambda: model(image, target).backward())
    backward = [(kernel, problem.extras.mask) for kernel, problem in ran if problem.form is Form.transposed]
    assert backward == [("direct", Mask.unpool), ("direct", Mask.apply), ("direct", Mask.none)]
    assert len(ran) == 6 + 3 + 1  # only the last tap's gradient is masked on its own
    own = {tensor.data_ptr() for tensor in (image, target, *model.parameters())}
    assert {tensor.dtype for address, tensor in saved.items() if address not in own} == {torch.uint8, torch.int8}


def test_only_the_gradients_asked_for_are_computed():
    model, x = accelerated(small_vgg().double()), images(1, 3, 4, 4, grad=True)
    forms = [problem.form for _, problem in launches(lambda: torch.autograd.grad(model(x).sum(), x))]
    assert Form.transposed in forms
    assert Form.weight_gradient not in forms


def test_a_layer_before_flatten_writes_what_flatten_would_copy(device):
    model = Written(lambda m, x: m.b(m.a(x)).flatten(1)).to(device, memory_format=torch.channels_last)
    steps = check(model.requires_grad_(False), images(2, WIDTH, 4, 4, device=device))
    assert [step.epilogue.channels_last for step in steps] == [True, False]


def test_a_graph_that_reshapes_in_place_is_left_whole():
    model = Written(lambda m, x: m.a(x).relu().mul(2).unsqueeze_(0))
    assert not check(model, images(1, WIDTH, 4, 4))

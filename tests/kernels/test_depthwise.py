"""The depthwise kernels. Their source runs on the host too, under the plans of a GPU."""

import math
import random
from dataclasses import replace

import pytest
import torch
from oracle import error, integers
from raw_calls import DTYPES, LAYOUTS, Epilogue, Layer, small

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.machine import H100
from vggkernels.planner.problem import Form
from vggkernels.planner.selection import choose
from vggkernels.planner.simt.depthwise import DepthwisePlan, depthwise_plans
from vggkernels.planner.simt.depthwise.stencil import StencilPlan

MOST_PRODUCTS = 1_000_000
WIDTHS = [(1, 1)] * 6 + [(4, 4)] * 3 + [(1, 2), (1, 4), (2, 2), (3, 1), (3, 5), (8, 4)]


def plans_of(call, kind=DepthwisePlan):
    machine = runtime.machine_of(call.device) or replace(H100, multiprocessors=2)
    return [plan for plan in depthwise_plans(call.problem, machine) if isinstance(plan, kind)]


def random_calls(rng, form, device, layers):
    """Each layer in every dtype."""
    while layers:
        widths = rng.choice(WIDTHS)
        groups = rng.choice((2, 3, 4, 4, 8, 8, 20, 36, 72) if widths == (1, 1) else (2, 3, 9))
        layer = Layer.draw(rng, groups, widths, range(1, 22), taps=(1, 2, 3, 3, 4, 5, 7, 7, 11))
        layouts = rng.choice([["pixels"] * 5, ["pixels"] * 5, ["planes"] * 5, rng.choices(LAYOUTS, k=5)])
        layouts[1] = rng.choice(LAYOUTS)
        if math.prod(layer.fine) * math.prod(layer.filter) * groups * math.prod(widths) < MOST_PRODUCTS:
            layers -= 1
            for dtype in DTYPES[:3]:
                yield layer.call(form, dtype, device, layouts, Epilogue.draw(rng, dtype, windows=False))


@pytest.mark.parametrize("form", Form)
def test_random_layers_are_exact_on_every_instance(form, device):
    rng = random.Random(form.value)
    instances, settings = set(), set()
    for call in random_calls(rng, form, device, layers=200):
        plans = plans_of(call)
        rng.shuffle(plans)
        for plan in {(plan.segment_taps, plan.along_y, plan.spread): plan for plan in plans}.values():
            call.check(plan)
            instances.add((call.problem.dtype, plan.vectors, plan.width, plan.segment_taps))
            settings |= {("along y", plan.along_y), ("spread", plan.spread > 1), ("rounds", plan.threads.rounds > 1)}
            settings |= {("partial sums", plan.workspace_bytes > 0)}
    assert len(instances) == 3 * 2 * 4
    assert len(settings) == 7 + (form is Form.weight_gradient)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize(("form", "stride"), [(Form.forward, 1), (Form.forward, 2), (Form.transposed, 1)])
def test_stencils_are_exact(form, stride, side, planar, device):
    rng = random.Random(f"{form} {stride} {side}")
    for dtype in DTYPES[:3] * 4 if planar else DTYPES[:2] * 6:
        padding = (0, rng.randrange(side + 1), rng.randrange(side + 1))
        image = (1, *(rng.randint(max(side - 2 * each, 1) + planar * stride, 17) for each in padding[1:]))
        layer = Layer(
            rng.randint(1, 3), rng.choice((4, 12, 72, 264)), 1, 1, image, (1, side, side), (1, stride, stride), padding
        )
        epilogue = replace(Epilogue.draw(rng, dtype, windows=False), wide=False, residual=False)
        call = layer.call(form, dtype, device, ["planes" if planar else "pixels"] * 5, epilogue)
        plans = plans_of(call, StencilPlan)
        assert {plan.planar for plan in plans} == {planar}
        for plan in (plans[0], plans[-1]):
            call.check(plan)


@pytest.mark.parametrize("layout", ["pixels", "planes"])
@pytest.mark.parametrize("form", Form)
def test_an_infinite_input_reaches_only_the_sums_that_read_it(form, layout, device):
    layer = Layer(1, 4, 1, 1, (1, 11, 11), (1, 5, 5), stride=(1, 2, 2))
    spoiled = (1, 4, 1, 4, 4) if form is Form.transposed else (1, 4, 1, 11, 11)

    def make(*shape):
        values = small(*shape).abs() + 1
        values[..., -1, -1] *= math.inf if shape == spoiled else 1
        return values

    call = layer.call(form, torch.bfloat16, device, [layout] * 5, make=make)
    assert 0 < call.expected[0][1].isinf().double().mean() < 0.3
    for plan in plans_of(call, object):
        call.check(plan)


def test_a_long_weight_gradient_keeps_its_precision_and_its_bits(device):
    layer = Layer(4, 4, 1, 1, (1, 200, 200), (1, 3, 3))
    call = layer.call(
        Form.weight_gradient, torch.float32, device, ["pixels"] * 5, make=lambda *s: torch.rand(s).double()
    )
    gradient, want = call.expected[0]
    for plan in plans_of(call):
        call.launcher(plan)()
        first = gradient.clone()
        call.launcher(plan)()
        assert torch.equal(gradient, first)
        assert error(gradient, want) < 3e-7


@pytest.mark.parametrize("form", Form)
def test_a_depthwise_layer_is_given_to_these_kernels(form):
    layer = Layer(2, 96, 1, 1, (1, 28, 28), (1, 3, 3), padding=(0, 1, 1))
    assert isinstance(
        choose(layer.call(form, torch.bfloat16, "cpu", ["pixels"] * 5).problem, H100), DepthwisePlan | StencilPlan
    )


def test_an_image_beyond_32_bit_offsets_is_left_to_other_kernels():
    problem = Layer(1, 8, 1, 1, (1, 4, 4), (1, 3, 3)).call(Form.forward, torch.half, "cpu", ["planes"] * 5).problem
    far = problem.input._replace(stride=problem.input.stride._replace(c=2**29))
    assert list(depthwise_plans(problem, H100))
    assert not list(depthwise_plans(replace(problem, input=far), H100))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_a_batch_beyond_32_bit_offsets_trains_like_its_one_real_image(layout):
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    image, upstream = (integers((1, 8, 64, 64), torch.bfloat16, "cuda", layout) for _ in range(2))
    weight, bias = (integers(shape, torch.bfloat16, "cuda").requires_grad_() for shape in ((8, 1, 3, 3), (8,)))

    def last_of(images, tensor):
        batch = tensor.new_empty_strided((images, 8, 64, 64), tensor.stride()).zero_()
        batch[-1:] = tensor
        return batch

    def step(images):
        input = last_of(images, image).requires_grad_()
        output = vk.conv2d(input, weight, bias, padding=1, groups=8, activation="relu")
        input_gradient, *others = torch.autograd.grad(output, (input, weight, bias), last_of(images, upstream))
        return output[-1].detach().clone(), input_gradient[-1].clone(), *others

    with runtime.recording() as plans:
        got = step(66_000)
    assert sum(isinstance(plan, DepthwisePlan | StencilPlan) for plan in plans) == 3
    torch.testing.assert_close(got, step(1), rtol=0, atol=0)

"""The kernel for 1×1 filters, and for transposed ones that are as wide as their stride."""

import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from oracle import ERROR_LIMITS, PRECISIONS, error
from raw_calls import LAYOUTS, Epilogue, Layer, small

from vggkernels.planner.machine import H100
from vggkernels.planner.problem import Activation, Form
from vggkernels.planner.selection import choose
from vggkernels.planner.sm90.single_tap import GROUPS, single_tap_plans
from vggkernels.planner.sm90.single_tap.tiles import REGISTERS, Access

PLANES, PIXELS = ["planes"] * 5, ["pixels"] * 5
ONE = (1, 1, 1)
KINDS = [("fp16", False), ("bf16", False), ("tf32", False), ("tf32", True)]


def call_of(layer, form, precision, device, layouts, epilogue=None, make=small):
    call = layer.call(form, PRECISIONS[precision], device, layouts, epilogue, make)
    call.problem = replace(call.problem, tf32=precision == "tf32")
    return call


def random_call(rng, precision, planar, device):
    form = rng.choice((Form.forward, Form.transposed))
    inputs, outputs = (
        rng.choice((8, 16, 24, 72, 200, 1096)),
        rng.choice((8, 24, 40, 64, 72, 88, 120, 184, 248, 264, 312)),
    )
    outputs += (form is Form.forward) * rng.choice((0, 0, 0, 3))
    image = (rng.choice((1, 1, 2)), rng.choice((2, 3, 12)), rng.choice((2, 6, 13)))
    layouts = list(PLANES if planar else PIXELS)
    layouts[2:4] = (rng.choice((layouts[2], rng.choice(LAYOUTS))) for _ in range(2))
    step = rng.choice((ONE, ONE, (1, 2, 2), (2, 1, 3))) if planar or form is Form.transposed else ONE
    fine = tuple(side * each for side, each in zip(image, step, strict=True))
    widths, taps = ((outputs, inputs), step) if form is Form.transposed else ((inputs, outputs), ONE)
    epilogue = replace(Epilogue.draw(rng, PRECISIONS[precision], windows=False), wide=False)
    if epilogue.activation is Activation.prelu:
        epilogue.activation = Activation.leaky_relu
    return call_of(Layer(rng.randint(1, 4), 1, *widths, fine, taps, step), form, precision, device, layouts, epilogue)


@pytest.mark.parametrize(("kind", "planar"), KINDS)
def test_random_layers_are_exact_on_every_plan(kind, planar, device):
    """Without a Hopper card, this shows only that the layers reach every instance."""
    rng, plans = random.Random(f"{kind} {planar}"), []
    for _ in range(60):
        call = random_call(rng, kind, planar, device)
        plans += (
            own := list(
                single_tap_plans(call.problem, replace(H100, multiprocessors=rng.choice((1, 8)), cluster_blocks=()))
            )
        )
        assert own, call.problem
        if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
            for plan in random.Random(len(plans)).sample(own, min(len(own), 8)):
                call.check(plan)
    assert {(plan.access.planar, plan.columns) for plan in plans} == {
        (planar, each) for each in REGISTERS[PRECISIONS[kind].itemsize]
    }
    assert {(plan.stage_offset > 0, plan.resident) for plan in plans} == {(False, False), (True, False), (True, True)}
    assert {plan.groups for plan in plans} == set(GROUPS[planar])
    assert {plan.cluster for plan in plans} == set(product((1,) if planar else (1, 2), (1, 2)))
    seen = Access(*map(set, zip(*(plan.access for plan in plans), strict=True)))
    assert seen.output_vectors == {True, False}
    assert seen.weights_across == {False, kind != "tf32"}
    assert set(map(bool, seen.packed_bytes)) == {False, kind == "tf32"}
    assert (seen.output_pairs, seen.tma_store) == ({False, planar}, {False, not planar})
    assert seen.row_bytes == ({128} if planar else {32, 64, 128})
    assert not planar or seen.input_vectors == {True, False}


@pytest.mark.hopper
@pytest.mark.parametrize(("kind", "planar"), KINDS)
def test_a_long_sum_keeps_its_precision_and_an_infinity_its_pixel(kind, planar):
    def make(*shape):
        return torch.randn(shape).to(PRECISIONS[kind]).double()

    call = call_of(
        Layer(3, 1, 4104, 72, (1, 10, 10), ONE), Form.forward, kind, "cuda", PLANES if planar else PIXELS, make=make
    )
    call.operands[0][-1, -1, 0, -1, -1] = torch.inf
    want = call.expected[0][1].movedim(1, -1).flatten(0, -2)
    for plan in single_tap_plans(call.problem, H100):
        call.launcher(plan)()
        output = call.operands[3].movedim(1, -1).flatten(0, -2)
        assert error(output[:-1], want[:-1]) < ERROR_LIMITS[kind]
        assert output[-1].isinf().all()


@pytest.mark.parametrize(
    ("layer", "form"),
    [
        (Layer(1, 1, 8, 8, (1, 4, 4), ONE, padding=(0, 1, 0)), Form.forward),
        (Layer(1, 1, 8, 8, (1, 4, 4), ONE, stride=(1, 2, 2)), Form.transposed),
        (Layer(1, 1, 8, 8, (1, 5, 4), (1, 2, 2), stride=(1, 2, 2)), Form.transposed),
        (Layer(1, 1, 8, 8, (1, 4, 4), (1, 2, 2), stride=(1, 2, 2), flipped=True), Form.transposed),
        (Layer(1, 2, 8, 8, (1, 4, 4), ONE), Form.forward),
    ],
    ids=["padded", "with gaps", "with a row to spare", "flipped", "grouped"],
)
def test_other_geometries_are_left_to_other_kernels(layer, form):
    assert not list(single_tap_plans(call_of(layer, form, "bf16", "cpu", PIXELS).problem, H100))


@pytest.mark.parametrize(("kind", "planar"), KINDS)
@pytest.mark.parametrize("widths", [(24, 144), (256, 64), (1024, 512)])
def test_a_layer_of_many_pixels_gets_a_plan_that_is_nearly_the_best_by_the_model(kind, planar, widths):
    layer = Layer(2, 1, *widths, (1, 28, 28), ONE)
    problem = call_of(layer, Form.forward, kind, "cpu", PLANES if planar else PIXELS).problem
    chosen, times = (
        choose(problem, H100),
        {plan: plan.nanoseconds(problem, H100) for plan in single_tap_plans(problem, H100)},
    )
    assert times[chosen] <= 1.05 * min(times.values())


def test_the_taps_of_a_single_output_are_not_taken_for_further_outputs():
    """The kernel would step through them by the stride of the outputs, which is 0 where there is only one."""

    def plans(outputs):
        layer = Layer(2, 1, outputs, 64, (1, 8, 8), (1, 2, 2), (1, 2, 2))
        return list(single_tap_plans(call_of(layer, Form.transposed, "tf32", "cpu", PIXELS).problem, H100))

    assert plans(2)
    assert not plans(1)


@pytest.mark.parametrize("role", [2, 3], ids=["output", "residual"])
def test_a_result_of_the_other_layout_is_left_to_kernels_that_transpose(role):
    layouts = ["planes" if index == role else "pixels" for index in range(5)]
    call = call_of(Layer(2, 1, 64, 80, (1, 40, 40), ONE), Form.forward, "fp16", "cpu", layouts, Epilogue(residual=True))
    assert (call.problem.output, call.problem.extras.residual)[role - 2].stride.x == 1
    assert any(single_tap_plans(call.problem, H100))
    assert choose(call.problem, H100).kernel != "single_tap"

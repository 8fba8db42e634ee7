"""The gathering kernels: on a GPU, and from the same source on the CPU."""

import math
import random
from dataclasses import replace

import pytest
import simulator
import torch
from oracle import ERROR_LIMITS, PRECISIONS, error
from raw_calls import LAYOUTS, Epilogue, Layer, small

from vggkernels import runtime
from vggkernels.planner.machine import H100
from vggkernels.planner.problem import Form
from vggkernels.planner.sm80.gather import gather_plans, gemm
from vggkernels.planner.sm80.gather.band import WIDTHS, band_plans
from vggkernels.planner.sm80.gather.gemm import gemm_plan
from vggkernels.planner.sm80.gather.patch_gradient import patch_gradient_plans
from vggkernels.planner.sm80.gather.product import LoadMode, Loads, load_choices_of, operands_of, strides_of
from vggkernels.planner.sm80.gather.scatter import scatter_plans
from vggkernels.planner.sm80.gather.shapes import MOST_STAGES, PLANAR_SHAPES, SHAPES
from vggkernels.planner.sm80.gather.stem import stem_plans

PLANES, PIXELS = ["planes"] * 5, ["pixels"] * 5
forms = pytest.mark.parametrize("form", Form, ids=lambda form: form.name)


@pytest.fixture(scope="session")
def simulated_gather(tmp_path_factory):
    return simulator.build(tmp_path_factory.mktemp("simt"), "gather")


class Bench:
    """A device and a precision."""

    def __init__(self, device, precision):
        self.device, self.precision, self.dtype = device, precision, PRECISIONS[precision]
        self.machine = runtime.machine_of(torch.device(device, 0)) or H100

    def call(self, layer, form, layouts, epilogue=None, make=small):
        call = layer.call(form, self.dtype, self.device, layouts, epilogue, make)
        call.problem = replace(call.problem, tf32=self.precision == "tf32")
        return call

    def plans(self, call):
        """The fastest of each kernel, and the one that splits its sums most."""
        plans = list(gather_plans(call.problem, self.machine))
        plans.sort(key=lambda plan: plan.estimate(call.problem, self.machine).nanoseconds)
        fastest = {plan.kernel: plan for plan in reversed(plans)}
        return {*fastest.values(), max(plans, key=lambda plan: getattr(plan, "split_k", 0))}

    def cases(self, count):
        return range(count if self.device == "cpu" else 2 * count)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request, monkeypatch, precision):
    if request.param == "simulated":
        for name, kernel in vars(request.getfixturevalue("simulated_gather")).items():
            if name.startswith("gather"):
                monkeypatch.setattr(runtime._C, name, kernel, raising=False)
    bench = Bench("cpu" if request.param == "simulated" else "cuda", precision)
    if bench.machine.capability < (75 if precision == "fp16" else 80):
        pytest.skip(f"this card has no tensor cores for {precision}")
    return bench


def random_gemm(rng, problem, machine, index):
    """Any plan that the kernel must be able to run, sensible or not."""
    load_modes = [
        LoadMode.vectors if operand.has_vectors and rng.random() < 0.7 else rng.choice(list(LoadMode)[1:])
        for operand in operands_of(problem)
    ]
    load_modes = Loads(*load_modes)
    if index < PLANAR_SHAPES and (planar := [loads for loads in load_choices_of(problem) if loads.planar]):
        load_modes = rng.choice([load_modes, *planar])
    stride = rng.choice(sorted(strides_of(problem)))
    plan = gemm_plan(problem, machine, index, load_modes, rng.choice((1, 1, 2, 3)), stride)
    stages = rng.randint(2, MOST_STAGES)
    shared_bytes = SHAPES[index].shared_bytes(stages, load_modes.across_sum(problem.form))
    if rng.random() < 0.5 and shared_bytes <= machine.shared_bytes:
        return replace(plan, stages=stages, shared_bytes=shared_bytes)
    return plan


@forms
def test_any_geometry_on_every_block_shape(bench, form):
    rng, ran = random.Random(f"{bench.precision} {form}"), []
    shapes = range(bench.precision == "fp32", len(SHAPES))
    for case in bench.cases(20):
        vectors = case % 3 == 0
        widths = [rng.choice((8, 8, 16, 40) if vectors else (1, 3, 4, 8, 21, 70)) for _ in range(2)]
        layer = Layer.draw(
            rng, rng.choice((1, 1, 1, 2, 3)), widths, taps=(1, 2, 3, 3, 4) if max(widths) < 40 else (1, 2)
        )
        layouts = PIXELS if vectors else [rng.choice(LAYOUTS) for _ in range(5)]
        call = bench.call(layer, form, layouts, Epilogue.draw(rng, bench.dtype, windows=False))
        plan = random_gemm(rng, call.problem, bench.machine, shapes[case % len(shapes)])
        if plan.shared_bytes <= bench.machine.shared_bytes:
            call.check(plan)
            ran.append(plan)
    assert {plan.input.load_mode for plan in ran} | {plan.other.load_mode for plan in ran} == set(LoadMode)
    assert {plan.split_k > 1 for plan in ran} == {True, False}


@forms
@pytest.mark.parametrize("precision", ["tf32"], indirect=True)
def test_planar_tiles(bench, form):
    rng, ran = random.Random(form.name), set()
    for case in bench.cases(12):
        layer = Layer.draw(rng, rng.choice((1, 1, 2)), rng.choices((5, 16, 40), k=2), (4, 6, 7, 8), (1, 2, 3))
        if case % 2:
            layer = replace(
                layer, fine=(1, 6, rng.choice((6, 7))), filter=(1, 1, 1), stride=(1, 1, 1), padding=(0, 0, 0)
            )
        call = bench.call(layer, form, PLANES, Epilogue.draw(rng, bench.dtype, windows=False))
        for load_modes in load_choices_of(call.problem):
            if load_modes.planar:
                call.check(
                    gemm_plan(call.problem, bench.machine, case % PLANAR_SHAPES, load_modes, 1, call.problem.stride)
                )
                ran.add(load_modes.input)
    assert ran == {LoadMode.vectors, LoadMode.across}


@pytest.mark.parametrize("form", [Form.transposed, Form.weight_gradient], ids=lambda form: form.name)
@pytest.mark.parametrize("precision", ["fp16"], indirect=True)
def test_scattered_results_go_through_the_workspace(bench, form, monkeypatch):
    monkeypatch.setattr(gemm, "MANY_RESULTS", 100)
    call = bench.call(Layer(2, 2, 12, 9, (1, 7, 8), (1, 4, 4), (1, 3, 3)), form, PLANES, Epilogue(bias=True))
    plan = min(gemm.gemm_plans(call.problem, bench.machine), key=lambda plan: plan.split_k)
    assert (plan.split_k, plan.parts) == (1, True)
    call.check(plan)


def thin_call(bench, rng, form, thin_input):
    """A layer with few channels on one side. Where the form reads it the other way round, its stride is 1."""
    widths = [rng.randint(1, 4), rng.choice((2, 8, 16, 24, 37, 72, 136))]
    natural = (form is Form.forward) == thin_input
    layer = Layer.draw(rng, 1, widths if natural else widths[::-1], sides=(3, 4, 8, 12, 16, 21))
    if not natural:
        layer.stride = (1, 1, 1)
    layouts = rng.choice([PLANES, PIXELS, [rng.choice(LAYOUTS) for _ in range(5)]])
    epilogue = Epilogue.draw(rng, bench.dtype, windows=False)
    epilogue.residual &= not thin_input
    return bench.call(layer, form, layouts, epilogue)


@pytest.mark.parametrize("plans", [stem_plans, scatter_plans], ids=["stem", "scatter"])
def test_few_channels(bench, plans):
    rng, ran = random.Random(f"{bench.precision} {plans.__name__}"), []
    for case in bench.cases(40):
        backwards = (case % 4 == 0) == (plans is stem_plans)
        call = thin_call(bench, rng, Form.transposed if backwards else Form.forward, plans is stem_plans)
        if offered := list(plans(call.problem, bench.machine)):
            plan = rng.choice(offered)
            ran.append(replace(plan, blocks=rng.choice((1, plan.blocks))))
            call.check(ran[-1])
    widths = {plan.channels if plans is stem_plans else plan.columns for plan in ran}
    assert len(ran) >= 20
    assert widths == ({32} if bench.precision == "fp32" else {32, 64})


def with_any_split(rng, plan):
    return replace(plan, split_k=rng.choice((1, min(2, plan.split_k), plan.split_k)))


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"], indirect=True)
def test_weight_gradient_of_few_channels(bench):
    rng, ran = random.Random(bench.precision), []
    for _ in bench.cases(24):
        widths = rng.randint(1, 4), rng.choice((1, 8, 24, 37, 72))
        layer = Layer.draw(rng, 1, widths, sides=(3, 8, 12, 21, 34), taps=(1, 2, 3, 3, 5, 7))
        epilogue = Epilogue(wide=bench.dtype.itemsize == 2 and layer.batch == 2)
        call = bench.call(layer, Form.weight_gradient, rng.choice([PIXELS, rng.choices(LAYOUTS, k=5)]), epilogue)
        if offered := list(patch_gradient_plans(call.problem, bench.machine)):
            ran.append(with_any_split(rng, rng.choice(offered)))
            call.check(ran[-1])
    assert {plan.channels for plan in ran} == {32, 64}
    assert {plan.split_k > 1 for plan in ran} == {True, False}


@forms
@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32"], indirect=True)
def test_narrow_groups(bench, form):
    rng, ran = random.Random(f"{bench.precision} {form}"), set()
    for case in bench.cases(16):
        width = WIDTHS[case % 4]
        layer = Layer.draw(
            rng, rng.choice((2, 3, max(2, 48 // width))), (width, width), (3, 6, 11, 19), (1, 2, 3, 3, 4)
        )
        layouts = PIXELS if case // 4 % 2 else rng.choices(LAYOUTS, k=5)
        call = bench.call(layer, form, layouts, Epilogue.draw(rng, bench.dtype, windows=False))
        if offered := [*band_plans(call.problem, bench.machine), *patch_gradient_plans(call.problem, bench.machine)]:
            plan = rng.choice(offered)
            call.check(with_any_split(rng, plan) if form is Form.weight_gradient else plan)
            ran |= {width, plan.input is LoadMode.vectors}
    assert ran == {*WIDTHS, True, False}


LAYERS = {
    "stem": Layer(1, 1, 3, 16, (1, 23, 27), (1, 7, 7), (1, 2, 2), (0, 3, 3)),
    "groups": Layer(2, 3, 8, 8, (1, 6, 7), (1, 3, 3), padding=(0, 1, 1)),
    "groups of four": Layer(1, 4, 4, 4, (1, 8, 7), (1, 3, 3), (1, 2, 2)),
    "one coarse pixel": Layer(3, 1, 24, 10, (1, 4, 4), (1, 4, 4)),
    "long filter": Layer(1, 1, 1, 2, (1, 1, 700), (1, 1, 300), (1, 1, 40), (0, 0, 20)),
    "many pixels": Layer(1, 1, 8, 8, (1, 1, 1300), (1, 1, 1)),
}


@forms
@pytest.mark.parametrize("precision", ["fp16", "fp32"], indirect=True)
@pytest.mark.parametrize("name", LAYERS)
def test_planned_layers(bench, form, name):
    call = bench.call(LAYERS[name], form, PIXELS if bench.precision == "fp16" else PLANES)
    for plan in bench.plans(call):
        call.check(plan)


@forms
@pytest.mark.parametrize("name", ["stem", "groups", "groups of four"])
def test_special_values_reach_exactly_the_results_that_read_them(bench, form, name):
    layer = replace(LAYERS[name], padding=(0, 0, 0))

    def make(*shape):
        values = small(*shape)
        if shape[2:] != layer.filter:
            values[0, 0, 0, 0, 0], values[-1, -1, 0, -1, -1], values[0, 1, 0, -1, 2] = math.nan, math.inf, -math.inf
        return values

    call = bench.call(layer, form, PIXELS, make=make)
    for plan in bench.plans(call):
        call.check(plan)


@forms
@pytest.mark.parametrize("name", ["stem", "groups"])
def test_error_is_small_and_unbiased_at_any_scale(bench, form, name):
    scale = 1 if bench.precision == "fp16" else 2.0**-50
    call = bench.call(
        LAYERS[name], form, PIXELS, make=lambda *shape: torch.rand(shape).to(bench.dtype).double() * scale
    )
    ((got, want),) = call.expected
    for plan in bench.plans(call):
        call.launcher(plan)()
        assert error(got, want) <= ERROR_LIMITS[bench.precision], plan
        assert abs(got.cpu().double().sum() / want.sum() - 1) <= ERROR_LIMITS[bench.precision] / 2, plan


@forms
@pytest.mark.parametrize("bench", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", ["stem", "groups"])
def test_layers_that_fill_the_card_keep_the_error_limit_and_repeat(bench, form, name):
    layer = replace(LAYERS[name], batch=6, fine=(1, 150, 133))
    call = bench.call(layer, form, PLANES, make=lambda *shape: (torch.rand(shape) / 4).to(bench.dtype).double())
    ((got, want),) = call.expected
    for plan in bench.plans(call):
        run = call.launcher(plan)
        run()
        first = got.clone()
        assert error(first, want) <= ERROR_LIMITS[bench.precision], plan
        for _ in range(20):
            run()
            assert torch.equal(got, first), plan

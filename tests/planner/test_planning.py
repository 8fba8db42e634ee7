"""Plans, checked without a GPU against the addressing that the tiled kernel performs."""

import itertools
import random
from dataclasses import replace

import fuzzer
import numpy as np
import pytest
import torch

from vggkernels.planner.arguments import ExtraOperands, Layer, Operands, dense
from vggkernels.planner.describe import describe_weight_gradient
from vggkernels.planner.machine import H100, H200
from vggkernels.planner.plans import ROW_BYTES, DirectPlan, Pixels
from vggkernels.planner.problem import Dtype
from vggkernels.planner.registry import WIDE_CHANNELS, candidates, refusals
from vggkernels.planner.relaying import copies_first
from vggkernels.planner.selection import choose, ranked
from vggkernels.planner.sm90.matvec import MatvecPlan
from vggkernels.planner.sm90.stream import StreamPlan
from vggkernels.planner.sm90.tiled.loading import MAX_PACKED_INPUT_BYTES, Loader
from vggkernels.planner.sm90.tiled.plan import Schedule, TiledPlan
from vggkernels.planner.sm90.tiled.shared_memory import BARRIER_BYTES, CAPACITY
from vggkernels.planner.sm90.weight_gradient import HALO, STEP_BYTES, TILE_WIDTH, UNIT, weight_gradient_plans


def planned(shape, outputs, precision="fp16", layout="nhwc", machine=H100, **options):
    problem = fuzzer.problem_of(
        fuzzer.Case(shape, outputs, layout if len(shape) == 4 else "nchw", True, options, 0), precision
    )
    return problem, choose(problem, machine)


def tiled_plans(precision):
    for case, plans in fuzzer.schedule(precision)[0]:
        problem = fuzzer.problem_of(case, precision)
        yield from ((problem, plan) for plan in plans if isinstance(plan, TiledPlan))


def pixels_of(box):
    return np.indices(box).reshape(3, -1).T


def boxed_plans(precision):
    return ((problem, plan) for problem, plan in tiled_plans(precision) if plan.tiling.style != "run")


def test_each_tap_of_each_output_reads_its_own_input_pixel(precision):
    for problem, plan in boxed_plans(precision):
        tiling, side = plan.tiling, 3 if plan.loading.taps == 9 else 1
        slot = np.full((tiling.box.volume, 3), -1)
        slot[pixels_of(tiling.box) @ tiling.row_step] = pixels_of(tiling.box)
        part = pixels_of(tiling.part)
        columns = part @ tiling.column_step
        assert len(set(columns)) == len(columns)
        assert columns.max() < tiling.columns
        for start, y, x in itertools.product({Pixels(0, 0, 0), tiling.second_part}, range(side), range(side)):
            shift = x if tiling.shifts > 1 else 0
            first_row = np.add(start, (0, y, x - shift)) @ tiling.row_step
            read = slot[first_row + columns // 8 * tiling.octet_step + columns % 8] + (0, 0, shift)
            wanted = part + start + (0, y, x)
            if tiling.style == "wrapped":  # the zero right of a row is the zero left of the next
                beyond = wanted[:, 2] == problem.input.size.x + 1
                wanted[beyond] += (0, 1, -problem.input.size.x - 1)
            assert (read == wanted).all(), plan


def test_tiles_cover_the_output_and_keep_pooling_windows_whole(precision):
    for problem, plan in boxed_plans(precision):
        tiling, size, pool = plan.tiling, problem.output.size, problem.pool
        assert (np.multiply(tiling.tile, tiling.tiles) >= (size.n, size.y * pool, size.x * pool)).all()
        assert tiling.tile.volume == tiling.part.volume * (2 if plan.schedule is Schedule.cooperative_pixels else 1)
        assert tiling.part.y % pool == tiling.part.x % pool == 0


def test_shared_memory_holds_everything_that_is_read(precision):
    for _, plan in tiled_plans(precision):
        tiling, (inputs, weights, stages, raw_boxes, _, _, barriers, total) = plan.tiling, plan.shared
        assert (
            max(weights.end, stages.end)
            <= raw_boxes.offset
            <= raw_boxes.end
            <= barriers
            <= total - BARRIER_BYTES
            <= CAPACITY - BARRIER_BYTES
        )
        assert inputs.end <= weights.offset
        assert plan.ranks > 1 or weights.end <= stages.offset
        assert all(value % 1024 == 0 for pipeline in (inputs, weights, stages) for value in pipeline[:2])
        last_tap = (
            tiling.row_step.dot(Pixels(0, 2, 2 * (tiling.shifts == 1))) if plan.loading.taps > tiling.shifts else 0
        )
        rows = tiling.row_step.dot(tiling.second_part) + last_tap + (tiling.columns // 8 - 1) * tiling.octet_step + 8
        assert inputs.end - inputs.slot_bytes + rows * ROW_BYTES <= total


def test_aligned_raw_boxes_contain_every_tiles_box(precision):
    transposing = [(problem, plan) for problem, plan in tiled_plans(precision) if plan.shared.raw_box_width]
    assert transposing
    for problem, plan in transposing:
        corners = np.arange(plan.tiling.tiles.x) * plan.tiling.tile.x - problem.padding.x
        assert (corners % (16 // problem.dtype.bytes) + plan.tiling.box.x <= plan.shared.raw_box_width).all()
        assert plan.shared.raw_box_width * plan.tiling.box.y * 16 <= plan.shared.raw_boxes.slot_bytes


def test_every_3x3_and_linear_layer_has_a_hopper_plan_with_a_small_workspace(precision):
    rng = random.Random(0)
    for _ in range(60):
        sides = [round(2 ** rng.uniform(0, 9)) for _ in range(2)] if rng.random() < 0.7 else []
        batch, inputs, outputs = (round(2 ** rng.uniform(0, most)) for most in (5, 10, 11))
        options = {"padding": 1} if sides else {}
        problem, plan = planned((batch, inputs, *sides), outputs, precision, rng.choice(["nchw", "nhwc"]), **options)
        assert fuzzer.is_hopper(plan) or min(inputs, outputs) < WIDE_CHANNELS
        assert not isinstance(plan, DirectPlan)
        assert plan.workspace_bytes <= 2 * problem.weight.elements * problem.dtype.bytes + 32e6


def test_a_large_input_is_never_copied(precision):
    problem, _ = planned((16, 64, 224, 224), 64, precision, "nchw", padding=1)
    assert problem.input.elements * problem.dtype.bytes > MAX_PACKED_INPUT_BYTES
    assert not any(plan.loading.pack_input for plan in candidates(problem, H100) if isinstance(plan, TiledPlan))


def test_small_batches_stream_and_large_ones_tile():
    assert isinstance(planned((1, 4096), 1024)[1], MatvecPlan)
    assert isinstance(planned((8, 4096), 1024)[1], StreamPlan)
    assert isinstance(planned((12, 20000), 4000)[1], StreamPlan)  # it keeps up with an H100's DRAM
    assert isinstance(planned((12, 20000), 4000, machine=H200)[1], TiledPlan)  # but not with an H200's
    assert isinstance(planned((4096, 4096), 1024)[1], TiledPlan)


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}, {"dilation": 30, "padding": 30}])
def test_dense_layers_of_any_geometry_run_on_wgmma(options):
    assert isinstance(planned((8, 256, 64, 64), 256, **options)[1], TiledPlan)


@pytest.mark.parametrize("options", [{"stride": 9}, {"dilation": 200, "padding": 200}])
def test_another_kernel_takes_what_is_beyond_tma(options):
    problem, plan = planned((1, 64, 300, 300), 64, **options)
    assert not isinstance(plan, TiledPlan | DirectPlan)
    assert "TMA's limits" in refusals(problem, H100)["tiled"]
    assert plan.kernel not in refusals(problem, H100)


def test_stages_can_be_forced_as_far_as_they_fit():
    _, plan = planned((16, 256, 56, 56), 256, padding=1)
    assert plan.with_stages(2).shared.weights.slots == 2
    assert plan.with_stages(2).shared.bytes < plan.shared.bytes
    with pytest.raises(ValueError, match="shared memory"):
        plan.with_stages(24)


@pytest.mark.parametrize(
    ("precision", "capability", "has_mma"),
    [("fp16", 70, False), ("fp16", 75, True), ("bf16", 75, False), ("tf32", 75, False), ("fp32", 75, False)]
    + [(name, capability, True) for name in ("bf16", "tf32", "fp32") for capability in (80, 89, 120)],
)
def test_a_card_gets_only_instructions_that_it_has(precision, capability, has_mma):
    for shape in ((1, 64, 16, 16), (1, 25088)):
        _, plan = planned(shape, 64, precision, machine=replace(H100, capability=capability))
        assert not fuzzer.is_hopper(plan)
        assert isinstance(plan, DirectPlan) != has_mma


@pytest.mark.parametrize(("capability", "shared_bytes"), [(75, 64 * 1024), (80, 163 * 1024), (86, 99 * 1024)])
@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2), (11, 4)])
def test_mma_plans_fit_each_cards_shared_memory(capability, shared_bytes, taps, stride):
    x, w = torch.empty(2, 128, 56, 56).half(), torch.empty(64, 128, taps, taps).half()
    card = replace(H100, capability=capability, shared_bytes=shared_bytes)
    plans = ranked(fuzzer.forward_problem(x, w, stride=stride), card)
    assert max(plan.shared_bytes for plan in plans) <= shared_bytes


@pytest.mark.parametrize("rows", [1, 3, 12])
def test_a_pipeline_that_warps_fill_uses_at_most_half_of_its_barriers(precision, rows):
    problem, _ = planned((rows, 4995), 1944, precision)
    slots = [
        plan.shared.inputs.slots
        for plan in candidates(problem, H100)
        if isinstance(plan, TiledPlan) and plan.loading.loader is Loader.planes
    ]
    assert max(slots) == 16


@pytest.mark.parametrize(("dtype", "tf32"), [(Dtype.bfloat16, False), (Dtype.float32, True), (Dtype.float32, False)])
def test_a_wide_weight_gradient_runs_on_wgmma_in_every_layout(dtype, tf32):
    def problem(channels, channels_last):
        images = dense((16, channels, 28, 28), 2, channels_last)
        layer, shape = Layer(2, padding=1, tf32=tf32), (channels, channels, 3, 3)
        return describe_weight_gradient(
            Operands(dtype, images, images), ExtraOperands(), True, layer, shape, False
        ).problem

    assert choose(problem(256, True), H100).kernel == "weight_gradient"
    assert copies_first(problem(256, False), H100) == (True, True)
    assert (choose(problem(8, True), H100).kernel == "weight_gradient") <= (tf32 or dtype is Dtype.bfloat16)
    assert copies_first(problem(3, False), H100) == (False, False)


@pytest.mark.parametrize("height", [4, 8, 12, 16])
def test_compute_sanitizer_finds_a_weight_gradients_last_tile_in_bounds(height):
    """It takes an operand of wgmma to be contiguous, whatever the descriptor's strides are."""
    images = dense((512, 64, height, 64), 2, True)
    operands, layer = Operands(Dtype.bfloat16, images, images), Layer(2, padding=1)
    problem = describe_weight_gradient(operands, ExtraOperands(), True, layer, (64, 64, 3, 3), False).problem
    plans = [plan for plan in weight_gradient_plans(problem, H100) if plan.tile_rows == height]
    last_step = (height * TILE_WIDTH + height * (TILE_WIDTH + HALO)) * ROW_BYTES  # of the last warpgroup, in a slot
    assert plans
    for plan in plans:
        read = plan.pipeline.end - plan.pipeline.slot_bytes + last_step + plan.units * UNIT * STEP_BYTES
        assert read <= plan.shared_bytes <= CAPACITY

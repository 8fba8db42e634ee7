"""The plans and the cost of the implicit GEMM. A plan picks a block shape, load modes and a split."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vggkernels.planner.estimate import LINE_BYTES, SECTOR_BYTES, Estimate
from vggkernels.planner.limits import MAX_COUNT, MAX_STEPS
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, Math, Plan, Settings, ceil_div, round_up
from vggkernels.planner.problem import VECTOR_BYTES, Form, Problem, Triple
from vggkernels.planner.sm80 import SIDE, SLICE_BYTES, SLICES
from vggkernels.planner.sm80.gather.cost import (
    PASS_NS,
    Work,
    instructions_per_fragment,
    launch_estimate,
    memory_ns,
    parts_ns,
    products_per_mma,
)
from vggkernels.planner.sm80.gather.limits import workspace_limit
from vggkernels.planner.sm80.gather.product import (
    LoadMode,
    Loads,
    Operand,
    Product,
    load_choices_of,
    operands_of,
    product_of,
    strides_of,
)
from vggkernels.planner.sm80.gather.shapes import MOST_STAGES, PLANAR_SHAPES, SHAPES, THREADS, WARPS, Shape
from vggkernels.planner.sm80.gather.tiling import FEW_CHANNELS

BOUNDS_BITS = 30
MAX_RUNS = 256  # the most steps that one block may add up in full fp32
MANY_RESULTS = 100_000  # from this many, scattered stores take longer than a second kernel does
WIDEST_WASTE = 1.7  # shapes that pad the matrices this much more than the tightest are not worth a plan
# Instructions of one warp.
BLOCK_INSTRUCTIONS, STEP_INSTRUCTIONS, QUAD_INSTRUCTIONS = 275, 80, 55
VECTOR_INSTRUCTIONS, ELEMENT_INSTRUCTIONS = 8, 7
BLOCK_NS, STEP_NS = 900, 200  # of chains of dependent instructions and barriers


class Source(NamedTuple):
    load_mode: LoadMode
    offset: int


@dataclass(frozen=True)
class GemmPlan(Plan):
    kernel: str
    math: Math
    shape: int
    planar: bool
    stages: int
    split_k: int
    parts: bool
    channels: int
    stride: Triple
    input: Source
    other: Source
    shared_bytes: int
    product: Product
    workspace_bytes: int = 0

    @property
    def tile(self) -> tuple[int, int]:
        return SHAPES[self.shape][:2]

    @property
    def settings(self) -> Settings:
        return Settings(self.tile, self.stages, self.split_k)

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        shape, product, size = SHAPES[self.shape], self.product, problem.dtype.bytes
        steps = ceil_div(shape.steps(round(product.mean_length), size), self.split_k)
        operands, load_modes = operands_of(problem), (self.input.load_mode, self.other.load_mode)
        used = (min(shape.rows, product.rows), min(shape.columns, product.columns))
        planars = self.planar, self.planar and problem.form is Form.weight_gradient
        fills = [
            _fill(operand, load_mode, planar, lines * SLICES * SLICE_BYTES, real / lines, machine)
            for operand, load_mode, planar, lines, real in zip(
                operands, load_modes, planars, shape[:2], used, strict=True
            )
        ]
        fill = fills[0].and_then(fills[1])
        fragments = SLICES * (shape.rows * WARPS // shape.row_warps + shape.columns * shape.row_warps) / SIDE
        products = SLICES * shape.rows * shape.columns / (SIDE * 8) * products_per_mma(self.math)
        instructions = WARPS * STEP_INSTRUCTIONS + fragments * instructions_per_fragment(self.math) + products
        quads = shape.rows * shape.columns / (4 * WARP)
        latency = memory_ns(machine)
        residuals = quads / WARPS * bool(problem.extras.residual)  # a warp waits for each in turn
        resident = machine.resident_blocks(THREADS, shape.registers(self.math), self.shared_bytes)
        blocks = shape.tiles(product) * self.split_k
        # The phases of a transposed layer differ in length, and a few waves cannot even that out.
        longest = ceil_div(shape.steps(product.length, size), self.split_k)
        chain = max(steps, longest / ceil_div(blocks, resident * machine.multiprocessors))
        work = Work(
            WARPS * BLOCK_INSTRUCTIONS + quads * QUAD_INSTRUCTIONS + steps * (instructions + fill.instructions),
            steps * products,
            quads * 20 + steps * (4 * fragments + fill.wavefronts),
            steps * fill.l2_bytes + used[0] * used[1] * (4 if self.parts else size),
            BLOCK_NS
            + (1 + residuals) * latency
            + chain * (STEP_NS + max(fill.waiting_ns, latency / 2 / (self.stages - 1))),
        )
        moved = [
            2 * operand.packed_bytes
            for operand, load_mode in zip(operands, load_modes, strict=True)
            if load_mode is LoadMode.packed
        ]
        passes = sum(PASS_NS + count / machine.dram_gbs for count in moved)
        results = (problem.weight if problem.form is Form.weight_gradient else problem.output).elements
        passes += parts_ns(results, self.split_k, machine) * self.parts
        return launch_estimate(work, blocks, resident, self.shared_bytes, passes, problem, machine)

    def __str__(self) -> str:
        shape, other = SHAPES[self.shape], "weights" if self.kernel == "gather_convolution" else "gradient"
        notes = [
            f"{shape.rows}×{shape.columns}",
            f"{self.stages} stages",
            *["planar"] * self.planar,
            f"input {self.input.load_mode.name}",
            f"{other} {self.other.load_mode.name}",
            *[f"{self.product.matrices} matrices"] * (self.product.matrices > 1),
            *[f"split-K {self.split_k}"] * (self.split_k > 1),
        ]
        return f"{self.kernel.replace('_', ' ')} {self.math.name} ({', '.join(notes)})"


def gemm_plans(problem: Problem, machine: Machine) -> Iterator[GemmPlan]:
    operands, limit = operands_of(problem), workspace_limit(problem)
    for stride in sorted(strides_of(problem)):
        for load_modes in load_choices_of(problem):
            product = product_of(problem, stride, _channels(problem, operands, load_modes))
            if product.bounds_bits > BOUNDS_BITS or max(product.rows, product.length) > MAX_COUNT:
                continue
            for shape in _shapes(product, Math.of(problem), load_modes.planar):
                for splits in _splits(problem, product, SHAPES[shape], machine):
                    plan = gemm_plan(problem, machine, shape, load_modes, splits, stride)
                    blocks = SHAPES[shape].tiles(product) * splits
                    if plan.shared_bytes <= machine.shared_bytes and plan.workspace_bytes <= limit:
                        yield from [plan] * (blocks <= MAX_COUNT)


def gemm_plan(
    problem: Problem, machine: Machine, index: int, load_modes: Loads, splits: int, stride: Triple
) -> GemmPlan:
    shape, math, operands = SHAPES[index], Math.of(problem), operands_of(problem)
    gradient, channels = problem.form is Form.weight_gradient, _channels(problem, operands, load_modes)
    product = product_of(problem, stride, channels)
    steps = ceil_div(shape.steps(product.length, problem.dtype.bytes), splits)

    def shared_bytes(stages: int) -> int:
        return shape.shared_bytes(min(stages, steps), load_modes.across_sum(problem.form))

    def resident(stages: int) -> int:
        return machine.resident_blocks(THREADS, shape.registers(math), shared_bytes(stages))

    # Take as many stages as fit without losing a resident block that would have had work.
    wanted = min(resident(2), ceil_div(shape.tiles(product) * splits, machine.multiprocessors))
    roomy = [n for n in range(3, MOST_STAGES + 1) if shared_bytes(n) <= machine.shared_bytes and resident(n) >= wanted]
    stages = min(max(roomy, default=2), steps + 1)

    results = (problem.weight if gradient else problem.output).elements
    parts = splits > 1 or (_scatters(problem, stride) and results >= MANY_RESULTS)
    end, sources = round_up(4 * results * splits, VECTOR_BYTES) * parts, []
    for operand, load_mode in zip(operands, load_modes[:2], strict=True):
        sources.append(Source(load_mode, end))
        end += operand.packed_bytes * (load_mode is LoadMode.packed)
    kernel = "gather_weight_gradient" if gradient else "gather_convolution"
    input, other = sources
    return GemmPlan(
        kernel,
        math,
        index,
        load_modes.planar,
        stages,
        splits,
        parts,
        channels,
        stride,
        input,
        other,
        shared_bytes(stages),
        product,
        end,
    )


def _scatters(problem: Problem, stride: Triple) -> bool:
    """Whether a block's results lie too far apart to share sectors."""
    if problem.form is Form.weight_gradient:
        return abs(problem.weight.stride.c) > 2 and problem.weight.size.c > FEW_CHANNELS
    return problem.form is Form.transposed and stride.x > 2 and problem.output.stride.c > 1


def _channels(problem: Problem, operands: tuple[Operand, Operand], load_modes: Loads) -> int:
    with_terms = load_modes[: 1 if problem.form is Form.weight_gradient else 2]
    return operands[0].padded_channels if LoadMode.packed in with_terms else operands[0].channels


def _shapes(product: Product, math: Math, planar: bool) -> list[int]:
    built = range(math is Math.fp32, PLANAR_SHAPES if planar else len(SHAPES))
    areas = {index: SHAPES[index].tiles(product) * SHAPES[index].rows * SHAPES[index].columns for index in built}
    return [index for index in built if areas[index] <= WIDEST_WASTE * min(areas.values())]


def _splits(problem: Problem, product: Product, shape: Shape, machine: Machine) -> list[int]:
    """The fewest splits that keep the error down, and those that give each SM one block, two or a full load."""
    steps = shape.steps(product.length, problem.dtype.bytes)
    least = ceil_div(steps, MAX_RUNS if Math.of(problem) is Math.fp32 else MAX_STEPS // SLICES)
    filling = [machine.multiprocessors * each // shape.tiles(product) for each in (1, 2, shape.resident_blocks)]
    counts = {least, *(max(least, min(count, steps // 2)) for count in filling)}
    return sorted({ceil_div(steps, ceil_div(steps, count)) for count in counts})


def _fill(
    operand: Operand, load_mode: LoadMode, planar: bool, tile_bytes: int, real_share: float, machine: Machine
) -> Work:
    """The work of loading one operand's tile."""
    size, real_bytes = operand.element_bytes, tile_bytes * real_share
    vectors = tile_bytes / VECTOR_BYTES / WARP
    if not load_mode.by_element:
        run = LINE_BYTES if planar else min(LINE_BYTES, operand.padded_channels * size)
        lines = real_bytes / run + tile_bytes / LINE_BYTES
        return Work(vectors * VECTOR_INSTRUCTIONS, 0, lines, real_bytes * max(1, SECTOR_BYTES / run), 0)
    loads = tile_bytes / size / WARP
    step = (
        operand.line_step
        if planar or load_mode is LoadMode.down
        else abs(operand.layout.stride.c) * (8 if size == 2 else 1)
    )
    lines_per_load = min(2 + WARP * step * size / LINE_BYTES, 8 if step * size <= LINE_BYTES and not planar else WARP)
    waits = ceil_div(tile_bytes, 2 * THREADS * VECTOR_BYTES) * (size == 2)
    wavefronts = (
        loads * (real_share * lines_per_load + 12 * (size == 4 and load_mode is LoadMode.down))
        + tile_bytes / LINE_BYTES
    )
    return Work(loads * ELEMENT_INSTRUCTIONS, 0, wavefronts, real_bytes, waits * machine.dram_latency_ns)

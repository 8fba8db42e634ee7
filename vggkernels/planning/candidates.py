"""Every plan that can run a problem."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, product

from vggkernels.planning.depthwise import depthwise_plans
from vggkernels.planning.feeds import GATHER_CHANNELS
from vggkernels.planning.gather import gather_plans
from vggkernels.planning.limits import MAX_COUNT, MAX_MATVEC_STEPS, MAX_STEPS
from vggkernels.planning.machine import Machine
from vggkernels.planning.mma import LEAST_CAPABILITY, mma_plans
from vggkernels.planning.plans import (
    GROUP_CHANNELS,
    WARP,
    DirectPlan,
    FirstLayerPlan,
    Math,
    MatvecPlan,
    Pixels,
    Plan,
    StreamPlan,
    ceil_div,
)
from vggkernels.planning.problem import VECTOR_BYTES, Dtype, Problem
from vggkernels.planning.tiled import tiled_plans

# As in csrc/hopper/stream.cu and first_layer.cu.
STREAM_ROWS = 16
PATCH = Pixels(1, 4, 16)
FIRST_LAYER_WARPS, FIRST_LAYER_BLOCKS_PER_SM = 4, 3


def candidates(problem: Problem, machine: Machine | None) -> Iterator[Plan]:
    """`machine` is None for the host."""
    if machine:
        yield from chain.from_iterable(families(problem, machine))
    yield DirectPlan()


def families(problem: Problem, machine: Machine) -> Iterator[Iterator[Plan]]:
    """The plans of the Hopper kernels, then those of the mma.sync kernel."""
    counts = [count for tensor in (problem.input, problem.weight, problem.output) for count in tensor.size]
    if problem.dtype is Dtype.float64 or not all(0 < count <= MAX_COUNT for count in counts):
        return
    math = Math.of(problem)
    if machine.hopper and _suits_hopper(problem):
        yield chain(
            _register_plans(problem, math), _first_layer_plans(problem, machine), tiled_plans(problem, math, machine)
        )
    yield chain(depthwise_plans(problem, machine), gather_plans(problem, machine), mma_plans(problem, machine))


def why_direct(problem: Problem, machine: Machine | None) -> str:
    """What keeps a problem that has no other plan off the tensor cores."""
    if machine is None:
        return "the operands are on the CPU"
    if problem.dtype is Dtype.float64:
        return "only the direct kernel computes in float64"
    if problem.groups > 1:
        return "only the direct kernel takes groups"
    math = Math.of(problem)
    if math is Math.fp32 and not (machine.hopper and _suits_hopper(problem)):
        return "full fp32 uses tensor cores only on Hopper, for linear layers and 3×3 filters of stride 1"
    if machine.capability < LEAST_CAPABILITY.get(math, 0):
        return f"{math.name} needs code for compute capability {LEAST_CAPABILITY[math] / 10}"
    return "the layer is empty, or a side, a sum or the filter's span is beyond the other kernels' limits"


def _suits_hopper(problem: Problem) -> bool:
    plain = (problem.stride, problem.dilation, problem.groups) == ((1, 1, 1), (1, 1, 1), 1) and problem.plain
    return plain and (problem.linear or problem.filter == (1, 3, 3)) and max(problem.padding) <= MAX_COUNT


def _register_plans(problem: Problem, math: Math) -> Iterator[StreamPlan | MatvecPlan]:
    """The linear kernels that take weights straight into registers."""
    if not (problem.linear and problem.input.has_vectors(problem.dtype) and problem.weight.has_vectors(problem.dtype)):
        return
    rows, vectors = problem.input.size.x, problem.input.size.c * problem.dtype.bytes // VECTOR_BYTES
    if rows == 1:
        for outputs, warps in product((1, 2, 4), (2, 4, 8)):
            if vectors <= MAX_MATVEC_STEPS * warps * WARP:
                yield MatvecPlan(outputs, warps)
        return
    for outputs, warps in product((8, 16, 32), (8, 16)):
        blocks = ceil_div(rows, STREAM_ROWS) * ceil_div(problem.output.size.c, outputs)
        if vectors // 2 <= MAX_STEPS * warps and blocks <= MAX_COUNT:
            yield StreamPlan(math, outputs, warps)


def _first_layer_plans(problem: Problem, machine: Machine) -> Iterator[FirstLayerPlan]:
    size, pool = problem.output.size, problem.pool
    few_channels = not problem.linear and problem.input.size.c <= GATHER_CHANNELS
    patches = size.n * ceil_div(size.y * pool, PATCH.y) * ceil_div(size.x * pool, PATCH.x)
    if few_channels and problem.dtype.bytes == 2 and problem.output.has_vectors(problem.dtype) and patches <= MAX_COUNT:
        resident = ceil_div(machine.multiprocessors * FIRST_LAYER_BLOCKS_PER_SM, ceil_div(size.c, GROUP_CHANNELS))
        yield FirstLayerPlan(min(resident, ceil_div(patches, FIRST_LAYER_WARPS)))

"""Every plan that can run a problem."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, product

from vggkernels.planner.limits import MAX_COUNT, MAX_MATVEC_STEPS, MAX_STEPS
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import (
    GROUP_CHANNELS,
    WARP,
    DirectPlan,
    FirstLayerPlan,
    Math,
    MatvecPlan,
    Pixels,
    Plan,
    StreamPlan,
    TiledPlan,
    ceil_div,
)
from vggkernels.planner.problem import VECTOR_BYTES, Dtype, Problem
from vggkernels.planner.simt.depthwise import depthwise_plans
from vggkernels.planner.sm80.gather import gather_plans
from vggkernels.planner.sm80.mma import LEAST_CAPABILITY, mma_plans
from vggkernels.planner.sm90.tiled import search
from vggkernels.planner.sm90.tiled.loading import GATHER_CHANNELS, is_vgg_like
from vggkernels.planner.sm90.tiled.shared_memory import CAPACITY, MAX_SLOTS
from vggkernels.planner.sm90.weight_gradient import WeightGradientPlan, weight_gradient_plans

# As in csrc/sm90/stream.cu and first_layer.cu.
STREAM_ROWS = 16
PATCH = Pixels(1, 4, 16)
FIRST_LAYER_WARPS, FIRST_LAYER_BLOCKS_PER_SM = 4, 3
WIDE_CHANNELS = 16  # with fewer, most of a wgmma is padding


def candidates(problem: Problem, machine: Machine | None) -> Iterator[Plan]:
    """`machine` is None for the host."""
    if machine:
        yield from chain.from_iterable(families(problem, machine))
    if not problem.input_mask:
        yield DirectPlan()


def families(problem: Problem, machine: Machine) -> Iterator[Iterator[Plan]]:
    """Groups of plans that compete by their modelled time. A later group is for what no earlier one can run."""
    if _beyond_all(problem):
        return
    if problem.input_mask:
        yield search.tiled_plans(problem, machine) if machine.hopper else iter(())
        return
    general = chain(depthwise_plans(problem, machine), gather_plans(problem, machine))
    if machine.hopper:
        wide = min(problem.input.size.c, problem.output.size.c) >= WIDE_CHANNELS
        hopper = chain.from_iterable(plans(problem, machine) for plans in _HOPPER.values())
        yield hopper if wide and is_vgg_like(problem) else chain(hopper, general)
    yield chain(general, mma_plans(problem, machine))


def _beyond_all(problem: Problem) -> str | None:
    """What leaves a problem to the direct kernel, whatever its geometry."""
    counts = [count for tensor in (problem.input, problem.weight, problem.output) for count in tensor.size]
    if problem.dtype is Dtype.float64:
        return "only the direct kernel computes in float64"
    return None if all(0 < count <= MAX_COUNT for count in counts) else "the layer is empty, or a side is over 2³⁰"


def refusals(problem: Problem, machine: Machine | None) -> dict[str, str]:
    """For each kernel that has no plan for the problem, why."""
    if machine is None or _beyond_all(problem):
        return dict.fromkeys(_NEEDS, why_direct(problem, machine))
    reasons = {}
    for name, needs in _NEEDS.items():
        if name in _HOPPER and not machine.hopper:
            reasons[name] = "it needs a Hopper card, and a build for one"
        elif not any((_HOPPER | _PORTABLE)[name](problem, machine)):
            reasons[name] = f"it takes only {needs}"
    return reasons


def why_direct(problem: Problem, machine: Machine | None) -> str:
    """What keeps a problem that has no other plan off the tensor cores."""
    if machine is None:
        return "the operands are on the CPU"
    math = Math.tf32 if problem.dtype.bytes > 2 else Math.of(problem)
    if not _beyond_all(problem) and machine.capability < LEAST_CAPABILITY[math]:
        return f"{Math.of(problem).name} needs code for compute capability {LEAST_CAPABILITY[math] / 10}"
    return (
        _beyond_all(problem) or "its epilogue, a sum's length or the filter's span is beyond the other kernels' limits"
    )


def with_stages(plan: Plan, stages: int) -> Plan:
    """The plan with a pipeline of that many slots."""
    if isinstance(plan, TiledPlan):
        return search.with_stages(plan, stages)
    if not isinstance(plan, WeightGradientPlan):
        raise ValueError(f"stages cannot be chosen for {plan}")
    changed = plan._replace(pipeline=plan.pipeline._replace(slots=stages))
    if not 2 <= stages <= MAX_SLOTS or changed.shared_bytes > CAPACITY:
        raise ValueError(f"stages must be between 2 and {MAX_SLOTS} and fit in shared memory, but is {stages}")
    return changed


def _row_vectors(problem: Problem) -> int:
    """Of a linear layer whose weights can go straight into registers; 0 for any other problem."""
    vectors = problem.input.has_vectors(problem.dtype) and problem.weight.has_vectors(problem.dtype)
    return (problem.linear and problem.plain and vectors) * problem.input.size.c * problem.dtype.bytes // VECTOR_BYTES


def _matvec_plans(problem: Problem, machine: Machine) -> Iterator[MatvecPlan]:
    for outputs, warps in product((1, 2, 4), (2, 4, 8)):
        if problem.input.size.x == 1 and 0 < _row_vectors(problem) <= MAX_MATVEC_STEPS * warps * WARP:
            yield MatvecPlan(outputs, warps)


def _stream_plans(problem: Problem, machine: Machine) -> Iterator[StreamPlan]:
    rows, vectors = problem.input.size.x, _row_vectors(problem)
    for outputs, warps in product((8, 16, 32), (8, 16)):
        blocks = ceil_div(rows, STREAM_ROWS) * ceil_div(problem.output.size.c, outputs)
        if rows > 1 and vectors and vectors // 2 <= MAX_STEPS * warps and blocks <= MAX_COUNT:
            yield StreamPlan(Math.of(problem), outputs, warps)


def _first_layer_plans(problem: Problem, machine: Machine) -> Iterator[FirstLayerPlan]:
    size, pool = problem.output.size, problem.pool
    plain = problem.plain and problem.groups == 1 and is_vgg_like(problem) and max(problem.padding) <= MAX_COUNT
    few_channels = plain and not problem.linear and problem.input.size.c <= GATHER_CHANNELS
    patches = size.n * ceil_div(size.y * pool, PATCH.y) * ceil_div(size.x * pool, PATCH.x)
    if few_channels and problem.dtype.bytes == 2 and problem.output.has_vectors(problem.dtype) and patches <= MAX_COUNT:
        resident = ceil_div(machine.multiprocessors * FIRST_LAYER_BLOCKS_PER_SM, ceil_div(size.c, GROUP_CHANNELS))
        yield FirstLayerPlan(min(resident, ceil_div(patches, FIRST_LAYER_WARPS)))


_Planner = Callable[[Problem, Machine], Iterator[Plan]]
_HOPPER: dict[str, _Planner] = {
    "matvec": _matvec_plans,
    "stream": _stream_plans,
    "first_layer": _first_layer_plans,
    "tiled": search.tiled_plans,
    "weight_gradient": weight_gradient_plans,
}
_PORTABLE: dict[str, _Planner] = {"depthwise": depthwise_plans, "gather": gather_plans, "mma": mma_plans}
_NEEDS = {
    "matvec": "a linear layer of one row, in aligned 16-byte vectors, with at most bias and ReLU",
    "stream": "a linear layer of several rows, in aligned 16-byte vectors, with at most bias and ReLU",
    "first_layer": "a 16-bit 3×3 filter of stride 1 from 1 to 4 channels to channels_last, with bias, ReLU and pool",
    "tiled": "layers and input gradients of one group within TMA's limits, and pooling only at stride 1 in 2-D",
    "weight_gradient": "16-bit channels_last weight gradients of one group, with multiples of 8 channels",
    "depthwise": "layers of narrow groups, without pool, mask or second output",
    "gather": "layers without pool, mask or second output, on a card with mma.sync for their precision",
    "mma": "2-D forward layers of one group in fp16, bf16 or TF32, with at most bias, ReLU and pool",
}

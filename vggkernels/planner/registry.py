"""All kernels, and which of them compete for a problem.

A new kernel is a module that defines KERNEL, and one entry here.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from vggkernels.planner.limits import MAX_COUNT, WIDE_CHANNELS
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import DirectPlan, Kernel, Math, Plan
from vggkernels.planner.problem import Dtype, Problem
from vggkernels.planner.simt import depthwise
from vggkernels.planner.sm80 import gather, mma
from vggkernels.planner.sm90 import first_layer, matvec, single_tap, stream, weight_gradient
from vggkernels.planner.sm90.tiled import search as tiled
from vggkernels.planner.sm90.tiled.loading import is_vgg_like

Family = tuple[Kernel, ...]

HOPPER_KERNELS: Family = (
    matvec.KERNEL,
    stream.KERNEL,
    first_layer.KERNEL,
    tiled.KERNEL,
    single_tap.KERNEL,
    weight_gradient.KERNEL,
)
GENERAL_KERNELS: Family = (depthwise.KERNEL, gather.KERNEL)
PORTABLE_KERNELS: Family = (*GENERAL_KERNELS, mma.KERNEL)
KERNELS: Family = HOPPER_KERNELS + PORTABLE_KERNELS


def families(problem: Problem, machine: Machine) -> list[Family]:
    """The kernels of a family compete by their modelled time. A later family runs only what no earlier one can."""
    if _beyond_all(problem):
        return []
    if only_tiled(problem) or problem.extras.second or problem.extras.guarded:
        return [(tiled.KERNEL,)] * machine.hopper
    if not machine.hopper:
        return [PORTABLE_KERNELS]
    if single_tap.is_unrivalled(problem):
        others = tuple(each for each in HOPPER_KERNELS if each is not single_tap.KERNEL)
        return [(single_tap.KERNEL,), others + PORTABLE_KERNELS]
    if min(problem.input.size.c, problem.output.size.c) >= WIDE_CHANNELS and is_vgg_like(problem):
        return [HOPPER_KERNELS, PORTABLE_KERNELS]
    return [HOPPER_KERNELS + GENERAL_KERNELS, (mma.KERNEL,)]


def candidates(problem: Problem, machine: Machine | None) -> Iterator[Plan]:
    """Every plan that can run the problem. `machine` is None for the host."""
    if machine:
        for kernel in chain.from_iterable(families(problem, machine)):
            yield from kernel.plans(problem, machine)
    if not only_tiled(problem):
        yield DirectPlan()


def refusals(problem: Problem, machine: Machine | None) -> dict[str, str]:
    """The reason of each kernel that has no plan for the problem."""
    if machine is None or _beyond_all(problem):
        return {kernel.name: why_direct(problem, machine) for kernel in KERNELS}
    reasons = {}
    for kernel in KERNELS:
        if kernel in HOPPER_KERNELS and not machine.hopper:
            reasons[kernel.name] = "it needs a Hopper card, and a build for one"
        elif problem.mixed and kernel is not tiled.KERNEL:
            reasons[kernel.name] = "only the tiled kernel has narrow dtypes and lists of images"
        elif not any(kernel.plans(problem, machine)):
            reasons[kernel.name] = f"it takes only {kernel.takes}"
    return reasons


def why_direct(problem: Problem, machine: Machine | None) -> str:
    """What keeps a problem that has no other plan off the tensor cores."""
    if machine is None:
        return "the operands are on the CPU"
    if reason := _beyond_all(problem):
        return reason
    math = Math.of(problem)
    if machine.capability < math.least_capability:
        return f"{math.name} needs code for compute capability {math.least_capability / 10}"
    return "its epilogue, a sum's length or the filter's span is beyond the other kernels' limits"


def only_tiled(problem: Problem) -> bool:
    """Whether even the direct kernel lacks something. The caller then asks first if there is a plan."""
    return bool(problem.input_mask or problem.extras.moments or problem.extras.result or problem.indexed)


def _beyond_all(problem: Problem) -> str | None:
    """What leaves a problem to the direct kernel, whatever its geometry."""
    counts = [count for tensor in (problem.input, problem.weight, problem.output) for count in tensor.size]
    if problem.dtype is Dtype.float64:
        return "only the direct kernel computes in float64"
    return None if all(0 < count <= MAX_COUNT for count in counts) else "the layer is empty, or a side is over 2³⁰"

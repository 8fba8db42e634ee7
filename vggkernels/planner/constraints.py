"""Plans as a user sees them, and the search for the candidate that meets a user's constraints."""

from __future__ import annotations

import ast
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vggkernels.planner import plans, registry, selection
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import DirectPlan
from vggkernels.planner.problem import Problem

DIRECTIONS = ("forward", "input_gradient", "weight_gradient")
SETTINGS = ("kernel", "tile", "split_k", "name", "stages")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A kernel with its settings, for one direction of a layer. `vk.plans` lists them, and `plan=` forces one.

    A field that is None leaves the choice to the performance model. `name` picks exactly one listed plan.
    """

    direction: str = "forward"
    kernel: str | None = None
    tile: tuple[int, ...] | None = None
    stages: int | None = None
    split_k: int | None = None
    name: str | None = None
    microseconds: float | None = field(default=None, compare=False)  # modelled

    def __post_init__(self) -> None:
        if self.direction not in DIRECTIONS:
            raise ValueError(f"direction must be one of {DIRECTIONS}, but is {self.direction!r}")


class Candidate(NamedTuple):
    plan: plans.Plan
    problem: Problem  # the call's own, or only its sums if a second pass applies the epilogue
    public: Plan


def encode(wanted_plans: Plan | Sequence[Plan] | None) -> str | None:
    """Write the constraints as text, because an operator's schema has no type for them."""
    if wanted_plans is None:
        return None
    listed = list(wanted_plans) if isinstance(wanted_plans, (list, tuple)) else [wanted_plans]
    fields = {}
    for wanted_plan in listed:
        if not isinstance(wanted_plan, Plan):
            raise TypeError(f"plan must be a vk.Plan or a list of them, not {type(wanted_plan).__name__}")
        if wanted_plan.direction in fields:
            raise ValueError(f"plan holds two plans for the direction {wanted_plan.direction!r}")
        tile = None if wanted_plan.tile is None else tuple(map(_whole, wanted_plan.tile))
        fields[wanted_plan.direction] = (
            wanted_plan.kernel,
            tile,
            _whole(wanted_plan.split_k),
            wanted_plan.name,
            _whole(wanted_plan.stages),
        )
    return repr(tuple(fields.items()))


def _whole(number: Any) -> int | None:
    return None if number is None else operator.index(number)


def decode(text: str | None, direction: str) -> Plan | None:
    values = dict(ast.literal_eval(text or "()")).get(direction)
    return values and Plan(direction=direction, **dict(zip(SETTINGS, values, strict=True)))


def listed(problem: Problem, sums: Problem | None, machine: Machine | None, direction: str) -> list[Candidate]:
    """Every candidate, with the default first.

    `sums` is the problem without its epilogue. Its plans count only if no fast kernel takes the whole problem.
    """
    found = list(_fast(problem, machine))
    if sums and not found:
        found = list(_fast(sums, machine))
    if not registry.only_tiled(problem):
        found.append((DirectPlan.kernel, DirectPlan(), problem, None))
    seen: Counter[str] = Counter()
    result = []
    for kernel, plan, solved, microseconds in found:
        name = f"{plan}" + ", then the epilogue" * (solved is not problem)
        seen[name] += 1
        name += f" #{seen[name]}" * (seen[name] > 1)
        tile, stages, split_k = plan.settings
        public = Plan(
            direction=direction,
            kernel=kernel,
            tile=tile and tuple(tile),
            stages=stages,
            split_k=split_k,
            name=name,
            microseconds=microseconds,
        )
        result.append(Candidate(plan, solved, public))
    return result


def granted(wanted_plan: Plan, offered: list[Candidate], problem: Problem, machine: Machine | None) -> Candidate:
    """The best candidate that has every setting that the constraints name."""
    for setting in SETTINGS[:-1]:
        wanted = getattr(wanted_plan, setting)
        matching = [each for each in offered if wanted is None or getattr(each.public, setting) == wanted]
        if not matching:
            choices = list(dict.fromkeys(getattr(each.public, setting) for each in offered))
            reason = registry.refusals(problem, machine).get(wanted) if setting == "kernel" else None
            reason = reason or f"its candidates have {', '.join(map(repr, choices[:20]))}" + ", …" * (len(choices) > 20)
            raise ValueError(
                f"plan asks for {setting}={wanted!r}, which cannot run this {wanted_plan.direction} call: {reason}"
            )
        offered = matching
    return offered[0] if wanted_plan.stages is None else _restaged(offered, wanted_plan.stages)


def _restaged(offered: list[Candidate], stages: int) -> Candidate:
    reasons = []
    for candidate in offered:
        if candidate.public.stages == stages:
            return candidate
        try:
            plan = candidate.plan.with_stages(stages)
        except ValueError as error:
            reasons.append(str(error))
        else:
            return candidate._replace(plan=plan, public=replace(candidate.public, stages=stages, microseconds=None))
    raise ValueError(f"plan asks for stages={stages}, which cannot run this call: {reasons[0]}")


def _fast(problem: Problem, machine: Machine | None) -> Iterator[tuple[str, plans.Plan, Problem, float | None]]:
    """The plans with their kernels' names and their microseconds: the chosen one, then each family's by speed."""
    if machine:
        chosen = selection.choose(problem, machine)
        for family in registry.families(problem, machine):
            timed = [
                (kernel.name, plan, problem, plan.nanoseconds(problem, machine) / 1e3)
                for kernel in family
                for plan in kernel.plans(problem, machine)
            ]
            yield from sorted(timed, key=lambda entry: (entry[1] != chosen, entry[3]))

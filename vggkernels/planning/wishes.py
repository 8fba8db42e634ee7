"""Plans as a user sees them, and the search for the candidate that a user's wish means."""

from __future__ import annotations

import ast
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vggkernels.planning import candidates, cost, plans
from vggkernels.planning.machine import Machine
from vggkernels.planning.plans import BLOCK_SHAPES, DirectPlan, MmaPlan, TiledPlan
from vggkernels.planning.problem import Problem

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


def encode(wishes: Plan | Sequence[Plan] | None) -> str | None:
    """As text, which an operator can take."""
    if wishes is None:
        return None
    listed = list(wishes) if isinstance(wishes, (list, tuple)) else [wishes]
    fields = {}
    for wish in listed:
        if not isinstance(wish, Plan):
            raise TypeError(f"plan must be a vk.Plan or a list of them, not {type(wish).__name__}")
        if wish.direction in fields:
            raise ValueError(f"plan holds two plans for the direction {wish.direction!r}")
        tile = None if wish.tile is None else tuple(map(_whole, wish.tile))
        fields[wish.direction] = (wish.kernel, tile, _whole(wish.split_k), wish.name, _whole(wish.stages))
    return repr(tuple(fields.items()))


def _whole(number: Any) -> int | None:
    return None if number is None else operator.index(number)


def decode(text: str | None, direction: str) -> Plan | None:
    values = dict(ast.literal_eval(text or "()")).get(direction)
    return values and Plan(direction=direction, **dict(zip(SETTINGS, values, strict=True)))


def listed(problem: Problem, sums: Problem | None, machine: Machine | None, direction: str) -> list[Candidate]:
    """Every candidate, the default first. Those for `sums` count only if no fast kernel takes the whole problem."""
    found = list(_fast(problem, machine))
    if sums and not found:
        found = list(_fast(sums, machine))
    found.append((DirectPlan(), problem, None))
    seen: Counter[str] = Counter()
    result = []
    for plan, solved, microseconds in found:
        name = f"{plan}" + ", then the epilogue" * (solved is not problem)
        seen[name] += 1
        name += f" #{seen[name]}" * (seen[name] > 1)
        public = Plan(direction=direction, kernel=plan.kernel, name=name, microseconds=microseconds, **_settings(plan))
        result.append(Candidate(plan, solved, public))
    return result


def granted(wish: Plan, offered: list[Candidate], problem: Problem, machine: Machine | None) -> Candidate:
    """The best candidate that has every setting that the wish names."""
    for setting in SETTINGS:
        wanted = getattr(wish, setting)
        matching = [each for each in offered if wanted is None or getattr(each.public, setting) == wanted]
        if not matching and setting == "stages":
            return _restaged(offered, wanted)
        if not matching:
            choices = list(dict.fromkeys(getattr(each.public, setting) for each in offered))
            reason = refusals(problem, machine).get(wanted) if setting == "kernel" else None
            reason = reason or f"its candidates have {', '.join(map(repr, choices[:20]))}" + ", …" * (len(choices) > 20)
            raise ValueError(
                f"plan asks for {setting}={wanted!r}, which cannot run this {wish.direction} call: {reason}"
            )
        offered = matching
    return offered[0]


def refusals(problem: Problem, machine: Machine | None) -> dict[str, str]:
    return getattr(candidates, "refusals", lambda *_: {})(problem, machine) if machine else {}


def _restaged(offered: list[Candidate], stages: int) -> Candidate:
    reasons = []
    for candidate in offered:
        try:
            plan = getattr(candidates, "with_stages", _fixed_stages)(candidate.plan, stages)
        except ValueError as error:
            reasons.append(str(error))
        else:
            return candidate._replace(plan=plan, public=replace(candidate.public, stages=stages, microseconds=None))
    raise ValueError(f"plan asks for stages={stages}, which cannot run this call: {reasons[0]}")


def _fixed_stages(plan: plans.Plan, stages: int) -> plans.Plan:
    raise ValueError(f"{plan} has a fixed number of stages")


def _fast(problem: Problem, machine: Machine | None) -> Iterator[tuple[plans.Plan, Problem, float | None]]:
    if machine:
        for family in candidates.families(problem, machine):
            timed = [(plan, problem, cost.nanoseconds(plan, problem, machine) / 1e3) for plan in family]
            yield from sorted(timed, key=lambda entry: entry[2])


def _settings(plan: plans.Plan) -> dict[str, Any]:
    if isinstance(plan, TiledPlan):
        return {"tile": tuple(plan.tiling.tile), "stages": plan.shared.inputs.slots, "split_k": plan.ranks}
    tile = getattr(plan, "tile", None)
    stages = BLOCK_SHAPES[plan.shape].stages if isinstance(plan, MmaPlan) else getattr(plan, "stages", None)
    return {"tile": tile and tuple(tile), "stages": stages, "split_k": getattr(plan, "split_k", 1)}

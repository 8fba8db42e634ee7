"""The performance model's answers for a case, and the tables that show them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vggkernels.bench.files import Format
from vggkernels.bench.inputs.layer_text import layer_cells
from vggkernels.bench.layers import Case
from vggkernels.bench.outputs import text
from vggkernels.bench.outputs.plan_key import plan_key
from vggkernels.bench.outputs.table import heading
from vggkernels.planner import selection
from vggkernels.planner.estimate import Estimate, Level
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan
from vggkernels.planner.study.cost import estimate_study, launches
from vggkernels.planner.study.launch import StudyLaunch

Kernel = StudyLaunch | Plan


@dataclass(frozen=True)
class Predictions:
    machine: Machine
    predictions: list[dict[str, object]]


LEAST_BOTTLENECK_SHARE = 0.5  # of the whole time
PREDICTIONS = Format("vggkernels-predictions", 1, "predictions", Predictions)


def estimate(kernel: Kernel, case: Case, machine: Machine) -> Estimate | None:
    if isinstance(kernel, StudyLaunch):
        return estimate_study(case.layer.study_kernel or "", kernel, case.problem, machine)
    return kernel.estimate(case.problem, machine)


@dataclass(frozen=True)
class Modelled:
    case: Case
    role: str
    kernel: Kernel
    estimate: Estimate | None  # the direct kernel has none

    @property
    def levels(self) -> dict[str, Level]:
        return {name: getattr(self.estimate, name.lower()) for name in ("L1", "L2", "DRAM") if self.estimate}


def study_rows(case: Case, launch: StudyLaunch, machine: Machine, top: int = 1) -> Iterator[Modelled]:
    """The given tiles, then the fastest whose working set fits L1, and the fastest whose working set fits L2."""
    name, problem = case.layer.study_kernel, case.problem
    if name is None:
        return
    yield Modelled(case, "study", launch, estimate(launch, case, machine))
    searched = {each: estimate_study(name, each, problem, machine) for each in launches(problem)}
    order = sorted(searched, key=lambda each: searched[each].nanoseconds)
    for level, capacity in (("L1", machine.l1_bytes), ("L2", machine.l2_bytes)):
        fitting = [each for each in order if getattr(searched[each], level.lower()).working_set <= capacity]
        yield from (Modelled(case, f"study, best in {level}", each, searched[each]) for each in fitting[:top])


def our_rows(case: Case, machine: Machine, top: int = 1) -> Iterator[Modelled]:
    for rank, plan in enumerate(selection.ranked(case.problem, machine)[:top]):
        yield Modelled(case, "ours, runner-up" if rank else "ours", plan, estimate(plan, case, machine))


def terminal_text(rows: Sequence[Modelled], machine: Machine) -> str:
    blocks = [text.printable(f"Modelled for the {machine.name}; nothing was run. Its constants: {machine.source}")]
    capacities = {"L1": text.size(machine.l1_bytes), "L2": text.size(machine.l2_bytes), "DRAM": ""}
    for previous, row in zip([None, *rows], rows, strict=False):
        case, modelled = row.case, row.estimate
        if previous is None or (previous.case.layer, previous.case.batch) != (case.layer, case.batch):
            title = heading(case.layer.name, case.layer, case.batch)
            blocks.append(f"{title}\n{'=' * len(title)}")
        lines = [f"{row.role}, {' '.join(filter(None, (case.precision.name, case.layout)))}: {row.kernel}"]
        if modelled is None:
            blocks.append(f"{lines[0]}\n  The direct kernel has no model: it runs only what nothing else can.")
            continue
        bounds = sorted(modelled.bounds.items(), key=lambda bound: -bound[1])
        table = [["Level", "Working set", "Capacity", "Traffic", "FLOP/byte"]] + [
            [name, text.size(held), capacities[name], text.size(traffic), text.rate(case.flop / traffic)]
            for name, (held, traffic) in row.levels.items()
        ]
        lines += [
            f"{text.microseconds(modelled.nanoseconds / 1e3)} us on {_busy(modelled, machine)} of "
            f"{machine.multiprocessors} SMs. {_limit(modelled)}.",
            "Each alone (us): " + ", ".join(f"{name} {text.microseconds(ns / 1e3)}" for name, ns in bounds[:4]),
            *text.columns(table, text_columns=1),
        ]
        blocks.append("\n  ".join(lines))
    key = "\n".join(plan_key(str(row.kernel) for row in rows))
    return "\n\n".join(filter(None, (*blocks, key)))


def _limit(modelled: Estimate) -> str:
    """A short kernel's start, products and stores follow one another, and then no resource is its bottleneck."""
    share = max(modelled.bounds.values()) / modelled.nanoseconds
    if share >= LEAST_BOTTLENECK_SHARE:
        return f"Bottleneck: {modelled.bottleneck}"
    return f"No bottleneck: its stages run in turn, and the largest ({modelled.bottleneck}) takes {share:.0%}"


def _busy(modelled: Estimate, machine: Machine) -> int:
    return round(modelled.busy_share * machine.multiprocessors)


def sheet_row(row: Modelled, machine: Machine) -> dict[str, object]:
    case, modelled = row.case, row.estimate
    cells = layer_cells(case.layer, case.batch) | {
        "precision": case.precision.name,
        "layout": case.layout,
        "machine": machine.name,
        "role": row.role,
        "kernel": str(row.kernel),
        "flop": case.flop,
        "modelled_us": modelled and modelled.nanoseconds / 1e3,
        "bottleneck": modelled and modelled.bottleneck,
        "busy_sms": modelled and _busy(modelled, machine),
    }
    for name in ("L1", "L2", "DRAM"):
        level = row.levels.get(name)
        cells[f"{name.lower()}_working_set_bytes"] = level and round(level.working_set)
        cells[f"{name.lower()}_traffic_bytes"] = level and round(level.traffic)
        cells[f"{name.lower()}_flop_per_byte"] = level and case.flop / level.traffic
    return cells

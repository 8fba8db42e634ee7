"""Sentences that say where stored measurements no longer describe the planner or the model. Empty where they do."""

from __future__ import annotations

from math import isclose

from vggkernels.planning import cost
from vggkernels.planning.machine import MACHINES
from vggkernels.report.evidence import Evidence
from vggkernels.study.layers import PRECISIONS, Case
from vggkernels.study.records import Measurement, Report
from vggkernels.study.suites import CHOSEN

ROUNDING_NS = 1  # of a stored prediction


def _choice(row: Measurement, evidence: Evidence) -> tuple[str, float]:
    """The plan that the row's call takes, and its modelled nanoseconds."""
    assert row.shape
    problem, card = Case(row.shape, row.batch, PRECISIONS[row.precision], row.layout).problem, MACHINES[evidence.card]
    plan = cost.choose(problem, card)
    return str(plan), cost.nanoseconds(plan, problem, card)


def replanned(report: Report, evidence: Evidence) -> str:
    """Names the cases whose figure is of another plan than the one that a call takes."""
    stale: dict[str, list[str]] = {}
    for row in report.of("ours"):
        if row.shape and _choice(row, evidence)[0] != row.kernel:
            stale.setdefault(f"{row.layer} at batch {row.batch}", []).append(row.precision)
    named = "; ".join(f"{case} in {', '.join(dict.fromkeys(precisions))}" for case, precisions in stale.items())
    return f"\n\nMeasured on another plan than the planner's choice: {named}." * bool(stale)


def remodelled(evidence: Evidence) -> str:
    """Warns if the validation's stored predictions are not those that the model makes."""
    current = all(
        isclose(_choice(row, evidence)[1], predicted_us * 1e3, abs_tol=ROUNDING_NS)
        for row, _, predicted_us in evidence.times()
        if row.step == CHOSEN and row.shape
    )
    return (
        "\n\n**These errors are of another version of the model.** The one in this release has not been validated: "
        "`python perf/trials.py --suite validation` and `python perf/counters.py --suite validation` do that."
    ) * (not current)

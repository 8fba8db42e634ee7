"""Sentences that say where stored measurements no longer describe the planner or the model. Empty where they do."""

from __future__ import annotations

from vggkernels.planning import cost
from vggkernels.planning.machine import MACHINES
from vggkernels.report.evidence import Evidence
from vggkernels.study.layers import PRECISIONS, Case
from vggkernels.study.records import Measurement, Report
from vggkernels.study.suites import CHOSEN
from vggkernels.study.trials import Trial


def _choice(row: Measurement, evidence: Evidence) -> Trial:
    """The row's case, with the plan that its call takes."""
    assert row.shape
    case = Case(row.shape, row.batch, PRECISIONS[row.precision], row.layout)
    return Trial(case, CHOSEN, cost.choose(case.problem, MACHINES[evidence.card]))


def replanned(report: Report, evidence: Evidence) -> str:
    """Names the cases whose figure is of another plan than the one that a call takes."""
    stale: dict[str, list[str]] = {}
    for row in report.of("ours"):
        if row.shape and str(_choice(row, evidence).kernel) != row.kernel:
            stale.setdefault(f"{row.layer} at batch {row.batch}", []).append(row.precision)
    named = "; ".join(f"{case} in {', '.join(dict.fromkeys(precisions))}" for case, precisions in stale.items())
    return f"\n\nMeasured on another plan than the planner's choice: {named}." * bool(stale)


def remodelled(evidence: Evidence) -> str:
    """Warns if the validation's stored predictions are not those that the model makes."""
    current = all(
        _choice(row, evidence).prediction(MACHINES[evidence.card]) == row.prediction
        for row in evidence.predicted()
        if row.step == CHOSEN and row.shape
    )
    return (
        "\n\n**These errors are of another version of the model.** The one in this release has not been validated: "
        "`python perf/trials.py --suite validation` and `python perf/counters.py --suite validation` do that."
    ) * (not current)

"""Trials: chosen kernels on chosen cases, each predicted, checked and timed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from vggkernels.bench.layers import Case
from vggkernels.bench.measuring import checking, peers
from vggkernels.bench.measuring.measure import counted, operands_of, record, report_of, vendor_outputs
from vggkernels.bench.measuring.peers import Contender, Operands
from vggkernels.bench.model.predictions import Kernel, estimate
from vggkernels.bench.records import Measurement, Prediction, Report
from vggkernels.planner.machine import Machine
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.runtime.timing import gpu_timer, race

VENDOR = "vendor"


@dataclass(frozen=True)
class Trial:
    case: Case
    step: str
    kernel: Kernel | None  # None for the vendor

    def prediction(self, machine: Machine) -> Prediction | None:
        if modelled := self.kernel and estimate(self.kernel, self.case, machine):
            return Prediction(
                round(modelled.nanoseconds / 1e3, 3), round(modelled.dram_read_bytes), modelled.bottleneck
            )
        return None

    def contender(self) -> Contender:
        if self.kernel is None:
            return peers.gpu_vendors(self.case)[0]
        if isinstance(self.kernel, StudyLaunch):
            return peers.study(self.case.layer, self.kernel)
        return peers.forced(self.case, self.kernel)


def by_case(trials: Iterable[Trial]) -> dict[Case, list[Trial]]:
    groups: dict[Case, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.case, []).append(trial)
    return groups


def measure_trials(
    trials: Iterable[Trial], machine: Machine, seed: int, device: torch.device, progress: Callable[[str], None]
) -> Report:
    """`machine` is what the predictions are made for."""
    rows = []
    for position, (case, group) in counted(by_case(trials).items()):
        progress(f"{position} {case}")
        with operands_of(case, seed, device) as sets:
            rows += _race(case, group, sets, machine, progress)
    return report_of(rows, seed, device)


def _race(
    case: Case, trials: list[Trial], sets: list[Operands], machine: Machine, progress: Callable[[str], None]
) -> list[Measurement]:
    entrants = {trial: trial.contender() for trial in trials if trial.kernel}
    vendors = vendor_outputs(case, sets[0], progress) if len(entrants) < len(trials) else {}
    errors = checking.errors(case, sets[0], {who: who.call(*sets[0]) for who in entrants.values()} | vendors)
    times = race({who: gpu_timer(who.call, sets) for who in errors})
    rows = [
        record(case, "trial", who.name, times[who], errors[who], step=trial.step, prediction=trial.prediction(machine))
        for trial, who in entrants.items()
    ]
    if vendors:
        who = min(vendors, key=lambda who: times[who].median_us)
        rows.append(record(case, "vendor", who.name, times[who], errors[who], step=VENDOR))
    return rows

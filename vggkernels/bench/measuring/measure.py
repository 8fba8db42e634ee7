"""Checking and timing every contender on the cases that were asked for."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any, TypeVar

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.bench.layers import Case, Workload, cases, channels_last
from vggkernels.bench.measuring import checking, cudnn_plans, hardware, peers
from vggkernels.bench.measuring.memory import allocating
from vggkernels.bench.measuring.peers import Contender, Operands, random_operands
from vggkernels.bench.measuring.switches import autotuning, computing_in
from vggkernels.bench.records import Error, Measurement, Report, Role
from vggkernels.planner.plans import DirectPlan
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.runtime.timing import GraphTimer, Timing, gpu_timer, race, wall_timer

STUDY_ERROR_LIMIT = 1e-5  # one running fp32 sum over as many as 25,088 products
EAGER_CALLS = 24
LONG_HOST_CALL_US = 1e6  # start-up costs vanish in a call this long, so the checked call counts as a sample

Item = TypeVar("Item")


@dataclass(frozen=True)
class Request:
    """What to measure. `thorough` adds eager times, and batch 1 without overlapped launch.

    In the precisions of `every_plan`, cuDNN's graph API races too.
    """

    workloads: Sequence[Workload]
    precisions: Sequence[str]
    layouts: Sequence[str]
    seed: int
    device: torch.device
    launch: StudyLaunch = field(default_factory=StudyLaunch)
    thorough: bool = False
    every_plan: Sequence[str] = ()
    with_study: bool = True

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def steps(self) -> list[tuple[Role, Case]]:
        """The study's kernel where one takes the layer, then ours: on the host only where there is nothing else."""
        steps: list[tuple[Role, Case]] = []
        for layer, batch in self.workloads:
            if (layer.study_kernel and self.with_study) or not self.on_gpu:
                steps.append(("study" if layer.study_kernel else "ours", channels_last(layer, batch)))
            if self.on_gpu:
                steps += [("ours", case) for case in cases(layer, batch, self.precisions, self.layouts)]
        return steps


def measure(request: Request, progress: Callable[[str], None]) -> Report:
    measurements: list[Measurement] = []
    for position, (role, case) in counted(request.steps()):
        subject = "the study's kernel" if role == "study" else "ours and the vendor's"
        progress(f"{position} {case}: {subject}")
        with operands_of(case, request.seed, request.device) as sets:
            measurements += _step(role, case, sets, request, progress)
    return report_of(measurements, request.seed, request.device)


def counted(items: Collection[Item]) -> Iterator[tuple[str, Item]]:
    """Each item, with how far the work has come."""
    began = time.perf_counter()
    for number, item in enumerate(items, start=1):
        yield f"[{number}/{len(items)}, {time.perf_counter() - began:.0f} s]", item


@contextmanager
def operands_of(case: Case, seed: int, device: torch.device, count: int | None = None) -> Iterator[list[Operands]]:
    """By default enough sets for a cold cache. PyTorch's switches are set for the case."""
    with allocating(case), computing_in(case.precision), autotuning(True):
        yield random_operands(case, count or hardware.operand_sets(case.traffic_bytes, device), seed, device)


def today() -> str:
    return datetime.now(timezone.utc).date().isoformat()


def report_of(rows: list[Measurement], seed: int, device: torch.device) -> Report:
    return Report(today(), hardware.environment(device), seed, None, rows)


def _step(
    role: Role, case: Case, sets: list[Operands], request: Request, progress: Callable[[str], None]
) -> list[Measurement]:
    if role == "ours" and request.on_gpu:
        return _ours_and_vendor(case, sets, request, progress)
    who = peers.study(case.layer, request.launch) if role == "study" else peers.forced(case, DirectPlan())
    return _study_on_gpu(case, sets, who) if request.on_gpu else _on_host(case, sets, who, role)


def record(case: Case, role: Role, kernel: str, timing: Timing, error: Error, **extras: Any) -> Measurement:
    limit = None if role == "vendor" else case.precision.error_limit
    if role in ("study", "trial"):
        limit = max(case.precision.error_limit, STUDY_ERROR_LIMIT)
    work = case.flop, case.traffic_bytes
    return Measurement(*case.key, *work, role, kernel, timing, error, limit, shape=case.layer, **extras)


def _on_host(case: Case, sets: list[Operands], entrant: Contender, role: Role) -> list[Measurement]:
    roles: dict[Contender, Role] = {entrant: role, peers.host_vendor(case.layer): "vendor"}
    outputs: dict[Contender, Tensor] = {}
    taken: dict[Contender, float] = {}
    for who in roles:
        began = time.perf_counter()
        outputs[who] = who.call(*sets[0])
        if (microseconds := (time.perf_counter() - began) * 1e6) > LONG_HOST_CALL_US:
            taken[who] = microseconds
    errors = checking.errors(case, sets[0], outputs)
    outputs.clear()
    times = race({who: wall_timer(who.call, sets) for who in roles}, taken)
    return [record(case, role, who.name, times[who], errors[who]) for who, role in roles.items()]


def _study_on_gpu(case: Case, sets: list[Operands], study: Contender) -> list[Measurement]:
    errors = checking.errors(case, sets[-1], {study: study.call(*sets[-1])})
    times = race({study: gpu_timer(study.call, sets)})
    return [record(case, "study", study.name, times[study], errors[study])]


def _ours_and_vendor(
    case: Case, sets: list[Operands], request: Request, progress: Callable[[str], None]
) -> list[Measurement]:
    ours = peers.ours(case)
    with runtime.recording() as plans:
        outputs = {ours: ours.call(*sets[0])}
    outputs |= vendor_outputs(case, sets[0], progress)
    entrants = list(outputs)
    every_plan = case.precision.name in request.every_plan and case.layer.is_conv
    if strongest := cudnn_plans.fastest(case, sets) if every_plan else None:
        outputs[strongest] = strongest.call(*sets[0])
    errors = checking.errors(case, sets[0], outputs)
    outputs.clear()

    vendors = entrants[1:]
    serialized = Contender("ours without overlap", peers.without_overlap(ours.call))
    timed = [*errors, serialized] if request.thorough and case.batch == 1 else list(errors)
    times = race({who: GraphTimer(who.call, who.own(sets)) for who in timed})
    in_pytorch = min(vendors, key=lambda who: times[who].median_us)
    vendor = min(in_pytorch, strongest or in_pytorch, key=lambda who: times[who].median_us)

    our_result = record(case, "ours", "; ".join(map(str, plans)), times[ours], errors[ours])
    vendor_result = record(case, "vendor", vendor.name, times[vendor], errors[vendor])
    if strongest:
        vendor_result = replace(vendor_result, pytorch_time=times[in_pytorch], graph_api_time=times[strongest])
    if not request.thorough:
        return [our_result, vendor_result]
    eager = race({who: wall_timer(who.call, who.own(sets), EAGER_CALLS) for who in entrants})
    return [
        replace(our_result, eager_time=eager[ours], time_without_overlap=times.get(serialized)),
        replace(vendor_result, eager_time=min((eager[who] for who in vendors), key=lambda timing: timing.median_us)),
    ]


def vendor_outputs(case: Case, operands: Operands, progress: Callable[[str], None]) -> dict[Contender, Tensor]:
    """Call each vendor once, which autotunes it. A call that the library lacks for this case is left out."""
    outputs: dict[Contender, Tensor] = {}
    for who in peers.gpu_vendors(case):
        try:
            outputs[who] = who.call(*who.own([operands])[0])
        except RuntimeError as error:
            if not outputs or isinstance(error, torch.OutOfMemoryError):
                raise
            progress(f"{who.name} cannot run {case}: {str(error).splitlines()[0]}")
    return outputs

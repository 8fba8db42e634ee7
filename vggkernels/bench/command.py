"""What the commands have in common: from flags to a request, and from a result to its files and its verdict."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from vggkernels.bench.console import say
from vggkernels.bench.documents import Format, Record
from vggkernels.bench.errors import StudyError
from vggkernels.bench.inputs.options import workloads_from
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.measure import Request, measure
from vggkernels.bench.outputs.destination import failed_path
from vggkernels.bench.outputs.table import describe_failure, terminal_table
from vggkernels.bench.records import MEASUREMENTS, Report

MISMATCH = 1

Writer = tuple[Path | None, Callable[[Path], None]]


def request_from(flags: argparse.Namespace) -> Request:
    """The request behind the flags of `add_case_options`, once every case of it is known to fit in memory."""
    request = Request(workloads_from(flags, say), flags.precision, flags.layout, flags.seed, hardware.device())
    for _, case in request.steps():
        hardware.require_memory(case, request.device)
    return request


def measure_aloud(request: Request) -> Report:
    if not request.on_gpu:
        say(f"No GPU: {hardware.why_no_gpu()}. Running the study's kernels on the host, against PyTorch.")
        if not all(layer.study_kernel for layer, _ in request.workloads):
            say("Our direct kernel stands in on layers that none of them takes.")
        skipped = [name for name in (*request.precisions, *request.layouts) if name not in ("fp32", "NHWC")]
        if skipped:
            say(f"They are fp32 and NHWC only. Skipped for want of a GPU: {', '.join(skipped)}.")
    return measure(request, say)


def deliver(table: str, writers: Iterable[Writer], mismatches: Sequence[str] = ()) -> int:
    """Write the files, print the table, and return the exit status.

    The files come first, since a pager can hold the table up for good. One that fails costs none of the others.
    """
    faults = []
    for path, write in writers:
        try:
            if path:
                write(path)
        except StudyError as fault:
            faults.append(str(fault))
    print(table)
    for mismatch in mismatches:
        say(f"mismatch: {mismatch}")
    if faults:
        raise StudyError("; ".join(faults))
    return MISMATCH if mismatches else 0


def mismatches_of(report: Report) -> list[str]:
    return list(map(describe_failure, report.failures))


def store(report: Report, path: Path) -> int:
    return keep(terminal_table(report), MEASUREMENTS, report, path, mismatches_of(report))


def keep(table: str, format: Format[Record], record: Record, path: Path, mismatches: Sequence[str] = ()) -> int:
    """`deliver` for a script's one file. A record with a mismatch goes beside the stored one."""
    path = failed_path(path) if mismatches else path
    status = deliver(table, [(path, partial(format.write, record))], mismatches)
    say(f"Wrote {path}")
    return status

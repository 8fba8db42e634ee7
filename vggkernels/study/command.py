"""What the commands have in common: from flags to a request, to a printed report, to an exit status."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from vggkernels.study import machine
from vggkernels.study.documents import Format, Record
from vggkernels.study.errors import StudyError
from vggkernels.study.measure import Request, measure
from vggkernels.study.options import workloads_from
from vggkernels.study.records import MEASUREMENTS, Report
from vggkernels.study.table import describe_failure, terminal_table

MISMATCH = 1
BAD_REQUEST = 2
INTERRUPTED = 130


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def exit_status(command: Callable[[], int]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command()
    except StudyError as error:
        say("error: " + " ".join(str(error).splitlines()))
        return BAD_REQUEST
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED


def request_from(flags: argparse.Namespace) -> Request:
    """The request behind the flags of `add_case_options`, once every case of it is known to fit in memory."""
    request = Request(workloads_from(flags, say), flags.precision, flags.layout, flags.seed, machine.device())
    for _, case in request.steps():
        machine.require_memory(case, request.device)
    return request


def measure_and_print(request: Request) -> Report:
    if not request.on_gpu:
        say(f"No GPU: {machine.why_no_gpu()}. Running the study's kernels on the host, against PyTorch.")
        if not all(layer.study_kernel for layer, _ in request.workloads):
            say("Our direct kernel stands in on layers that none of them takes.")
        skipped = [name for name in (*request.precisions, *request.layouts) if name not in ("fp32", "NHWC")]
        if skipped:
            say(f"They are fp32 and NHWC only. Skipped for want of a GPU: {', '.join(skipped)}.")
    report = measure(request, say)
    print(terminal_table(report), flush=True)
    return report


def store(report: Report, path: Path) -> int:
    return keep(MEASUREMENTS, report, path, list(map(describe_failure, report.failures)))


def keep(format: Format[Record], record: Record, path: Path, mismatches: Sequence[str]) -> int:
    """A record with a mismatch goes beside the stored one. Returns the exit status."""
    if mismatches:
        path = path.with_suffix(".failed.json")
    format.write(record, path)
    say(f"Wrote {path}")
    return _verdict(mismatches)


def verdict(report: Report) -> int:
    return _verdict(list(map(describe_failure, report.failures)))


def _verdict(mismatches: Sequence[str]) -> int:
    for mismatch in mismatches:
        say(f"mismatch: {mismatch}")
    return MISMATCH if mismatches else 0

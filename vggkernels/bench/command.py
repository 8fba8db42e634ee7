"""What the commands have in common: errors in one line, exit statuses, and the way from flags to a result's files."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import Format, Record
from vggkernels.bench.inputs.options import workloads_from
from vggkernels.bench.measuring import cudnn_plans, hardware
from vggkernels.bench.measuring.measure import Request, measure
from vggkernels.bench.measuring.memory import allocating
from vggkernels.bench.outputs.destination import failed_path
from vggkernels.bench.outputs.table import describe_failure, terminal_table
from vggkernels.bench.records import MEASUREMENTS, Report

MISMATCH, BAD_REQUEST, INTERRUPTED = 1, 2, 130  # exit statuses

Writer = tuple[Path | None, Callable[[Path], None]]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Stream:
    """Passes text on until a write fails, and drops it from then on."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None stands for a descriptor that was closed from the start
        self.fault: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as fault:
            self.fault = fault
            # Python flushes the stream once more when it exits, so the descriptor itself must take writes again.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Each write has flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def exit_status(command: Callable[[], int]) -> int:
    """Run a command, and turn each failure that is no bug of ours into one line and a status.

    A reader that leaves early, as `head` does, is no failure. Any other loss of output is reported after the work.
    """
    with redirect_stdout(_Stream(sys.stdout)) as output, redirect_stderr(_Stream(sys.stderr)):
        try:
            with allocating("the request"):
                status = command()
            if output.fault and not isinstance(output.fault, BrokenPipeError):
                raise StudyError(f"cannot write to standard output: {output.fault.strerror}")
        except StudyError as error:
            say("error: " + " ".join(str(error).splitlines()))
            return BAD_REQUEST
        except KeyboardInterrupt:
            say("interrupted")
            return INTERRUPTED
    return status


def request_from(flags: argparse.Namespace) -> Request:
    """The request behind the flags of `add_case_options`, once every case of it is known to fit in memory."""
    request = Request(workloads_from(flags, say), flags.precision, flags.layout, flags.seed, hardware.device())
    if flags.every_plan:
        cudnn_plans.require_frontend()
        request = replace(request, every_plan=flags.every_plan)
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

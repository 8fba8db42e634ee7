"""What the commands have in common: from flags to a request, to a printed report, to an exit status."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import torch

from vggkernels.study import machine
from vggkernels.study.errors import StudyError
from vggkernels.study.layers import LAYERS
from vggkernels.study.measure import Request, measure
from vggkernels.study.records import Report
from vggkernels.study.table import describe_failure, terminal_table

MISMATCH = 1
BAD_REQUEST = 2
INTERRUPTED = 130


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def exit_status(command: Callable[[], int]) -> int:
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
    device = torch.device("cpu" if machine.why_no_gpu() else "cuda")
    layers = [LAYERS[name] for name in flags.kernel]
    request = Request(layers, flags.batch, flags.precision, flags.layout, flags.seed, device)
    for _, case in request.steps():
        machine.require_memory(case, device)
    return request


def measure_and_print(request: Request) -> Report:
    if not request.on_gpu:
        say(f"No GPU: {machine.why_no_gpu()}. Running the study's kernels on the host, against PyTorch.")
        skipped = [name for name in (*request.precisions, *request.layouts) if name not in ("fp32", "NHWC")]
        if skipped:
            say(f"They are fp32 and NHWC only. Skipped for want of a GPU: {', '.join(skipped)}.")
    report = measure(request, say)
    print(terminal_table(report), flush=True)
    return report


def verdict(report: Report) -> int:
    for failure in report.failures:
        say(f"mismatch: {describe_failure(failure)}")
    return MISMATCH if report.failures else 0

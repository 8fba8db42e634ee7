"""Measure the four layers against cuDNN and cuBLAS, and store the result under reports/."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.command import exit_status
from vggkernels.bench.inputs.options import Parser, add_case_options
from vggkernels.bench.measuring import hardware
from vggkernels.bench.outputs.destination import Content, Kind, report_name, require_no_loss, require_stores
from vggkernels.bench.records import read_report
from vggkernels.study.comparison import markdown_tables, measure_ceilings

REPORTS = Path(__file__).resolve().parent.parent / "reports"


def compare(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    add_case_options(parser, batches="1,16", layouts="all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--output", type=Path, metavar="FILE", help="where to write (default: reports/<card>.json)")
    mode.add_argument(
        "--table",
        type=Path,
        nargs="?",
        const=REPORTS / "h100.json",
        metavar="FILE",
        help="measure nothing, and print a stored report as Markdown (default: reports/h100.json)",
    )
    flags = parser.parse_args(arguments)
    if flags.table:
        print(markdown_tables(read_report(flags.table)))
        return 0

    request = replace(command.request_from(flags), thorough=True)
    path = flags.output or REPORTS / report_name(hardware.environment(request.device))
    # The host has no ceilings, so its file is a plain run's.
    require_stores([path], Content(Kind.COMPARISON if request.on_gpu else Kind.RUN, request.on_gpu))
    if not flags.output:
        require_no_loss(path, (case for _, case in request.steps()))

    report = command.measure_aloud(request)
    return command.store(replace(report, ceilings=measure_ceilings()) if request.on_gpu else report, path)


if __name__ == "__main__":
    sys.exit(exit_status(compare))

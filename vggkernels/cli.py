"""`python -m vggkernels`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vggkernels.planning.study import StudyLaunch
from vggkernels.study import command, machine
from vggkernels.study.destination import require_destination
from vggkernels.study.errors import StudyError
from vggkernels.study.options import Parser, add_case_options, whole_number
from vggkernels.study.records import write_report

LAUNCH_FLAGS = {
    "tn": "output channels in a register tile",
    "ti": "input channels in a register tile",
    "tx": "width of a pixel tile",
    "ty": "height of a pixel tile",
    "block": "threads in a block",
    "grid": "blocks in the grid",
}


def main(arguments: Sequence[str] | None = None) -> int:
    def dispatch() -> int:
        flags = _parser().parse_args(arguments)
        status: int = flags.command(flags)
        return status

    return command.exit_status(dispatch)


def _parser() -> Parser:
    parser = Parser(prog="python -m vggkernels", description="Convolution and linear kernels for VGG's layers.")
    commands = parser.add_subparsers(required=True, metavar="{run}")
    summary = "check and time the study's kernel, ours and the vendor's"
    run = commands.add_parser("run", help=summary, description=f"{summary.capitalize()}.")
    run.set_defaults(command=_run)
    add_case_options(run, batches="1", layouts="NHWC")
    run.add_argument("--json", type=Path, metavar="FILE", help="also write the measurements to this file")

    launch = run.add_argument_group("the study's kernel")
    for name, meaning in LAUNCH_FLAGS.items():
        default = getattr(StudyLaunch(), name)
        explanation = f"{meaning} (default: {default or 'one thread for each work item'})"
        launch.add_argument(f"--{name}", type=whole_number, default=default, metavar="N", help=explanation)
    return parser


def _run(flags: argparse.Namespace) -> int:
    try:
        launch = StudyLaunch(**{name: getattr(flags, name) for name in LAUNCH_FLAGS})
    except ValueError as error:
        raise StudyError(str(error)) from error
    request = replace(command.request_from(flags), launch=launch)
    if flags.json:
        require_destination(flags.json, machine.environment(request.device))
    report = command.measure_and_print(request)
    if flags.json:
        write_report(report, flags.json)
    return command.verdict(report)

"""Measure the report's suites of trials, and store each under reports/."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.command import exit_status, say
from vggkernels.bench.inputs.machine_file import add_machine_option, find_machine
from vggkernels.bench.inputs.options import Parser, add_suite_options
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.trials import measure_trials
from vggkernels.bench.outputs.destination import Content, Kind, require_stores, suite_path
from vggkernels.study.suites import SUITES

REPORTS = Path(__file__).resolve().parent.parent / "reports"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    add_suite_options(parser, SUITES, REPORTS)
    add_machine_option(parser, "the GPU at hand")
    flags = parser.parse_args(arguments)
    device = hardware.require_gpu("measuring trials")
    card = hardware.card(device)
    modelled = find_machine(flags.machine) if flags.machine else card
    environment = hardware.environment(device)
    paths = {suite: suite_path(flags.folder, environment, suite) for suite in flags.suite}
    require_stores(paths.values(), Content(Kind.TRIALS, environment.gpu), [flags.machine and Path(flags.machine)])
    status = 0
    for suite, path in paths.items():
        report = measure_trials(SUITES[suite](card), modelled, 0, device, say)
        status = max(status, command.store(report, path))
    return status


if __name__ == "__main__":
    sys.exit(exit_status(main))

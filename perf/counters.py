"""Read hardware counters of the study's kernels, the ladder, ours and the vendor's with Nsight Compute."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.study import command, counters, machine
from vggkernels.study.destination import suite_paths
from vggkernels.study.files import write_atomically
from vggkernels.study.options import Parser, add_suite_options
from vggkernels.study.suites import SUITES

REPORTS = Path(__file__).resolve().parent.parent / "reports"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    add_suite_options(parser, SUITES, REPORTS)
    flags = parser.parse_args(arguments)
    ncu = counters.find_ncu()
    environment = machine.environment(machine.require_gpu("reading counters"))
    for suite, path in suite_paths(flags.folder, environment, flags.suite, ".csv").items():
        write_atomically(path, counters.collect(ncu, suite))
        command.say(f"Wrote {path}")
    return 0


if __name__ == "__main__":
    sys.exit(command.exit_status(main))

"""Read hardware counters of the study's kernels, the ladder, ours and the vendor's with Nsight Compute."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench.command import exit_status, say
from vggkernels.bench.files import write_atomically
from vggkernels.bench.inputs.options import Parser, add_suite_options
from vggkernels.bench.measuring import hardware
from vggkernels.bench.outputs.destination import Content, Kind, require_outputs, suite_path
from vggkernels.study import counters
from vggkernels.study.suites import PROFILED

REPORTS = Path(__file__).resolve().parent.parent / "reports"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    add_suite_options(parser, PROFILED, REPORTS)
    flags = parser.parse_args(arguments)
    ncu = counters.find_ncu()
    environment = hardware.environment(hardware.require_gpu("reading counters"))
    paths = {suite: suite_path(flags.folder, environment, suite, ".csv") for suite in flags.suite}
    require_outputs((path, Content(Kind.COUNTERS, gpu=True, csv=True)) for path in paths.values())
    for suite, path in paths.items():
        write_atomically(path, counters.collect(ncu, suite))
        say(f"Wrote {path}")
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""Measure this GPU's constants with microbenchmarks, and write a machine file for the performance model."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.study import command, machine
from vggkernels.study.calibration import calibrate
from vggkernels.study.files import require_writable
from vggkernels.study.machine_file import MACHINE_FILE
from vggkernels.study.measure import today
from vggkernels.study.options import Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("output", type=Path, help="the machine file to write")
    path = parser.parse_args(arguments).output
    device = machine.require_gpu("calibration")
    require_writable(path)
    source = f"Measured by perf/calibrate.py on {today()}."
    MACHINE_FILE.write(calibrate(machine.card(device), device, source), path)
    print(path.read_text(), end="")
    return 0


if __name__ == "__main__":
    sys.exit(command.exit_status(main))

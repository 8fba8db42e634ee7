"""Measure this GPU's constants with microbenchmarks, and write a machine file for the performance model."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.command import exit_status
from vggkernels.bench.inputs.machine_file import MACHINE_FILE
from vggkernels.bench.inputs.options import Parser
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.hardware import commit
from vggkernels.bench.measuring.measure import today
from vggkernels.bench.model.calibration import calibrate
from vggkernels.bench.outputs.destination import Content, Kind, require_outputs


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("output", type=Path, help="the machine file to write")
    path = parser.parse_args(arguments).output
    device = hardware.require_gpu("calibration")
    require_outputs([(path, Content(Kind.MACHINE))])
    stamp = f" at commit {name}" if (name := commit()) else ""
    card = calibrate(hardware.card(device), device, f"Measured by perf/calibrate.py on {today()}{stamp}.")
    return command.keep(MACHINE_FILE.text(card), MACHINE_FILE, card, path)


if __name__ == "__main__":
    sys.exit(exit_status(main))

"""Train two small networks with and without vk.accelerate, and store their loss curves under reports/."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.inputs.options import Parser
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.measure import today
from vggkernels.bench.networks import learning
from vggkernels.bench.outputs.destination import Content, Kind, require_stores, suite_path

REPORTS = Path(__file__).resolve().parent.parent / "reports"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=REPORTS, help="where to write (default: reports/)")
    folder = parser.parse_args(arguments).folder
    environment = hardware.environment(device := hardware.require_gpu("training networks"))
    path = suite_path(folder, environment, "learning")
    require_stores([path], Content(Kind.LEARNING, environment.gpu))
    curves = [learning.curves(name, learning.Scale(), device) for name in learning.NETWORKS]
    faults = [each.network for each in curves if not each.agrees]
    record = learning.Learning(today(), environment, curves)
    return command.keep("\n".join(map(str, curves)), learning.LEARNING, record, path, faults)


if __name__ == "__main__":
    sys.exit(command.exit_status(main))

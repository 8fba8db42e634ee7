"""Time whole networks in eager PyTorch, compiled and accelerated, and store the result under reports/."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.study import command, machine, network, network_table
from vggkernels.study.destination import suite_paths
from vggkernels.study.measure import today
from vggkernels.study.options import Parser

REPORTS = Path(__file__).resolve().parent.parent / "reports"
RUNS = (
    "vgg16 --batch 16",
    "vgg16 --batch 16 --precision fp16 --layout NHWC",
    "vgg16 --batch 32 --precision bf16 --layout NHWC --backward",
    "lpips --batch 8 --size 256 --backward",
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=REPORTS, help="where to write (default: reports/)")
    folder = parser.parse_args(arguments).folder
    environment = machine.environment(machine.require_gpu("timing networks"))
    path = suite_paths(folder, environment, ["networks"], ".json")["networks"]
    network.add_options(each := Parser())
    results = []
    for request in [network.request_from(each.parse_args(run.split())) for run in RUNS]:
        results.append(network.measure(request, command.say))
        print(network_table.terminal_text(results[-1]), end="\n\n", flush=True)
    faults = [network_table.title(result.request) for result in results if not result.agrees]
    return command.keep(network.NETWORKS, network.Networks(today(), results), path, faults)


if __name__ == "__main__":
    sys.exit(command.exit_status(main))

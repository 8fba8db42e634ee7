"""Race convolutions of real networks against cuDNN, forward and backward, and store the result under reports/."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.command import exit_status, say
from vggkernels.bench.inputs.options import Parser
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.survey import LAYER_LIST, SURVEY, survey, terminal_text
from vggkernels.bench.outputs.destination import Content, Kind, require_stores, suite_path

HERE = Path(__file__).resolve().parent


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--layers", type=Path, metavar="FILE", help="your own list, in the form of perf/layers.json")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: reports/<card>-layers.json")
    flags = parser.parse_args(arguments)
    if flags.layers and not flags.output:
        parser.error("--layers needs --output")
    source = flags.layers or HERE / "layers.json"
    layers, device = LAYER_LIST.read(source).layers, hardware.require_gpu("racing cuDNN")
    environment = hardware.environment(device)
    path = flags.output or suite_path(HERE.parent / "reports", environment, "layers")
    require_stores([path], Content(Kind.SURVEY, environment.gpu), inputs=[source])
    result = survey(layers, device, say)
    faults = [f"{race.layer.name}, {race.mode}" for race in result.races if not race.passed]
    return command.keep(terminal_text(result), SURVEY, result, path, faults)


if __name__ == "__main__":
    sys.exit(exit_status(main))

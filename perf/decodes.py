"""Decode real pictures with a trained autoencoder in bf16 and FP8, and store times, quality and pictures."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.inputs.options import Parser
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.measure import today
from vggkernels.bench.networks import decodes
from vggkernels.bench.outputs.destination import PICTURE, Content, Kind, require_outputs, require_stores, suite_path
from vggkernels.study import figures
from vggkernels.study.report.fp8 import decoded_pictures

REPORTS = Path(__file__).resolve().parent.parent / "reports"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=REPORTS, help="where to write (default: reports/)")
    parser.add_argument("--model", default=decodes.MODEL, help=f"a folder with a copy of {decodes.MODEL}")
    flags = parser.parse_args(arguments)
    environment = hardware.environment(device := hardware.require_gpu("decoding in FP8"))
    path, picture = (suite_path(flags.folder, environment, "decodes", suffix) for suffix in (".json", ".jpg"))
    require_stores([path], Content(Kind.DECODES, environment.gpu))
    require_outputs([(picture, PICTURE)])
    decoders, pictures = decodes.measure(decodes.load(flags.model), decodes.SIDE, device)
    faults = [each.name for each in decoders if not all(db >= decodes.LEAST_DECIBELS for db in each.decibels.values())]
    record = decodes.Decodes(today(), environment, decoders)
    if not faults:
        figures.save(decoded_pictures(record, pictures), picture)
    return command.keep("\n".join(map(str, decoders)), decodes.DECODES, record, path, faults)


if __name__ == "__main__":
    sys.exit(command.exit_status(main))

"""Time whole networks in eager PyTorch, compiled and accelerated, and store the result under reports/."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.command import exit_status, say
from vggkernels.bench.inputs.options import Parser
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.measure import today
from vggkernels.bench.networks import network, network_table
from vggkernels.bench.outputs.destination import Content, Kind, require_stores, suite_path

REPORTS = Path(__file__).resolve().parent.parent / "reports"
SECONDS = 1  # of sustained load
RUNS = (
    "autoencoder_kl --size 1024 --precision bf16",
    "autoencoder_kl --size 1024 --precision fp8 --no-compile",
    "autoencoder_kl --size 1024 --no-compile",
    "wan_decoder --size 640 --precision bf16 --no-compile",
    "wan_decoder --size 640 --precision fp8 --no-compile",
    "unet2d --batch 8 --size 256 --precision fp16",
    "convnext_tiny --batch 128 --precision bf16 --layout NHWC",
    "efficientnet_b0 --batch 128 --precision fp16 --layout NHWC",
    "resnet50 --batch 128 --precision bf16 --layout NHWC --train",
    "resnet50 --batch 64 --train --no-compile",
    "autoencoder_kl --batch 8 --size 256 --precision bf16 --train",
    "unet2d --batch 16 --size 128 --precision bf16 --train --no-compile",
    "vgg16 --batch 16",
    "vgg16 --batch 16 --precision fp16 --layout NHWC",
    "vgg16 --batch 32 --precision bf16 --layout NHWC --backward",
    "lpips --batch 8 --size 256 --backward",
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=REPORTS, help="where to write (default: reports/)")
    folder = parser.parse_args(arguments).folder
    environment = hardware.environment(hardware.require_gpu("timing networks"))
    path = suite_path(folder, environment, "networks")
    require_stores([path], Content(Kind.NETWORKS, environment.gpu))
    network.add_options(each := Parser())
    requests = [network.request_from(each.parse_args(f"{run} --seconds {SECONDS}".split())) for run in RUNS]
    results = [network.measure(request, say, each_layer=False) for request in requests]
    faults = [network_table.title(result.request) for result in results if not result.agrees]
    tables = "\n\n".join(map(network_table.terminal_text, results))
    return command.keep(tables, network.NETWORKS, network.Networks(today(), results), path, faults)


if __name__ == "__main__":
    sys.exit(exit_status(main))

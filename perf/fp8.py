"""Race wide layers in FP8 against cuDNN in bf16 and against its own FP8 plans, and store the result under reports/."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.inputs.options import Parser
from vggkernels.bench.layers import FP8, Layer
from vggkernels.bench.measuring import cudnn_plans, hardware
from vggkernels.bench.measuring.measure import Request
from vggkernels.bench.outputs.destination import Content, Kind, require_stores, suite_path

REPORTS = Path(__file__).resolve().parent.parent / "reports"
WORKLOADS = (
    (Layer.vgg("VGG's Conv3_2", 256, 256, 56, 56), 16),
    (Layer.vgg("A decoder's widest", 512, 512, 256, 256), 1),
    (Layer.vgg("A decoder's largest", 128, 128, 1024, 1024), 1),
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=REPORTS, help="where to write (default: reports/)")
    folder = parser.parse_args(arguments).folder
    environment = hardware.environment(device := hardware.require_gpu("racing cuDNN"))
    cudnn_plans.require_frontend()
    path = suite_path(folder, environment, FP8.name)
    require_stores([path], Content(Kind.RUN, environment.gpu))
    request = Request(WORKLOADS, [FP8.name], ["NHWC"], 0, device, every_plan=[FP8.name], with_study=False)
    return command.store(command.measure_aloud(request), path)


if __name__ == "__main__":
    sys.exit(command.exit_status(main))

"""Draw the Titan V's roofline, and the roofline and speed-up chart of a stored report. Needs no GPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.study import command, plots
from vggkernels.study.options import Parser
from vggkernels.study.records import read_report

H100_REPORT = Path(__file__).resolve().parent.parent / "reports" / "h100.json"


def draw(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    explanation = "a file from perf/compare.py; the figures go beside it (default: reports/h100.json)"
    parser.add_argument("report", type=Path, nargs="?", default=H100_REPORT, help=explanation)
    path = parser.parse_args(arguments).report

    report = read_report(path)
    figures = {
        "roofline-titan-v.png": plots.titan_v_roofline(),
        f"roofline-{path.stem}.png": plots.measured_roofline(report),
        "speedup.png" if path.name == H100_REPORT.name else f"speedup-{path.stem}.png": plots.speedup_chart(report),
    }
    for name, figure in figures.items():
        plots.save(figure, path.with_name(name))
        command.say(f"Wrote {path.with_name(name)}")
    return 0


if __name__ == "__main__":
    sys.exit(command.exit_status(draw))

"""Draw the Titan V's roofline, and the roofline and speed-up chart of each stored report. Needs no GPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.study import command, figures, plots
from vggkernels.study.options import Parser
from vggkernels.study.records import read_report

REPORTS = Path(__file__).resolve().parent.parent / "reports"
OTHER_FILES = (".failed.json", "-layers.json", "-networks.json")


def draw(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    explanation = "a file from perf/compare.py; the figures go beside it (default: every card's in reports/)"
    parser.add_argument("report", type=Path, nargs="?", help=explanation)
    named = parser.parse_args(arguments).report

    pictures = {"roofline-titan-v.png": plots.titan_v_roofline()}
    stored = [path for path in sorted(REPORTS.glob("*.json")) if not path.name.endswith(OTHER_FILES)]
    for path in [named] if named else stored:
        report = read_report(path)
        if named or report.ceilings:
            pictures[f"roofline-{path.stem}.png"] = plots.measured_roofline(report)
            pictures[f"speedup-{path.stem}.png"] = plots.speedup_chart(report)
    folder = named.parent if named else REPORTS
    for name, figure in pictures.items():
        figures.save(figure, folder / name)
        command.say(f"Wrote {folder / name}")
    return 0


if __name__ == "__main__":
    sys.exit(command.exit_status(draw))

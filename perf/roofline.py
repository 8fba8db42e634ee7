"""Draw the Titan V's roofline, and the roofline and speed-up chart of each stored report. Needs no GPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from vggkernels.bench.command import exit_status, say
from vggkernels.bench.errors import StudyError
from vggkernels.bench.inputs.options import Parser
from vggkernels.bench.outputs.destination import FAILED_SUFFIX, PICTURE, Kind, content_of, require_outputs
from vggkernels.bench.records import read_report
from vggkernels.study import figures, plots

REPORTS = Path(__file__).resolve().parent.parent / "reports"


def draw(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    explanation = "a file from perf/compare.py; the figures go beside it (default: every card's in reports/)"
    parser.add_argument("report", type=Path, nargs="?", help=explanation)
    named = parser.parse_args(arguments).report

    pictures = {"roofline-titan-v.png": plots.titan_v_roofline()} | (_pictures(named) if named else _stored_pictures())
    folder = named.parent if named else REPORTS
    require_outputs([(folder / name, PICTURE) for name in pictures], inputs=[named])
    for name, figure in pictures.items():
        figures.save(figure, folder / name)
        say(f"Wrote {folder / name}")
    return 0


def _pictures(path: Path) -> dict[str, Figure]:
    report = read_report(path)
    return {
        f"roofline-{path.stem}.png": plots.measured_roofline(report),
        f"speedup-{path.stem}.png": plots.speedup_chart(report),
    }


def _stored_pictures() -> dict[str, Figure]:
    """Of every comparison that passed. Whatever else lies in the folder is passed over."""
    pictures: dict[str, Figure] = {}
    for path in sorted(REPORTS.glob("*.json")):
        try:
            if content_of(path).kind in (Kind.COMPARISON, Kind.NEWER) and not path.name.endswith(FAILED_SUFFIX):
                pictures |= _pictures(path)
        except StudyError as error:
            say(f"Passing over {path.name}: {error}")
    return pictures


if __name__ == "__main__":
    sys.exit(exit_status(draw))

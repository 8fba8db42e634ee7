"""Redraw every table and picture of the report and the docs from the stored measurements. Needs no GPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.bench.command import exit_status, say
from vggkernels.bench.files import write_atomically
from vggkernels.bench.inputs.options import Parser
from vggkernels.bench.outputs.destination import PICTURE, Content, Kind, require_outputs
from vggkernels.study import figures
from vggkernels.study.report.documents import DOCUMENTS, PICTURES, drawn, refreshed
from vggkernels.study.report.evidence import Evidence

ROOT = Path(__file__).resolve().parent.parent


def main(arguments: Sequence[str] | None = None) -> int:
    Parser(description=__doc__).parse_args(arguments)
    evidence = Evidence(ROOT / "reports")
    documents = [ROOT / name for name in DOCUMENTS]
    require_outputs((evidence.folder / name, PICTURE) for name in PICTURES)
    require_outputs((path, Content(Kind.OTHER)) for path in documents)
    for path, figure in drawn(evidence):
        figures.save(figure, path)
        say(f"Wrote {path}")
    for path in documents:
        write_atomically(path, refreshed(path, evidence).encode())
        say(f"Wrote {path}")
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))

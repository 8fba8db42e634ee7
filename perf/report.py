"""Redraw every table and picture of the report and the docs from the stored measurements. Needs no GPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from vggkernels.report.documents import DOCUMENTS, drawn, refreshed
from vggkernels.report.evidence import Evidence
from vggkernels.study import command, figures
from vggkernels.study.files import write_atomically
from vggkernels.study.options import Parser

ROOT = Path(__file__).resolve().parent.parent


def main(arguments: Sequence[str] | None = None) -> int:
    Parser(description=__doc__).parse_args(arguments)
    evidence = Evidence(ROOT / "reports")
    for path, figure in drawn(evidence):
        figures.save(figure, path)
        command.say(f"Wrote {path}")
    for path in (ROOT / name for name in DOCUMENTS):
        write_atomically(path, refreshed(path, evidence).encode())
        command.say(f"Wrote {path}")
    return 0


if __name__ == "__main__":
    sys.exit(command.exit_status(main))

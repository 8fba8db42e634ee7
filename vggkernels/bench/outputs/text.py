"""Numbers and rows as text: for the terminal, for Markdown, and for a spreadsheet."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from vggkernels.bench.files import write_atomically

ABSENT = "-"

Rows = Sequence[Sequence[str]]


def microseconds(value: float) -> str:
    return f"{value:,.{0 if value >= 1000 else 1}f}"


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.4f}"


def ratio(value: float | None, sign: str = "×") -> str:
    if value is None:
        return ABSENT
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 4}f}{sign}"


def error(value: float | None) -> str:
    return "invalid" if value is None else f"{value:.1e}"


def size(value: float) -> str:
    """Bytes, in powers of ten."""
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:,.1f} TB"


def printable(name: str) -> str:
    """A user's name on one line, with the characters spelled out that would steer a terminal or fail to encode."""
    return "".join(ascii(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cs") else each for each in name)


def literal(name: str) -> str:
    """A user's name as Markdown that shows just that name."""
    return re.sub(r"[\\|<>*_`\[\]&$~]", r"\\\g<0>", printable(name))


def _aligned(rows: Rows, text_columns: int) -> list[list[str]]:
    """Pad every column to one width: the leading text columns to the left, and the figures to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [cell.ljust(widths[at]) if at < text_columns else cell.rjust(widths[at]) for at, cell in enumerate(row)]
        for row in rows
    ]


def columns(rows: Rows, text_columns: int) -> list[str]:
    return ["  ".join(cells).rstrip() for cells in _aligned(rows, text_columns)]


def grouped(header: Sequence[str], rows: Rows, headings: Sequence[str], text_columns: int) -> str:
    """One table, with a line above each run of rows that have the same heading."""
    head, *body = columns([header, *rows], text_columns)
    groups = itertools.groupby(zip(headings, body, strict=True), lambda pair: pair[0])
    blocks = ["\n".join([printable(heading), *(line for _, line in group)]) for heading, group in groups]
    return "\n".join([head, "-" * len(head), "\n\n".join(blocks)])


def markdown(header: Sequence[str], rows: Rows, text_columns: int = 1) -> str:
    header, *cells = [list(map(literal, row)) for row in (header, *rows)]
    rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *cells])


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return float(f"{value:.6g}") if isinstance(value, float) else value


def write_spreadsheet(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """CSV, with the byte-order mark that makes spreadsheets read it as UTF-8."""
    lines = io.StringIO()
    csv.writer(lines).writerows([rows[0].keys(), *(map(_cell, row.values()) for row in rows)])
    write_atomically(path, lines.getvalue().encode("utf-8-sig", "backslashreplace"))

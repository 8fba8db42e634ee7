"""The header and rows of a table in text: CSV from a spreadsheet, Markdown, or the columns of `numpy.savetxt`."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import read_bytes

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
MARKS = (",", ";", "\t", "|")
SPACES = (r"\s{2,}", r"\s+")  # Where wide gaps align the columns, a cell may hold several words.
DELIMITERS = (*MARKS, *SPACES)
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|//|/\*|;|--(?= *[\w(])|%\s|~~|<!--)")  # but not #N/A or #REF!
HTML_COMMENT = re.compile(r"^ *<!--((?!<!--).)*?--> *\r?$", re.MULTILINE | re.DOTALL)  # of whole lines
RULE = re.compile(r"[-=:+|\s]*|```\w*")  # an empty row, a line drawn between rows, or Markdown's code fence


class Row(NamedTuple):
    line: int
    cells: list[str]
    commented: bool

    @property
    def has_number(self) -> bool:
        return any(re.fullmatch(r"\d[\d.,e+]*", cell) for cell in self.cells)


class Table(NamedTuple):
    header: Row
    rows: list[Row]
    delimiter: str


def read_table(path: Path, known_titles: Callable[[list[str]], int]) -> Table | None:
    """`known_titles` counts the columns that a row names, and gives 0 unless the row can be the header."""
    decoded = charset_normalizer.from_bytes(read_bytes(path), cp_isolation=ENCODINGS, threshold=1).best()
    if decoded is None:
        raise StudyError(f"{path} is not text: save it as CSV in UTF-8")
    text = _without_markdown(str(decoded))
    headers = [(delimiter, row) for delimiter in DELIMITERS for row in _headers(text, delimiter, known_titles)]
    if not headers:
        return None
    # A title or a comment may name columns too, so the row that looks most like a header is taken.
    delimiter, header = max(headers, key=lambda h: (h[0] in MARKS, not h[1].commented, known_titles(h[1].cells)))
    if header.commented or delimiter in SPACES:  # NumPy writes the header as it is given, whatever divides the numbers.
        delimiter = next((each for each in DELIMITERS if _divides(text, each, header)), delimiter)
    try:
        return Table(header, [row for row in _rows(text, delimiter) if row.line > header.line], delimiter)
    except csv.Error as error:
        raise StudyError(f"{path}, {error}") from error


def _without_markdown(text: str) -> str:
    """Drop HTML comments, and a Markdown table's outer bars, emphasis and prose. Lines keep their numbers."""
    visible = HTML_COMMENT.sub(lambda comment: re.sub(r"[^\r\n]", "", comment[0]), text)
    lines = [line.strip() for line in io.StringIO(visible, newline="")]
    if not any("|" in line and "-" in line and RULE.fullmatch(line) for line in lines):
        return visible
    return "\n".join(re.sub(r"^\||\|$|\*\*|`", "", line) if "|" in line else "" for line in lines)


def _headers(text: str, delimiter: str, known_titles: Callable[[list[str]], int]) -> list[Row]:
    """The rows that could be the header: the first one, and any others before the numbers begin."""
    found: list[Row] = []
    with suppress(csv.Error):  # The delimiter may be the wrong one. Reading the rows reports a real fault.
        for row in _rows(text, delimiter):
            if known_titles(row.cells) and (delimiter in MARKS or set(MARKS).isdisjoint("".join(row.cells))):
                found.append(row)
            elif found and row.has_number and not row.commented:
                break
    return found


def _divides(text: str, delimiter: str, header: Row) -> bool:
    """Whether the first row below the header falls into as many cells as it has."""
    with suppress(csv.Error):
        below = (row for row in _rows(text, delimiter) if row.line > header.line and not row.commented)
        return next((len(row.cells) == len(header.cells) for row in below), False)
    return False


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """Those that hold something, with the line on which each starts."""
    lines, line = io.StringIO(text, newline=""), 1
    mark = delimiter if delimiter in MARKS else "\t"
    for first in lines:
        marker = None if first.lstrip().startswith(mark) else COMMENT.match(first)
        if delimiter in SPACES:
            first = re.sub(delimiter, mark, first[marker.end() if marker else 0 :].strip())
        # A quoted cell may go on over several lines, but a comment ends with its own.
        reader = csv.reader(chain([first], () if marker else lines), delimiter=mark, skipinitialspace=True)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            raise csv.Error(f"line {line}: {error}") from error
        if any(cell.count(mark) > 1 and "\n" in cell for cell in cells):
            raise csv.Error(f"line {line}: a quote is left open, and takes in the rows below")
        if not RULE.fullmatch("".join(cells)):
            yield Row(line, cells, bool(marker or COMMENT.match(next(filter(None, cells)))))
        line += reader.line_num

"""A table of layers, with one layer in each row."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from vggkernels.bench.errors import StudyError
from vggkernels.bench.inputs.delimited import SPACES, Row, Table, read_table
from vggkernels.bench.inputs.layer_columns import SIDES, fields_of, near_miss
from vggkernels.bench.inputs.layer_text import (
    PAIRS,
    BadField,
    count,
    layer_from,
    refuse_channel_list,
    refuse_list,
    side,
)
from vggkernels.bench.layers import Layer

BLANKS = ("", "-", "\u2013", "\u2014", "na", "n/a", "none", "null", "nan")
TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
NOTES = re.compile("note|comment|remark|description", re.IGNORECASE)
LARGEST_USUAL_FILTER, WIDEST_IMAGE = 16, 4  # in pixels, and as the ratio of its sides

Fields = list[str | None]  # of each column


def read_layers(path: Path, notify: Callable[[str], None]) -> list[Layer]:
    table = read_table(path, _known_titles)
    if table is None:
        raise StudyError(f"{path} has no header with the columns inputs and outputs: is it a CSV file of layers?")
    fields = fields_of(table.header.cells)
    rows = _layer_rows(table, fields, path)
    ignored = _ignored_columns(table.header, rows, fields, path)
    layers = []
    for row in rows:
        try:
            _require_fit(row, table)
            if table.delimiter == ",":
                _refuse_split_pair(row, table, fields)
            layers.append(_layer(fields, row))
        except BadField as error:
            column = f"column {fields.index(error.field) + 1} ({error.field})" if error.field in fields else error.field
            raise StudyError(f"{path}, line {row.line}, {column}: {error}") from error
    if not layers:
        raise StudyError(f"{path} has a header but no layers")
    if ignored:
        notify(f"{path}: ignoring the columns {', '.join(map(repr, ignored))}")
    if lines := [str(row.line) for row in table.rows if _is_remark(row) and row.has_number]:
        notify(f"{path}: skipping the comment or total on line {', '.join(lines)}")
    return layers


def _known_titles(cells: list[str]) -> int:
    """A header names at least the inputs and the outputs."""
    known = set(filter(None, fields_of(cells)))
    return len(known) if {"inputs", "outputs"} <= known else 0


def _is_remark(row: Row) -> bool:
    return row.commented or bool(TOTAL.fullmatch(next(filter(None, row.cells))))


def _layer_rows(table: Table, fields: Fields, path: Path) -> list[Row]:
    """All but the comments, the totals, and the header where it comes again, as when two files were joined."""
    rows = []
    for row in table.rows:
        titles = fields_of(row.cells)
        if not _is_remark(row) and titles != fields:
            rows.append(row)
        elif rows and table.header.commented and titles != fields and all(titles) and _known_titles(row.cells):
            raise StudyError(f"{path}, line {row.line}: a second header names other columns than the first")
    return rows


def _ignored_columns(header: Row, rows: list[Row], fields: Fields, path: Path) -> list[str]:
    """The titles of the columns that hold only notes."""
    ignored = []
    for column, (title, field) in enumerate(zip(header.cells, fields, strict=True)):
        if field and fields.count(field) > 1:
            raise StudyError(f"{path} has two columns for {field}")
        if title and not field:
            if meant := near_miss(title, [row.cells[column] for row in rows if column < len(row.cells)], fields):
                raise StudyError(
                    f"{path}, line {header.line}, column {column + 1}: {title!r} is not a known column. "
                    f"Name it {meant} if that is what it holds, or notes to have it ignored"
                )
            ignored.append(title)
    return ignored


def _require_fit(row: Row, table: Table) -> None:
    """A cell too many or too few would move the others under the wrong titles."""
    titles = table.header.cells
    if table.delimiter in SPACES and len(row.cells) != len(titles):
        problem = f"the header has {len(titles)}: where spaces divide the cells, write - for an empty one"
        raise BadField(f"{len(row.cells)} cells", problem)
    titled = max(column for column, title in enumerate(titles, start=1) if title)
    for column, cell in enumerate(row.cells[titled:], start=titled + 1):
        if cell[:1].isdigit() or (cell and column > len(titles)):
            raise BadField(f"column {column}", f"{cell!r} has no header: does a cell hold the separator unquoted?")


def _refuse_split_pair(row: Row, table: Table, fields: Fields) -> None:
    """An unquoted 540,960 is two cells. It shows as a row longer than the rest, or as an image's side out of place."""
    titles, cells = table.header.cells, row.cells
    longer = len(cells) > len(titles) and len(cells) > min(len(each.cells) for each in table.rows if not each.commented)
    for column, (first, second) in enumerate(pairwise(cells[: len(titles)])):
        if fields[column] in PAIRS and first.isdecimal() and second.isdecimal():
            side_like = fields[column] == "size" and float(second) > max(
                LARGEST_USUAL_FILTER, float(first) / WIDEST_IMAGE
            )
            misplaced = fields[column + 1] in (*PAIRS, "name") or NOTES.match(titles[column + 1])
            if longer or (side_like and (misplaced or len(cells) > len(titles))):
                advice = f"write {first}x{second} if it is, and {first}x{first} if it is not"
                raise BadField(
                    fields[column] or "", f"{first},{second} may be one pair that a comma has split: {advice}"
                )


def _layer(fields: Fields, row: Row) -> Layer:
    values = {
        field: cell
        for field, cell in zip(fields, row.cells, strict=False)
        if field and (cell if field == "name" else cell.lower() not in BLANKS)
    }
    values |= _decimal_commas(values)
    for field in ("inputs", "outputs", "groups"):
        refuse_channel_list(field, values.get(field, ""))
    if sides := [name for name in SIDES if name in values]:
        if len(sides) == 1 or "size" in values:
            raise BadField(sides[0], "give either a size, or both a height and a width")
        values["size"] = "x".join(str(side(name, values[name])) for name in sides)
    layer = layer_from(values, f"line {row.line}")
    if "batch" not in values:
        return layer
    refuse_list("batch", values["batch"])
    return replace(layer, batch=count("batch", values["batch"]))


def _decimal_commas(values: dict[str, str]) -> dict[str, str]:
    """Many countries' spreadsheets write 3 as 3,0. Only a padding could be that pair, so the other cells decide."""
    whole = {field: text[:-2] for field, text in values.items() if field != "name" and re.fullmatch(r"\d+,0", text)}
    if list(whole) == ["padding"] and (padding := whole["padding"].lstrip("0")):
        raise BadField("padding", f"{values['padding']!r} could be {padding} or {padding}x0: write one of those")
    return {field: text for field, text in whole.items() if field in PAIRS}

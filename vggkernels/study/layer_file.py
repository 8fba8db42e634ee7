"""A CSV file of layers, as a text editor or a spreadsheet saves it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import charset_normalizer

from vggkernels.study.errors import StudyError
from vggkernels.study.files import read_bytes
from vggkernels.study.layers import Layer
from vggkernels.study.shapes import FIELDS, BadField, count, layer_from

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
DELIMITERS = ",;\t|"
SIDES = ("height", "width")  # may stand for the size
COLUMNS = {field: field for field in (*FIELDS, *SIDES, "batch")} | {
    "layer": "name",
    "inchannels": "inputs",
    "infeatures": "inputs",
    "outchannels": "outputs",
    "outfeatures": "outputs",
    "kernelsize": "filter",
    "filtersize": "filter",
    "batchsize": "batch",
}
BLANKS = ("", "-", "\u2013", "\u2014", "na", "n/a", "none", "null", "nan")

Rows = Iterator[tuple[int, list[str]]]


def read_layers(path: Path, notify: Callable[[str], None]) -> list[tuple[Layer, int | None]]:
    """Each row's layer, and its batch if it has one."""
    decoded = charset_normalizer.from_bytes(read_bytes(path), cp_isolation=ENCODINGS, threshold=1).best()
    if decoded is None:
        raise StudyError(f"{path} is not text: save it as CSV in UTF-8")
    header, rows = _table(str(decoded), path)
    fields = list(map(_field, header))
    for field in filter(None, fields):
        if fields.count(field) > 1:
            raise StudyError(f"{path} has two columns for {field}")

    layers = []
    for line, cells in rows:
        if list(map(_field, cells)) == fields:  # the header again, as where two files were joined
            continue
        try:
            layers.append(_layer(fields, cells, f"line {line}"))
        except BadField as error:
            column = f"column {fields.index(error.field) + 1} ({error.field})" if error.field in fields else error.field
            raise StudyError(f"{path}, line {line}, {column}: {error}") from error
    if not layers:
        raise StudyError(f"{path} has a header but no layers")
    if unknown := [repr(title) for title, field in zip(header, fields, strict=True) if title and not field]:
        notify(f"{path}: ignoring the columns {', '.join(unknown)}")
    return layers


def _field(title: str) -> str | None:
    return COLUMNS.get(re.sub(r"[\W_]", "", title.lower()))


def _rows(text: str, delimiter: str, path: Path) -> Rows:
    """Those that hold something other than a comment, with the line on which each starts."""
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cell.count(delimiter) > 1 and "\n" in cell for cell in cells):
                raise csv.Error("a quote is left open, and takes in the rows below")
            if any(cells) and not (cells[0].startswith("#") and not any(cell.isdigit() for cell in cells[1:])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise StudyError(f"{path}, line {line}: {error}") from error


def _table(text: str, path: Path) -> tuple[list[str], Rows]:
    """The header is the first row that names inputs and outputs. Whatever stands above it is a title."""
    for delimiter in DELIMITERS:
        rows = _rows(text, delimiter, path)
        for _, cells in rows:
            if {"inputs", "outputs"} <= set(map(_field, cells)):
                return cells, rows
    raise StudyError(f"{path} has no header with the columns inputs and outputs: is it a CSV file of layers?")


def _layer(fields: list[str | None], cells: list[str], default_name: str) -> tuple[Layer, int | None]:
    for column, cell in enumerate(cells[len(fields) :], start=len(fields) + 1):
        if cell:
            raise BadField(f"column {column}", f"{cell!r} has no header: does a cell hold the separator unquoted?")
    values = {
        field: cell
        for field, cell in zip(fields, cells, strict=False)
        if field and (cell if field == "name" else cell.lower() not in BLANKS)
    }
    if sides := [side for side in SIDES if side in values]:
        if len(sides) == 1 or "size" in values:
            raise BadField(sides[0], "give either a size, or both a height and a width")
        values["size"] = "x".join(str(count(side, values[side])) for side in sides)
    return layer_from(values, default_name), count("batch", values["batch"]) if "batch" in values else None

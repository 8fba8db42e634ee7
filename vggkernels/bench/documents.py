"""Versioned JSON files whose schema is a dataclass. A later release may add fields that have defaults."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import read_bytes, write_atomically

Record = TypeVar("Record")
Members = dict[str, Any]

MISSPELT = 0.75  # difflib's likeness, from which an unknown member counts as a misspelling


@dataclass(frozen=True)
class _Versioned:
    version: Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Format(Generic[Record]):
    name: str
    version: int
    noun: str
    schema: type[Record]
    expand: Callable[[Members], Members] = dict  # spells out the short forms that a file may use

    def write(self, record: Any, path: Path) -> None:
        document = {"format": self.name, "version": self.version, **asdict(record)}
        write_atomically(path, (json.dumps(document, indent=1, allow_nan=False) + "\n").encode())

    def read(self, path: Path) -> Record:
        try:
            # From bytes, json works out the encoding and drops a BOM.
            document = json.loads(read_bytes(path), object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise StudyError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise StudyError(f"{path} is not a vggkernels {self.noun} file")
        try:
            version = msgspec.convert(document, _Versioned, strict=False).version
            if version > self.version:
                raise StudyError(
                    f"{path} has format version {version}, and this release reads up to {self.version}: upgrade it"
                )
            record = msgspec.convert(self.expand(document), self.schema, strict=False)  # so 40e6 is a whole number
            _check(record, document, "$")
        except (msgspec.ValidationError, ValueError) as error:
            raise StudyError(f"{path} is not a valid {self.noun} file: {error}") from error
        return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> Members:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"`{Counter(name for name, _ in pairs).most_common(1)[0][0]}` is given twice")
    return members


def _check(value: Any, written: Any, where: str) -> None:
    """No format holds a negative number. Unknown members are ignored, unless one misspells a field that is left out."""
    if isinstance(value, int | float) and not 0 <= value <= sys.float_info.max:
        raise ValueError(f"Expected a finite number >= 0 - at `{where}`")
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check(item, written[index], f"{where}[{index}]")
    elif is_dataclass(value):
        names = [field.name for field in fields(value)]
        unknown = {name.lower(): name for name in written if name not in names}
        for name in names:
            if name in written:
                _check(getattr(value, name), written[name], f"{where}.{name}")
            elif alike := get_close_matches(name, unknown, cutoff=MISSPELT):
                raise ValueError(f"Unknown field `{unknown[alike[0]]}`: did you mean `{name}`? - at `{where}`")

"""Reading a file, writing one whole or not at all, and the versioned JSON formats."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from vggkernels.bench.errors import StudyError
from vggkernels.runtime.drafts import draft_beside

PROBE_BYTES = 4096  # a full disk still takes an empty file
MISSPELT = 0.75  # difflib's likeness, from which an unknown member counts as a misspelling

Record = TypeVar("Record")
Members = dict[str, Any]


def read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise StudyError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def _checked_draft(path: Path, content: bytes) -> Iterator[Path]:
    try:
        if path.exists() and not path.is_file():
            raise StudyError(f"cannot write {path}: it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise StudyError(f"cannot write {path}: it is read-only")
        with draft_beside(path, content) as draft:
            yield draft
    except OSError as error:
        raise StudyError(f"cannot write {path}: {error.strerror}") from error


def require_writable(path: Path) -> None:
    """Fail now, and not after the measurements, if `write_atomically` would."""
    with _checked_draft(path, bytes(PROBE_BYTES)):
        pass


def write_atomically(path: Path, content: bytes) -> None:
    with _checked_draft(path, content) as draft:
        draft.replace(os.path.realpath(path))


@dataclass(frozen=True)
class _Versioned:
    version: Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Format(Generic[Record]):
    """A JSON file whose schema is a dataclass. A later release may add fields that have defaults."""

    name: str
    version: int
    noun: str
    schema: type[Record]
    prepare: Callable[[Members], Members] = dict  # spells out short forms, and checks what the schema cannot

    def text(self, record: Record) -> str:
        document = {"format": self.name, "version": self.version, **msgspec.to_builtins(record)}
        return json.dumps(document, indent=1, allow_nan=False)

    def write(self, record: Record, path: Path) -> None:
        write_atomically(path, f"{self.text(record)}\n".encode())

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
            record = msgspec.convert(self.prepare(document), self.schema, strict=False)  # so 40e6 is a whole number
            _check(record, document, "$")
        except (msgspec.ValidationError, ValueError) as error:
            raise StudyError(f"{path} is not a valid {self.noun} file: {error}") from error
        return record


def require_members(members: object, names: Iterable[str], where: str) -> None:
    """Name all the members that an object lacks. The schema would stop at the first."""
    if isinstance(members, dict) and (missing := [name for name in names if name not in members]):
        raise ValueError(f"Object missing required fields `{'`, `'.join(missing)}` - at `{where}`")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Members:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"`{Counter(name for name, _ in pairs).most_common(1)[0][0]}` is given twice")
    return members


def _check(value: Any, written: Any, where: str) -> None:
    """No format holds a negative number. Unknown members are ignored, unless one misspells a field that is left out."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, msgspec.Struct):
        value = msgspec.to_builtins(value)
    if isinstance(value, int | float) and not 0 <= value <= sys.float_info.max:
        raise ValueError(f"Expected a finite number >= 0 - at `{where}`")
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check(item, written[index], f"{where}[{index}]")
    elif isinstance(value, dict):
        unknown = {name.lower(): name for name in written if name not in value}
        for name in value:
            if name in written:
                _check(value[name], written[name], f"{where}.{name}")
            elif alike := get_close_matches(name, unknown, cutoff=MISSPELT):
                raise ValueError(f"Unknown field `{unknown[alike[0]]}`: did you mean `{name}`? - at `{where}`")

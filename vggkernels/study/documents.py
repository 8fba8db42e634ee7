"""Versioned JSON files whose schema is a dataclass. A later release may add fields that have defaults."""

from __future__ import annotations

import json
import sys
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin, get_type_hints

from vggkernels.planning.problem import Pair
from vggkernels.study.errors import StudyError
from vggkernels.study.files import read_bytes, write_atomically

Record = TypeVar("Record")


@dataclass(frozen=True)
class Format(Generic[Record]):
    name: str
    version: int
    noun: str
    schema: type[Record]

    def write(self, record: Any, path: Path) -> None:
        document = {"format": self.name, "version": self.version, **asdict(record)}
        write_atomically(path, (json.dumps(document, indent=1, allow_nan=False) + "\n").encode())

    def read(self, path: Path) -> Record:
        try:
            document = json.loads(read_bytes(path))  # from bytes, json works out the encoding and drops a BOM
        except (ValueError, RecursionError) as error:
            raise StudyError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise StudyError(f"{path} is not a vggkernels {self.noun} file")
        try:
            version = _decode(int, document.get("version"), "version")
            if version > self.version:
                raise StudyError(
                    f"{path} has format version {version}, and this release reads up to {self.version}: upgrade it"
                )
            if version < 1:
                raise ValueError("version must be positive")
            record: Record = _decode(self.schema, document, "")
        except ValueError as error:
            raise StudyError(f"{path} is damaged: {error}") from error
        return record


_JSON_TYPES: dict[type, tuple[str, tuple[type, ...]]] = {
    bool: ("true or false", (bool,)),
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    str: ("a string", (str,)),
    list: ("a list", (list,)),
    dict: ("an object", (dict,)),
}


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Turn parsed JSON into the annotated type, or raise a ValueError that says where it does not fit."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        (present,) = set(arguments) - {NoneType}
        return None if value is None else _decode(present, value, where)
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"{where} must be one of {', '.join(arguments)}")
        return value
    if kind is Pair:
        if len(sides := _decode(list[int], value, where)) != 2:
            raise ValueError(f"{where} must be two whole numbers")
        return Pair(*sides)
    if is_dataclass(kind):
        return _decode_record(kind, _decode(dict, value, where), f"{where}." if where else "")
    description, accepted = _JSON_TYPES[origin or kind]
    if type(value) not in accepted:
        raise ValueError(f"{where} must be {description}")
    if kind in (int, float) and not 0 <= value <= sys.float_info.max:
        raise ValueError(f"{where} must be finite and not negative")
    if origin is list:
        return [_decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    return value


def _decode_record(kind: Any, members: dict[str, Any], prefix: str) -> Any:
    hints = get_type_hints(kind)
    values = {}
    for field in fields(kind):
        if field.name in members:
            values[field.name] = _decode(hints[field.name], members[field.name], prefix + field.name)
        elif field.default is MISSING:
            raise ValueError(f"{prefix}{field.name} is missing")
    try:
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from error

"""Measurements, and the versioned JSON file that stores them. docs/measuring.md describes the format.

The dataclasses are the schema. A later release may add fields that have defaults, and must keep reading format 1.
"""

from __future__ import annotations

import json
import sys
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from vggkernels.study.errors import StudyError
from vggkernels.study.files import write_atomically

FORMAT = "vggkernels-measurements"
VERSION = 1
WORST_ELEMENT_FACTOR = 4

Role = Literal["study", "ours", "vendor"]


def _require_positive(record: object, *names: str) -> None:
    for name in names:
        if not getattr(record, name) > 0:
            raise ValueError(f"{name} must be positive")


@dataclass(frozen=True)
class Timing:
    """`spread` is the interquartile range over the median, and None for a single sample."""

    median_us: float
    spread: float | None
    samples: int

    def __post_init__(self) -> None:
        _require_positive(self, "median_us", "samples")


@dataclass(frozen=True)
class Error:
    """Relative errors against float64. None stands for an output with a NaN, an infinity or the wrong shape."""

    norm: float | None
    worst: float | None

    def within(self, limit: float) -> bool:
        if self.norm is None or self.worst is None:
            return False
        return self.norm <= limit and self.worst <= WORST_ELEMENT_FACTOR * limit


@dataclass(frozen=True)
class Measurement:
    """One contender on one case. The vendor has no `error_limit`: its error is shown, not judged."""

    layer: str
    batch: int
    precision: str
    layout: str | None
    flop: int
    traffic_bytes: int
    contender: Role
    kernel: str
    time: Timing
    error: Error
    error_limit: float | None
    eager_time: Timing | None = None
    time_without_overlap: Timing | None = None

    def __post_init__(self) -> None:
        _require_positive(self, "batch", "flop", "traffic_bytes")

    @property
    def case(self) -> tuple[str, int, str, str | None]:
        return self.layer, self.batch, self.precision, self.layout

    @property
    def passed(self) -> bool:
        return self.error_limit is None or self.error.within(self.error_limit)

    @property
    def tflops(self) -> float:
        return self.flop / self.time.median_us / 1e6

    @property
    def gbs(self) -> float:
        return self.traffic_bytes / self.time.median_us / 1e3

    @property
    def intensity(self) -> float:
        return self.flop / self.traffic_bytes


@dataclass(frozen=True)
class Environment:
    device: str
    gpu: bool
    driver: str | None
    cuda: str | None
    cudnn: str | None
    torch: str
    vggkernels: str


@dataclass(frozen=True)
class Ceilings:
    copy_gbs: float
    fp16_tflops: float
    tf32_tflops: float
    fp32_tflops: float

    def __post_init__(self) -> None:
        _require_positive(self, *(field.name for field in fields(self)))


@dataclass(frozen=True)
class Report:
    date: str
    environment: Environment
    seed: int
    ceilings: Ceilings | None
    measurements: list[Measurement]

    @property
    def failures(self) -> list[Measurement]:
        return [measurement for measurement in self.measurements if not measurement.passed]

    def of(self, contender: Role) -> list[Measurement]:
        return [measurement for measurement in self.measurements if measurement.contender == contender]

    def vendor_for(self, measurement: Measurement) -> Measurement | None:
        """The vendor on the same case, or in another layout for the study's kernel, which has only one."""
        rivals = [vendor for vendor in self.of("vendor") if vendor.case == measurement.case]
        if not rivals and measurement.contender == "study":
            rivals = [vendor for vendor in self.of("vendor") if vendor.case[:3] == measurement.case[:3]]
        return rivals[0] if rivals else None

    def speedup(self, measurement: Measurement) -> float | None:
        """The vendor's time over this one."""
        vendor = self.vendor_for(measurement)
        return None if vendor is None else vendor.time.median_us / measurement.time.median_us


def write_report(report: Report, path: Path) -> None:
    document = {"format": FORMAT, "version": VERSION, **asdict(report)}
    write_atomically(path, (json.dumps(document, indent=1, allow_nan=False) + "\n").encode())


def read_report(path: Path) -> Report:
    try:
        document = json.loads(path.read_bytes())  # from bytes, json works out the encoding and drops a BOM
    except OSError as error:
        raise StudyError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StudyError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise StudyError(f"{path} is not a vggkernels measurement file")
    try:
        version = _decode(int, document.get("version"), "version")
        if version > VERSION:
            raise StudyError(f"{path} has format version {version}, and this release reads up to {VERSION}: upgrade it")
        if version < 1:
            raise ValueError("version must be positive")
        report: Report = _decode(Report, document, "")
    except ValueError as error:
        raise StudyError(f"{path} is damaged: {error}") from error
    return report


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

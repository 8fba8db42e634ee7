"""Measurements, and the versioned JSON file that stores them. docs/files.md describes the format.

The dataclasses are the schema. A later release may add fields that have defaults, and must keep reading format 1.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

from vggkernels.bench.files import Format
from vggkernels.bench.layers import Layer
from vggkernels.bench.outputs.text import printable
from vggkernels.runtime.timing import Timing

WORST_ELEMENT_FACTOR = 4

Role = Literal["study", "ours", "vendor", "trial"]


def _require_positive(record: object, *names: str) -> None:
    for name in names:
        if not getattr(record, name) > 0:
            raise ValueError(f"{name} must be positive")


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
class Prediction:
    """What the performance model said before the measurement."""

    time_us: float
    dram_read_bytes: float
    bottleneck: str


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
    shape: Layer | None = None
    step: str | None = None  # its place in a suite of trials
    prediction: Prediction | None = None
    pytorch_time: Timing | None = None  # where cuDNN's graph API raced too, the best of each side
    graph_api_time: Timing | None = None

    def __post_init__(self) -> None:
        _require_positive(self, "batch", "flop", "traffic_bytes")

    @property
    def case(self) -> tuple[str, int, str, str | None]:
        return self.layer, self.batch, self.precision, self.layout

    @property
    def variant(self) -> str:
        return f"{self.precision} {self.layout or ''}".rstrip()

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
    commit: str | None = None

    def __str__(self) -> str:
        names = ("driver", "CUDA", "cuDNN", "torch", "vggkernels", "commit")
        versions = (f"{name} {version}" for name in names if (version := getattr(self, name.lower())))
        return printable(", ".join([self.device, *versions]))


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
        vendors = [vendor for vendor in self.of("vendor") if vendor.shape == measurement.shape]
        rivals = [vendor for vendor in vendors if vendor.case == measurement.case]
        if not rivals and measurement.contender == "study":
            rivals = [vendor for vendor in vendors if vendor.case[:3] == measurement.case[:3]]
        return rivals[0] if rivals else None

    def speedup(self, measurement: Measurement) -> float | None:
        """The vendor's time over this one."""
        vendor = self.vendor_for(measurement)
        return None if vendor is None else vendor.time.median_us / measurement.time.median_us


MEASUREMENTS = Format("vggkernels-measurements", 1, "measurement", Report)
read_report, write_report = MEASUREMENTS.read, MEASUREMENTS.write

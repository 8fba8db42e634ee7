"""The description of a distance between two feature maps. csrc/simt/distance.h says what the fields mean."""

from __future__ import annotations

import functools
from enum import Enum
from typing import NamedTuple

from vggkernels.planner.problem import VECTOR_BYTES, Dtype

SAVED_REALS, SUBTOTALS = 4, 128
THREADS = 1 << 18  # this many threads have enough loads in flight to cover the latency of a large card's memory


class Metric(Enum):
    absolute = 0
    squared = 1
    unit = 2


class Distance(NamedTuple):
    """What a network asks for."""

    metric: Metric
    mean: bool = False
    inner_epsilon: float = 0.0
    outer_epsilon: float = 0.0


class DistanceProblem(NamedTuple):
    metric: Metric
    dtype: Dtype
    images: int
    channels: int
    pixels: int
    vectors: bool
    narrow: bool
    rows: int
    scale: float
    inner_epsilon: float
    outer_epsilon: float


@functools.lru_cache(1024)
def describe_distance(
    distance: Distance, dtype: Dtype, shape: tuple[int, ...], channels_last: bool, narrow: bool
) -> DistanceProblem:
    """The caller has checked that the channels fill whole vectors."""
    images, channels, height, width = shape
    pixels, vector = images * height * width, VECTOR_BYTES // dtype.bytes
    if distance.metric is Metric.unit:
        rows = min(pixels, max(THREADS // (channels // vector if channels_last else channels), 1))
    else:
        rows = min(pixels * channels // vector, THREADS)
    scale = 1 / (pixels * channels) if distance.mean else 1.0
    sizes = (images, channels, height * width, channels_last, narrow, rows)
    return DistanceProblem(distance.metric, dtype, *sizes, scale, distance.inner_epsilon, distance.outer_epsilon)

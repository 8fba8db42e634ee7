"""The kernels that can take a problem, each with its settings. csrc/hopper/plans.h documents the fields."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from vggkernels.planning.problem import Dtype, Problem

WARP = 32
ROW_BYTES = 128  # one chunk of one pixel's channels in shared memory
GROUP_CHANNELS = 64  # output channels of one warpgroup


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Math(Enum):
    fp16 = 0
    bf16 = 1
    tf32 = 2
    fp32 = 3  # rebuilt from split products

    @classmethod
    def of(cls, problem: Problem) -> Math:
        if problem.dtype is Dtype.float32:
            return cls.tf32 if problem.tf32 else cls.fp32
        return cls[{Dtype.float16: "fp16", Dtype.bfloat16: "bf16"}[problem.dtype]]

    @property
    def chunk_channels(self) -> int:
        return (64, 64, 32, 16)[self.value]


class Loader(Enum):
    tma = 0
    planes = 1
    quads = 2
    gather = 3
    transpose = 4


class Teaming(Enum):
    alternate = 0
    channels = 1
    pixels = 2


class Pixels(NamedTuple):
    """A position, an extent or a set of steps over images, rows and columns."""

    n: int
    y: int
    x: int

    @property
    def volume(self) -> int:
        return self.n * self.y * self.x

    def dot(self, other: Pixels) -> int:
        return self.n * other.n + self.y * other.y + self.x * other.x


class Tiling(NamedTuple):
    """How the output's pixels are cut into tiles, and how a tile's input lies in shared memory."""

    style: str
    columns: int
    tile: Pixels
    part: Pixels
    second_part: Pixels
    tiles: Pixels
    column_step: Pixels
    box: Pixels
    row_step: Pixels
    octet_step: int
    shifts: int
    transposed: bool


class Feed(NamedTuple):
    """How the operands reach shared memory."""

    loader: Loader
    input_warps: int
    pack_input: bool
    pack_weight: bool
    chunks: int
    half_last_chunk: bool
    taps: int  # of the whole filter, as the main loop walks it
    packed_input_offset: int
    workspace_bytes: int


class Ring(NamedTuple):
    offset: int
    slot_bytes: int
    slots: int

    @property
    def end(self) -> int:
        return self.offset + self.slot_bytes * self.slots


class SharedMemory(NamedTuple):
    inputs: Ring
    weights: Ring
    stages: Ring
    slabs: Ring
    slab_width: int
    resident: bool
    barrier_offset: int
    bytes: int


class TiledPlan(NamedTuple):
    math: Math
    feed: Feed
    teaming: Teaming
    tiling: Tiling
    shared: SharedMemory
    jobs: int
    blocks: int
    ranks: int

    @property
    def workspace_bytes(self) -> int:
        return self.feed.workspace_bytes

    def __str__(self) -> str:
        feed, tiling = self.feed, self.tiling
        notes = [
            f"{tiling.style} {'×'.join(map(str, tiling.tile))} n{tiling.columns}",
            self.teaming.name,
            feed.loader.name + ("" if feed.loader in (Loader.tma, Loader.transpose) else f"×{feed.input_warps}"),
            *["packed input"] * feed.pack_input,
            *["packed weights"] * feed.pack_weight,
            *["resident weights"] * self.shared.resident,
            *[f"split-K {self.ranks}"] * (self.ranks > 1),
        ]
        return f"tiled {self.math.name} ({', '.join(notes)})"


@dataclass(frozen=True)
class StreamPlan:
    math: Math
    outputs: int
    warps: int
    workspace_bytes = 0

    def __str__(self) -> str:
        return f"stream {self.math.name} ({self.outputs} outputs, {self.warps} warps)"


@dataclass(frozen=True)
class MatvecPlan:
    outputs: int
    warps: int
    workspace_bytes = 0

    def __str__(self) -> str:
        return f"matvec ({self.outputs} outputs, {self.warps} warps)"


@dataclass(frozen=True)
class FirstLayerPlan:
    blocks: int
    workspace_bytes = 0

    def __str__(self) -> str:
        return "first layer"


@dataclass(frozen=True)
class DirectPlan:
    workspace_bytes = 0

    def __str__(self) -> str:
        return "direct"


Plan = TiledPlan | StreamPlan | MatvecPlan | FirstLayerPlan | DirectPlan

"""The kernels that can take a problem, each with its settings. Both plans.h in csrc/ document the fields."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Protocol

from vggkernels.planner.problem import Dtype, Pair, Problem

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
    im2col = 5

    @property
    def copies(self) -> bool:
        """Whether TMA fills the input's slots as they are, with no warps that convert."""
        return self in (Loader.tma, Loader.im2col)


class Schedule(Enum):
    ping_pong = 0
    cooperative_channels = 1
    cooperative_pixels = 2

    def __str__(self) -> str:
        """Its word in a plan's name, which measurements and exported programs hold."""
        return ("alternate", "channels", "pixels")[self.value]


class Store(Enum):
    plain = 0
    general = 1
    packed = 2
    tma_rows = 3
    tma_planes = 4

    @property
    def copies(self) -> bool:
        """Whether TMA stores the stage as it is."""
        return self in (Store.tma_rows, Store.tma_planes)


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

    @property
    def dense(self) -> bool:
        return self.style == "dense"


class Loading(NamedTuple):
    """How the operands reach shared memory."""

    loader: Loader
    input_warps: int
    pack_input: bool
    pack_weight: bool
    weights_across: bool
    chunks: int
    half_last_chunk: bool
    taps: int  # of the whole filter, as the main loop walks it; on average, where there are phases
    packed_input_offset: int
    workspace_bytes: int
    input_mask: Pair = Pair(0, 0)


class Pipeline(NamedTuple):
    offset: int
    slot_bytes: int
    slots: int

    @property
    def end(self) -> int:
        return self.offset + self.slot_bytes * self.slots


class SharedMemory(NamedTuple):
    inputs: Pipeline
    weights: Pipeline
    stages: Pipeline
    raw_boxes: Pipeline
    raw_box_width: int
    resident: bool
    barrier_offset: int
    bytes: int


class TiledPlan(NamedTuple):
    math: Math
    loading: Loading
    schedule: Schedule
    tiling: Tiling
    shared: SharedMemory
    jobs: int
    blocks: int
    ranks: int
    store: Store
    float_stage: bool

    @property
    def kernel(self) -> str:
        return "tiled"

    @property
    def workspace_bytes(self) -> int:
        return self.loading.workspace_bytes

    def __str__(self) -> str:
        loading, tiling = self.loading, self.tiling
        notes = [
            f"{tiling.style} {'×'.join(map(str, tiling.tile))} n{tiling.columns}",
            str(self.schedule),
            loading.loader.name
            + ("" if loading.loader in (Loader.tma, Loader.transpose, Loader.im2col) else f"×{loading.input_warps}"),
            *["masked input"] * any(loading.input_mask),
            *["packed input"] * loading.pack_input,
            *["packed weights"] * loading.pack_weight,
            *["weights across"] * loading.weights_across,
            *["resident weights"] * self.shared.resident,
            *["stored by TMA"] * self.store.copies,
            *[f"split-K {self.ranks}"] * (self.ranks > 1),
        ]
        return f"tiled {self.math.name} ({', '.join(notes)})"


@dataclass(frozen=True)
class StreamPlan:
    math: Math
    outputs: int
    warps: int
    kernel = "stream"
    workspace_bytes = 0

    def __str__(self) -> str:
        return f"stream {self.math.name} ({self.outputs} outputs, {self.warps} warps)"


@dataclass(frozen=True)
class MatvecPlan:
    outputs: int
    warps: int
    kernel = "matvec"
    workspace_bytes = 0

    def __str__(self) -> str:
        return f"matvec ({self.outputs} outputs, {self.warps} warps)"


@dataclass(frozen=True)
class FirstLayerPlan:
    blocks: int
    kernel = "first_layer"
    workspace_bytes = 0

    def __str__(self) -> str:
        return "first layer"


class BlockShape(NamedTuple):
    """A compiled instance of the mma.sync kernel."""

    warp_pixels: int
    warp_channels: int
    pixel_warps: int
    channel_warps: int
    warp_sets: int
    stages: int
    registers: int

    @property
    def pixels(self) -> int:
        return self.warp_pixels * self.pixel_warps

    @property
    def channels(self) -> int:
        return self.warp_channels * self.channel_warps

    @property
    def warps(self) -> int:
        return self.pixel_warps * self.channel_warps * self.warp_sets


# As in csrc/sm80/mma/shapes.cuh.
BLOCK_SHAPES = (
    BlockShape(64, 64, 4, 1, 1, 4, registers=255),
    BlockShape(64, 64, 2, 2, 1, 3, registers=255),
    BlockShape(112, 32, 2, 2, 2, 4, registers=255),
    BlockShape(112, 32, 2, 2, 1, 4, registers=255),
    BlockShape(64, 32, 2, 2, 1, 3, registers=168),
    BlockShape(32, 16, 2, 2, 1, 6, registers=128),
    BlockShape(16, 16, 1, 2, 1, 8, registers=128),
)


class MmaPlan(NamedTuple):
    math: Math
    shape: int
    tile: Pixels
    tiles: Pixels
    patch: Pixels
    sample: Pair
    patch_slots: int
    gather: bool
    vector_output: bool
    table_offset: int
    shared_bytes: int
    blocks: int
    workspace_bytes: int

    @property
    def kernel(self) -> str:
        return "mma"

    @property
    def stages(self) -> int:
        return BLOCK_SHAPES[self.shape].stages

    @property
    def pack_weight(self) -> bool:
        return self.workspace_bytes > 0

    def __str__(self) -> str:
        shape = BLOCK_SHAPES[self.shape]
        notes = [
            f"{'×'.join(map(str, self.tile))} in {shape.pixels} pixels by {shape.channels} channels",
            *["gathered input"] * self.gather,
            *["packed weights"] * self.pack_weight,
        ]
        return f"mma.sync {self.math.name} ({', '.join(notes)})"


@dataclass(frozen=True)
class ProductPlan:
    """For the ladder alone: dense fp32 operands with a multiple of four channels innermost, one group, no pool."""

    vectors: bool = False
    shared_weights: bool = False
    taps_inside: bool = False
    zero_line: bool = False
    kernel = "product"
    workspace_bytes = 0

    def __str__(self) -> str:
        switches = [name.replace("_", " ") for name, on in vars(self).items() if on]
        return f"matrix products ({', '.join(switches) or 'plain'})"


@dataclass(frozen=True)
class DirectPlan:
    kernel = "direct"
    workspace_bytes = 0

    def __str__(self) -> str:
        return "direct"


HopperPlan = TiledPlan | StreamPlan | MatvecPlan | FirstLayerPlan


class Plan(Protocol):
    """A kernel with its settings. Plans are immutable, and compare by value."""

    @property
    def kernel(self) -> str:
        """The extension's function that makes a launcher of (plan, problem, device)."""

    @property
    def workspace_bytes(self) -> int: ...

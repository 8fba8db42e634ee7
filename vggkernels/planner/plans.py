"""The interface of every kernel and its plans, and the terms that they share.

The extension reads a plan's fields by name. The plans.h beside each kernel in csrc/ says what they mean.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import NamedTuple

from vggkernels.planner.estimate import Estimate
from vggkernels.planner.machine import Machine
from vggkernels.planner.problem import Dtype, Problem

WARP = 32
GROUP_WARPS = 4  # of a warpgroup
ROW_BYTES = 128  # one chunk of one pixel's channels in shared memory
OCTET = 8  # wgmma and ldmatrix read shared memory in runs of eight rows
GROUP_CHANNELS = 64  # output channels of one warpgroup


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_share(total: int, most: int, grain: int = 1) -> int:
    """The smallest side that covers `total` in as few tiles as `most` does; 0 if none fits."""
    most -= most % grain
    return round_up(ceil_div(total, ceil_div(total, most)), grain) if most > 0 else 0


class Math(Enum):
    fp16 = 0
    bf16 = 1
    tf32 = 2
    fp32 = 3  # full precision, as a sum of products of split operands
    fp8 = 4
    int8 = 5

    @classmethod
    def of(cls, problem: Problem) -> Math:
        if problem.dtype is Dtype.float32:
            return cls.tf32 if problem.tf32 else cls.fp32
        return _MATHS[problem.dtype]

    @property
    def chunk_channels(self) -> int:
        return (64, 64, 32, 16, 128, 128)[self.value]

    @property
    def least_capability(self) -> int:
        """The oldest compute capability that has mma.sync for it."""
        return 75 if self is Math.fp16 else 80


_MATHS = {Dtype.float16: Math.fp16, Dtype.bfloat16: Math.bf16, Dtype.float8_e4m3fn: Math.fp8, Dtype.int8: Math.int8}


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


class Settings(NamedTuple):
    """What a user can ask of a plan, under the same names for every kernel."""

    tile: tuple[int, ...] | None = None
    stages: int | None = None
    split_k: int = 1


class Plan:
    """A kernel with its settings. Each kind is a frozen dataclass, so plans compare by value.

    `str(plan)` is its name. Measurements and exported programs hold these names, so they must not change.
    """

    kernel: str  # the extension's function that makes a launcher of (plan, problem, device)

    @property
    def workspace_bytes(self) -> int:
        return 0

    @property
    def sums_bias(self) -> bool:
        """Whether a weight gradient's kernel can write the bias's gradient too."""
        return False

    @property
    def settings(self) -> Settings:
        return Settings()

    def estimate(self, problem: Problem, machine: Machine) -> Estimate | None:
        """What the performance model says of this plan. A kernel that competes with no other has no model."""
        return None

    def nanoseconds(self, problem: Problem, machine: Machine) -> float:
        modelled = self.estimate(problem, machine)
        return modelled.nanoseconds if modelled else inf

    def with_stages(self, stages: int) -> Plan:
        """The same plan with a pipeline of that many slots."""
        raise ValueError(f"stages cannot be chosen for {self}")


@dataclass(frozen=True)
class DirectPlan(Plan):
    """The kernel that takes any problem, on the host too. It runs only what nothing else can."""

    kernel = "direct"

    def __str__(self) -> str:
        return "direct"


class Kernel(NamedTuple):
    """A row of registry.py."""

    name: str  # as users write it in `vk.Plan(kernel=...)`
    plans: Callable[[Problem, Machine], Iterator[Plan]]  # yields nothing for a problem that the kernel cannot take
    takes: str  # completes the sentence "it takes only …" for such a problem
    shortlist: Callable[[Problem, Machine], Iterator[Plan]] | None = None  # the plans worth modelling, if not all

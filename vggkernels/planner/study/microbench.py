"""One launch of a microbenchmark in csrc/study/microbench.cu."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Microbench(Enum):
    chase = 0
    read = 1
    scatter = 2
    fma = 3
    mma = 4


class MicrobenchPlan(NamedTuple):
    kind: Microbench
    blocks: int
    threads: int
    rounds: int
    vectors: int = 0

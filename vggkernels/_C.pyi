from collections.abc import Callable, Sequence
from typing import Any

from vggkernels.planner.problem import Dtype, Problem
from vggkernels.planner.simt.distance import DistanceProblem
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.planner.study.microbench import MicrobenchPlan

class Launcher:
    # The extras are scale, residual, slopes, kept, mask, second, control, alpha, beta and slope.
    def start(
        self,
        input: int,
        weight: int,
        bias: int,
        output: int,
        workspace: int,
        stream: int,
        overlap: bool,
        host_threads: int,
        extras: tuple[float, ...] | None,
        /,
    ) -> None: ...

class Replay:
    def __init__(self, steps: Sequence[tuple[Launcher, Sequence[tuple[int, int]], Sequence[float]]], /) -> None: ...
    def start(self, addresses: Sequence[int], stream: int, overlap: bool, host_threads: int, /) -> None: ...

HOST: int
HAS_CUDA: bool
HAS_HOPPER: bool

def study(kernel: int, launch: StudyLaunch, problem: Problem, device: int, /) -> Launcher: ...
def describe_card(device: int, /) -> tuple[int, int, bool, int, int, list[int]]: ...
def cuda_versions() -> tuple[int, int]: ...
def cast(
    rows: Sequence[Sequence[int]], dtype: Dtype, device: int, /
) -> Callable[[int, Sequence[int], int, int, bool], None]: ...
def distance(problem: DistanceProblem, device: int, /) -> Callable[[Sequence[int], int, int], None]: ...
def microbench(plan: MicrobenchPlan, device: int, /) -> Launcher: ...

# Every plan's `kernel` names a function of (plan, problem, device).
def __getattr__(kernel: str) -> Callable[[Any, Problem, int], Launcher]: ...

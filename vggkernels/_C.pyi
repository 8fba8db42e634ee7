from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from vggkernels.planner.problem import Problem
from vggkernels.planner.simt.distance import DistanceProblem
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.planner.study.microbench import MicrobenchPlan

# (input, weight, bias, output, workspace, stream, overlap, host_threads, extras)
# extras: (scale, residual, slopes, kept, mask, alpha, beta, slope)
_Launcher: TypeAlias = Callable[[int, int, int, int, int, int, bool, int, tuple[float, ...] | None], None]

HOST: int
HAS_CUDA: bool
HAS_HOPPER: bool

def study(kernel: int, launch: StudyLaunch, problem: Problem, device: int, /) -> _Launcher: ...
def describe_card(device: int, /) -> tuple[int, int]: ...
def distance(problem: DistanceProblem, device: int, /) -> Callable[[Sequence[int], int, int], None]: ...
def microbench(plan: MicrobenchPlan, device: int, /) -> _Launcher: ...

# Every plan's `kernel` names a function of (plan, problem, device).
def __getattr__(kernel: str) -> Callable[[Any, Problem, int], _Launcher]: ...

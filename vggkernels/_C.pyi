from collections.abc import Callable
from typing import TypeAlias

from vggkernels.planning.plans import StreamPlan, TiledPlan
from vggkernels.planning.problem import Problem
from vggkernels.planning.study import StudyLaunch

# (input, weight, bias, output, workspace, stream, overlap, host_threads)
_Launcher: TypeAlias = Callable[[int, int, int, int, int, int, bool, int], None]

HOST: int
HAS_CUDA: bool

def direct(problem: Problem, device: int, /) -> _Launcher: ...
def study(kernel: int, launch: StudyLaunch, problem: Problem, device: int, /) -> _Launcher: ...
def stream(plan: StreamPlan, problem: Problem, device: int, /) -> _Launcher: ...
def tiled(plan: TiledPlan, problem: Problem, device: int, /) -> _Launcher: ...

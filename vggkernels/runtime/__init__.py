"""From a described call to a running kernel: the plan cache, the launch, its replay, tuning and the one timer."""

from vggkernels.runtime.cache import call, has_fast_plan, run
from vggkernels.runtime.extension import _C, HAS_CUDA, HAS_HOPPER, machine_of, why_unusable
from vggkernels.runtime.launch import CACHED_CALLS, allocate, cast, distance, foreign, view
from vggkernels.runtime.study import microbench, study_kernel
from vggkernels.runtime.switches import (
    choosing,
    is_tuning,
    observing,
    overlapped_launch,
    recording,
    rehearsing,
    tuning_if,
)
from vggkernels.runtime.tuning import with_progress

__all__ = [
    "CACHED_CALLS",
    "HAS_CUDA",
    "HAS_HOPPER",
    "_C",
    "allocate",
    "call",
    "cast",
    "choosing",
    "distance",
    "foreign",
    "has_fast_plan",
    "is_tuning",
    "machine_of",
    "microbench",
    "observing",
    "overlapped_launch",
    "recording",
    "rehearsing",
    "run",
    "study_kernel",
    "tuning_if",
    "view",
    "why_unusable",
    "with_progress",
]

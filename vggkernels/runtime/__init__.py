"""From a described call to a running kernel: the plan cache, the launch, its replay and the one timer."""

from vggkernels.runtime.cache import call, run
from vggkernels.runtime.extension import _C, HAS_CUDA, HAS_HOPPER, machine_of, why_unusable
from vggkernels.runtime.launch import CACHED_CALLS, allocate, cast, distance, view
from vggkernels.runtime.study import microbench, study_kernel
from vggkernels.runtime.switches import choosing, observing, overlapped_launch, recording, rehearsing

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
    "machine_of",
    "microbench",
    "observing",
    "overlapped_launch",
    "recording",
    "rehearsing",
    "run",
    "study_kernel",
    "view",
    "why_unusable",
]

"""The ladder's steps, by the names under which measurements store them, and the source of each."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planner.study.hopper import HopperStep

STUDY, FULL_GRID = "the study's launch", "a grid that fills the chip"
COALESCED, REGISTER_TILES = "coalesced loads", "register tiles"
VECTORS, SHARED_WEIGHTS = "vector loads", "weights in shared memory"
TAPS_INSIDE, ZERO_LINE = "taps inside the channel loop", "a line of zeros, no branch"
WINOGRAD = "Winograd F(2x2, 3x3)"
MMA_SYNC, HALVES = "tensor cores by mma.sync", "16-bit operands"
SHORT_KERNEL, WGMMA, TMA = "a short kernel, from scratch", "wgmma", "TMA"
PIPELINE, PATCH = "a pipeline with specialised warps", "one patch for all nine taps"
EPILOGUE, LAUNCH = "an overlapped epilogue", "an overlapped launch"
TUNED = "the tuned kernel"

# What each step sets: a switch of ProductPlan, the mma.sync kernel's precision, or the step of HopperPlan.
SWITCHES = {
    "register_tiles": REGISTER_TILES,
    "vectors": VECTORS,
    "shared_weights": SHARED_WEIGHTS,
    "taps_inside": TAPS_INSIDE,
    "zero_line": ZERO_LINE,
}
TENSOR_CORES = {"tf32": MMA_SYNC, "fp16": HALVES}
HOPPER_STEPS = dict(zip(HopperStep, (SHORT_KERNEL, WGMMA, TMA, PIPELINE, PATCH, EPILOGUE, LAUNCH), strict=True))

SIDE_STEPS = (WINOGRAD,)  # no later step builds on these


class Source(NamedTuple):
    """A file or folder of the repository, and the name in it at which to start reading."""

    path: str
    name: str = ""


_LAYERS, _PRODUCT, _HOPPER = (f"csrc/study/{name}.cu" for name in ("layers", "product", "hopper"))
SOURCES = {
    STUDY: Source(_LAYERS, "run_study"),
    FULL_GRID: Source("vggkernels/study/ladder.py", "_filling_launch"),
    COALESCED: Source("csrc/study/lanes.cuh", "own_total"),
    REGISTER_TILES: Source(_PRODUCT, "kRegisterTiles"),
    VECTORS: Source(_PRODUCT, "kVectors"),
    SHARED_WEIGHTS: Source(_PRODUCT, "kSharedWeights"),
    TAPS_INSIDE: Source(_PRODUCT, "taps_inside"),
    ZERO_LINE: Source(_PRODUCT, "kZeroLine"),
    WINOGRAD: Source("csrc/study/winograd.cuh", "Winograd"),
    MMA_SYNC: Source("csrc/sm80/mma/kernel.cu"),
    HALVES: Source("csrc/sm80/mma.cuh", "kFloat16"),
    SHORT_KERNEL: Source(_HOPPER, "consume"),
    WGMMA: Source(_HOPPER, "multiply_with_wgmma"),
    TMA: Source(_HOPPER, "load_with_tma"),
    PIPELINE: Source(_HOPPER, "produce"),
    PATCH: Source(_HOPPER, "kPatch"),
    EPILOGUE: Source(_HOPPER, "store_with_tma"),
    LAUNCH: Source(_HOPPER, "kOverlappedLaunch"),
    TUNED: Source("csrc/sm90"),
}

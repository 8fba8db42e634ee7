"""How one of the study's kernels is tiled and launched."""

from __future__ import annotations

from dataclasses import dataclass

KERNELS = ("Conv1", "Conv2", "Classifier1", "Classifier2")  # in the order of csrc/study/layers.h

_MAX_REGISTER_TILE = 32  # a block of 1,024 threads leaves each 64 registers
_MAX_TILE = 2**20
_LIMITS = {
    "tn": _MAX_REGISTER_TILE,
    "ti": _MAX_TILE,
    "tx": _MAX_REGISTER_TILE,
    "ty": 1024,
    "block": 1024,
    "grid": 2**31 - 1,
}


@dataclass(frozen=True)
class StudyLaunch:
    """The defaults are those of the original study. Without a grid, each thread gets one work item."""

    tn: int = 32
    ti: int = 32
    tx: int = 8
    ty: int = 8
    block: int = 1024
    grid: int | None = None

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            if not (name == "grid" and value is None) and not 1 <= value <= limit:
                raise ValueError(f"{name} must be between 1 and {limit}, but is {value}")

    def __str__(self) -> str:
        return " ".join(f"{setting}={value}" for setting, value in vars(self).items() if value is not None)

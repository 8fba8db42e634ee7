"""What planning knows of the processor that runs a call."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    multiprocessors: int
    hopper: bool  # compute capability exactly 9.0


HOST = Machine(multiprocessors=0, hopper=False)
H100 = Machine(multiprocessors=132, hopper=True)

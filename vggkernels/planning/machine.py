"""What planning knows of the processor that runs a call."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    multiprocessors: int
    hopper: bool  # compute capability exactly 9.0

    def concurrent_blocks(self, cluster: int) -> int:
        """A cluster lies within one GPC. GPCs differ in size, so large clusters leave some multiprocessors over."""
        return self.multiprocessors if cluster <= 2 else int(self.multiprocessors * 0.85)


HOST = Machine(multiprocessors=0, hopper=False)
H100 = Machine(multiprocessors=132, hopper=True)

"""A cluster whose blocks share their loads. `Multicast` in csrc/sm90/multicast.cuh is its counterpart."""

from __future__ import annotations

from typing import NamedTuple


class Cluster(NamedTuple):
    """The blocks of a row share one operand, and those of a column the other."""

    columns: int
    rows: int

    @classmethod
    def dividing(cls, columns: int, rows: int) -> list[Cluster]:
        """Those of up to two blocks a side that cover such a grid exactly."""
        return [cls(x, y) for x in (1, 2) for y in (1, 2) if columns % x == rows % y == 0]

    @property
    def ranks(self) -> int:
        return self.columns * self.rows

    def __str__(self) -> str:
        return f"clusters of {self.rows}×{self.columns}"


ALONE = Cluster(1, 1)

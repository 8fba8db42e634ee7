"""How the threads of the depthwise and pointwise kernels share their work. csrc/simt/plans.h has the same fields."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planner.plans import ceil_div, round_up
from vggkernels.planner.problem import Layout

QUAD, TILE_PIXELS = 4, 8  # the channels and pixels of a thread's tile
MOST_THREADS = 256
SHARED_BYTES = 48 * 1024  # what every GPU gives a block unasked
MOST_INDEX = 2**30  # items, blocks and offsets within one image are ints, with room for sums of two


class ThreadGroup(NamedTuple):
    columns: int
    lanes: int
    adjacent_lanes: int
    rounds: int

    @property
    def size(self) -> int:
        return self.columns * self.lanes

    def shares(self, items: int) -> int:
        """How many blocks it takes to cover the items of the same columns."""
        return ceil_div(items, self.lanes * self.rounds)


def evened(count: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest, nearly equal pieces that cover `count` and hold at most `most`."""
    return min(round_up(ceil_div(count, ceil_div(count, most)), multiple), most, count)


def has_quads(tensor: Layout) -> bool:
    """Whether every four channels can be loaded as one."""
    size, stride = tensor.size, tensor.stride
    lengths = (size.c, stride.n, *stride.pixels)
    return tensor.aligned and stride.c == 1 and all(length % QUAD == 0 for length in lengths)


def image_span(tensor: Layout, margin: int) -> int:
    """A bound on the offsets within one image, for positions up to `margin` outside it."""
    axes = zip(tensor.size.pixels, tensor.stride.pixels, strict=True)
    pixels = sum((size + margin) * max(abs(step), 1) for size, step in axes)
    return pixels + (tensor.size.c + QUAD) * max(abs(tensor.stride.c), 1)

"""Tiles of pixels, for the kernels that keep a tile's patch of input in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import ceil_div, even_share
from vggkernels.planner.problem import Problem, Triple

FEW_CHANNELS = 4
TILES_PER_SIZE = 4  # that are worth an estimate


class Tile(NamedTuple):
    images: int
    box: Triple

    @property
    def pixels(self) -> int:
        return self.images * self.box.volume

    def count_in(self, batch: int, image: Triple) -> int:
        return ceil_div(batch, self.images) * math.prod(map(ceil_div, image, self.box))

    def __str__(self) -> str:
        return "×".join(map(str, (self.images, *self.box)))


def tiles_of(batch: int, image: Triple, sizes: Iterable[int], grain: int = 1) -> list[Tile]:
    """For each limit on the pixels, the tiles that cover the batch best. Their widths are multiples of `grain`."""

    def cost(tile: Tile, pixels: int) -> float:
        haloed = math.prod(side + 2 * (side < whole) for side, whole in zip(tile.box, image, strict=True))
        return tile.count_in(batch, image) * (2 * pixels + tile.images * haloed)

    best = []
    for pixels in sizes:
        tiles = set()
        for x in {even_share(image.x, most, grain) for most in (8, 16, 20, 32, 64, pixels) if most <= pixels}:
            for z in {even_share(image.z, most) for most in (1, 2, 4, pixels // x) if most <= pixels // x}:
                box = Triple(z, even_share(image.y, pixels // (x * z)), x)
                tiles.add(Tile(even_share(batch, pixels // box.volume), box))
        best += [tile for _, tile in sorted((cost(tile, pixels), tile) for tile in tiles)[:TILES_PER_SIZE]]
    return sorted(set(best))


def patch_of(tile: Tile, problem: Problem) -> int:
    """The number of input pixels that a tile's taps read."""
    axes = zip(tile.box, problem.stride, problem.filter, problem.dilation, strict=True)
    return tile.images * math.prod((side - 1) * step + (taps - 1) * gap + 1 for side, step, taps, gap in axes)


def walkers(tiles: int, sets: int, resident: int, machine: Machine) -> int:
    """How many persistent blocks each of `sets` gets, so that all are resident and have equal shares of the tiles."""
    return even_share(tiles, max(1, machine.multiprocessors * resident // sets))

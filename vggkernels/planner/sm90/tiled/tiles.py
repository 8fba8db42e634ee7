"""The ways to cut an output into tiles that fill wgmma's N columns. docs/contributing.md has a picture."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from vggkernels.planner.plans import OCTET, Pixels, ceil_div, even_share
from vggkernels.planner.problem import Pair

MAX_BOX_SIDE = 256  # TMA's limit
WIDTHS = (8, 14, 16, 28, 32, 56, 64, 128, 256)


class Tiling(NamedTuple):
    """How the output's pixels are cut into tiles, and how a tile's input lies in shared memory."""

    style: str
    columns: int
    tile: Pixels
    part: Pixels
    second_part: Pixels
    tiles: Pixels
    column_step: Pixels
    box: Pixels
    row_step: Pixels
    octet_step: int
    shifts: int
    transposed: bool

    @property
    def dense(self) -> bool:
        return self.style == "dense"


class TileSpace(NamedTuple):
    """The pixels to be covered."""

    size: Pixels  # of the convolution's output, without a last row or column that pooling drops
    halo: Pair  # extra input rows and columns that a tile reads
    grain: int  # a tile's sides are multiples of this, so that no pooling window crosses tiles
    zero_sides: bool  # the input is as wide as the tile space, and has zeros just beyond both sides
    wide_grain: int = 1  # a wide tile's width is a multiple of this too
    loads: int = 1  # boxes of input for each chunk, unless each filter column has its own
    stride: int = 1  # the larger of the two axes' strides
    stacks: bool = True  # a tile may hold several images


def _assemble(tile_space: TileSpace, style: str, columns: int, part: Pixels, second: Pixels) -> Tiling:
    tile = Pixels(part.n + second.n, part.y + second.y, part.x + second.x)
    tiles = Pixels(*map(ceil_div, tile_space.size, tile))
    box = Pixels(tile.n, tile.y + tile_space.halo.y, tile.x + tile_space.halo.x)
    if style == "dense":
        box = box._replace(x=tile.x)
    elif style == "wrapped":  # the very last pixel reads the zero that starts one more row
        box = Pixels(box.n, box.y + 1, box.x - 1)
    row_step = Pixels(box.y * box.x, box.x, 1)
    column_step, octet_step = row_step, OCTET
    if style == "tall":
        column_step, octet_step = Pixels(0, OCTET, 1), box.x
    elif style == "wide":
        row_step, column_step, octet_step = Pixels(box.y * box.x, 1, box.y), Pixels(0, 1, OCTET), box.y
    shifts = tile_space.loads * (tile_space.halo.x + 1 if style == "dense" else 1)
    return Tiling(
        style, columns, tile, part, second, tiles, column_step, box, row_step, octet_step, shifts, style == "wide"
    )


def _strips(tile_space: TileSpace, style: str, columns: int, halves: int) -> Iterator[Tiling]:
    """Tiles that are eight pixels across and of any length. The step between octets skips the halo."""
    length = tile_space.size.y if style == "tall" else tile_space.size.x
    side = even_share(length, columns // OCTET, max(tile_space.grain, tile_space.wide_grain if style == "wide" else 1))
    if not side:
        return
    part = Pixels(1, side, OCTET) if style == "tall" else Pixels(1, OCTET, side)
    for second in [Pixels(0, 0, 0)] if halves == 1 else [Pixels(0, part.y, 0), Pixels(0, 0, part.x)]:
        yield _assemble(tile_space, style, columns, part, second)


def _rows(tile_space: TileSpace, style: str, columns: int, halves: int, width: int) -> Iterator[Tiling]:
    """Tiles of whole rows end to end, or of whole images. The columns between rows are computed and dropped."""
    size = tile_space.size
    pitch = width + {"dense": 0, "wrapped": 1}.get(style, tile_space.halo.x)
    rows = (columns - width) // pitch + 1
    if rows >= size.y and size.n >= halves and tile_space.stacks:
        image_rows = size.y + tile_space.halo.y + (style == "wrapped")
        images = even_share(ceil_div(size.n, halves), (rows - size.y) // image_rows + 1)
        yield _assemble(tile_space, style, columns, Pixels(images, size.y, width), Pixels((halves - 1) * images, 0, 0))
    elif height := even_share(ceil_div(size.y, halves), rows, tile_space.grain):
        yield _assemble(tile_space, style, columns, Pixels(1, height, width), Pixels(0, (halves - 1) * height, 0))
    if halves == 2 and size.y == 1:  # a single row can only be halved into left and right
        yield _assemble(tile_space, style, columns, Pixels(1, 1, width), Pixels(0, 0, width))


@lru_cache(maxsize=4096)
def _widths(side: int, columns: int, grain: int) -> list[int]:
    return sorted({even_share(side, min(most, columns), grain) for most in WIDTHS})


def _of_style(tile_space: TileSpace, style: str, columns: int, halves: int) -> Iterator[Tiling]:
    if style in ("tall", "wide"):
        yield from _strips(tile_space, style, columns, halves)
        return
    if style == "wrapped":
        widths = [tile_space.size.x] * tile_space.zero_sides
    else:
        widths = _widths(tile_space.size.x, columns, OCTET if style == "lines" else tile_space.grain)
    for width in widths:
        if width <= columns and not (style == "lines" and width < min(tile_space.size.x, 4 * OCTET)):
            yield from _rows(tile_space, style, columns, halves, width)


@lru_cache(maxsize=4096)
def best_tiling(tile_space: TileSpace, style: str, columns: int, halves: int) -> Tiling | None:
    """The tiling of one style with the fewest tiles, and then the least input. `halves` warpgroups share a tile.

    tall, wide   a strip eight pixels across
    flat         rows with their halo columns
    lines        the same, at least 32 pixels wide and a multiple of 8, which suits NCHW
    wrapped      rows of a whole image, which share one column of zeros
    dense        rows without halo columns, loaded once for each filter column
    """
    fitting = [
        tiling
        for tiling in _of_style(tile_space, style, columns, halves)
        if max(tiling.box) * tile_space.stride <= MAX_BOX_SIDE
    ]
    return min(fitting, key=lambda tiling: (tiling.tiles.volume, tiling.box.volume), default=None)

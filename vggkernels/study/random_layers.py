"""Seeded layers that no constant of the model was set on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from random import Random

from vggkernels.bench.layers import Layer
from vggkernels.bench.measuring.checking import image_elements

CHANNELS = (24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024)
LEAST_VALUES, MOST_VALUES = 2**19, 2**25  # of a batch's larger activation, as in real networks
BATCHES = (1, 2, 4, 8, 16, 32, 64)


def vgg_like(rng: Random, name: str, linear: bool, scale: int) -> Layer:
    if linear:
        return Layer(name, 64 * scale * rng.randint(11, 60), 8 * scale * rng.randint(40, 200))
    inputs, outputs = (8 * scale * rng.randint(3, 14) for _ in range(2))
    height, width = (2 * rng.randint(5, 14 + 12 * scale) for _ in range(2))
    if rng.random() < 0.3:  # small and deep, like Conv2
        inputs, outputs, height, width = 2 * inputs, 3 * outputs, rng.randint(6, 12), rng.randint(6, 12)
    return Layer.vgg(name, inputs, outputs, height, width)


def _layer(rng: Random, name: str, rank: int, taps: int, stride: int, transposed: bool = False) -> Layer:
    """Its two widths are within four places of each other in the list."""
    first = rng.randrange(len(CHANNELS) // (rank - 1))
    inputs, outputs = CHANNELS[first], rng.choice(CHANNELS[max(first - 4, 0) : first + 5])
    size = tuple(round(2 ** rng.uniform(2.8, 11.5 - 2 * rank)) for _ in range(rank))
    geometry = ((each,) * rank for each in (taps, stride, (taps - 1) // 2, 1))
    return Layer(name, inputs, outputs, size, *geometry, output_padding=(0,) * rank if transposed else None)  # type: ignore[misc, arg-type]


def _grouped(rng: Random, name: str) -> Layer:
    width = rng.choice((1, 1, 1, 4, 8, 16, 32))
    layer = _layer(rng, name, 2, rng.choice((3, 3, 5, 7)) if width == 1 else 3, rng.choice((1, 1, 2)))
    channels = rng.choice([each for each in CHANNELS if each % width == 0 and each > width])
    return replace(layer, inputs=channels, outputs=channels, groups=channels // width)


KINDS: dict[str, Callable[[Random, str], Layer]] = {
    "1×1": lambda rng, name: _layer(rng, name, 2, 1, 1),
    "strided": lambda rng, name: _layer(rng, name, 2, rng.choice((1, 2, 3, 3, 4, 5)), 2),
    "grouped": _grouped,
    "transposed": lambda rng, name: _layer(rng, name, 2, rng.choice((2, 2, 3, 4)), 2, transposed=True),
    "3-D": lambda rng, name: _layer(rng, name, 3, 3, rng.choice((1, 1, 2))),
}


def of_kind(rng: Random, kind: str, name: str) -> tuple[Layer, int]:
    """With a batch."""
    while True:
        layer, batch = KINDS[kind](rng, name), rng.choice(BATCHES)
        if LEAST_VALUES <= batch * image_elements(layer) <= MOST_VALUES:
            return layer, batch

"""A key to the words in the names of the tiled kernel's plans. docs/contributing.md explains each at length."""

from __future__ import annotations

import re
from collections.abc import Iterable

_WORDS = {
    "tall|flat|wrapped|dense|wide|run": "a style of tile, with its images × rows × columns of output and wgmma's N",
    "alternate": "the two warpgroups take turns, so that one stores while the other multiplies",
    "channels": "the two warpgroups share the pixels, and each has its own output channels",
    "pixels": "the two warpgroups share the weights, and each has its own pixels",
    "tma|im2col": "the copy engine loads the input as it lies",
    "planes|quads|gather|transpose": "warps convert the input on its way into shared memory",
    "packed input|packed weights": "a launch before this one converts that operand",
    "resident weights": "they stay in shared memory throughout",
    "split-K": "this many blocks share each sum",
}


def plan_key(names: Iterable[str]) -> list[str]:
    """A line for each kind of word that the names have."""
    notes = ", ".join(name.partition("(")[2] for name in names if name.startswith("tiled"))
    found = {meaning: re.findall(rf"(?:^|, )({words})\b", notes) for words, meaning in _WORDS.items()}
    return [f"{', '.join(dict.fromkeys(words))}: {meaning}." for meaning, words in found.items() if words]

"""The flags that `run` and perf/compare.py share, and a parser whose errors take one line."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from vggkernels.study.errors import StudyError
from vggkernels.study.layers import LAYERS, LAYOUTS, PRECISIONS

LARGEST_SEED = 2**64 - 1


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise StudyError(message)


def add_case_options(parser: argparse.ArgumentParser, *, batches: str, layouts: str) -> None:
    def add_list(*flags: str, parse: Callable[[str], object], default: str, choices: str) -> None:
        parser.add_argument(*flags, type=parse, default=default, help=f"{choices} (default: {default})")

    def one_or_more(names: Iterable[str]) -> str:
        return f"{', '.join(names)}, a comma list, or all"

    layout_aliases = {"channels_last": "NHWC"}
    add_list("-k", "--kernel", parse=_names("kernel", LAYERS), default="all", choices=one_or_more(LAYERS))
    add_list("-b", "--batch", parse=_batches, default=batches, choices="a batch size, or a comma list")
    add_list("--precision", parse=_names("precision", PRECISIONS), default="all", choices=one_or_more(PRECISIONS))
    add_list("--layout", parse=_names("layout", LAYOUTS, layout_aliases), default=layouts, choices=one_or_more(LAYOUTS))
    parser.add_argument("--seed", type=_seed, default=0, help="seed of the random operands (default: 0)")


def whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _names(what: str, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> Callable[[str], list[str]]:
    """A parser of comma lists that ignores letter case and repeats."""
    known = list(names)
    meanings = {name.lower(): [name] for name in known} | {"all": known}
    meanings |= {alias: [name] for alias, name in (aliases or {}).items()}

    def parse(text: str) -> list[str]:
        chosen = []
        for word in map(str.strip, text.split(",")):
            if word.lower() not in meanings:
                raise argparse.ArgumentTypeError(f"unknown {what} {word!r}: choose from {', '.join(known)} or all")
            chosen += meanings[word.lower()]
        return list(dict.fromkeys(chosen))

    return parse


def _batches(text: str) -> list[int]:
    batches = list(dict.fromkeys(map(whole_number, text.split(","))))
    if min(batches) < 1:
        raise argparse.ArgumentTypeError(f"a batch must be at least 1, not {min(batches)}")
    return batches


def _seed(text: str) -> int:
    seed = whole_number(text)
    if not 0 <= seed <= LARGEST_SEED:
        raise argparse.ArgumentTypeError(f"the seed must be from 0 to {LARGEST_SEED}, not {seed}")
    return seed

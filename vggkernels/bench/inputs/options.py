"""The flags that the commands share, and a parser whose errors take one line."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from vggkernels.bench.errors import StudyError
from vggkernels.bench.inputs.layer_file import read_layers
from vggkernels.bench.inputs.layer_text import FIELDS, PAIRS, BadField, layer_from, refuse_list
from vggkernels.bench.layers import EVERY_PRECISION, FP8, LAYERS, LAYOUTS, PRECISIONS, Layer, Workload
from vggkernels.planner.study.launch import StudyLaunch

LARGEST_SEED = 2**64 - 1
LAUNCH_FLAGS = {
    "tn": "output channels in a register tile",
    "ti": "input channels in a register tile",
    "tx": "width of a pixel tile",
    "ty": "height of a pixel tile",
    "block": "threads in a block",
    "grid": "blocks in the grid",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise StudyError(message)


def _one_or_more(names: Iterable[str]) -> str:
    return f"{', '.join(names)}, a comma list, or all"


def add_workload_options(parser: argparse.ArgumentParser, *, batches: str, own_layers: bool = False) -> None:
    choices = f"{_one_or_more(LAYERS)} (default: all{', unless you give layers of your own' * own_layers})"
    parser.add_argument("-k", "--kernel", type=_names("kernel", LAYERS), help=choices)
    explanation = f"a batch size, or a comma list (default: {batches})"
    parser.add_argument("-b", "--batch", type=_batches, default=batches, help=explanation)
    parser.set_defaults(layers=None, **dict.fromkeys(FIELDS))
    if own_layers:
        group = parser.add_argument_group("your own layers", "A pair is one number, or height x width as in 1x7.")
        group.add_argument("--layers", type=Path, metavar="FILE", help="a CSV file with the flags below as its columns")
        for name, meaning in FIELDS.items():
            group.add_argument(f"--{name}", nargs="+" if name in PAIRS else None, help=meaning)


def add_format_options(parser: argparse.ArgumentParser, *, precisions: str, layouts: str) -> None:
    explanation = f"{_one_or_more(PRECISIONS)}; or fp8, which all leaves out (default: {precisions})"
    parser.add_argument(
        "--precision", type=_names("precision", PRECISIONS, {FP8.name: FP8.name}), default=precisions, help=explanation
    )
    parse = _names("layout", LAYOUTS, {"channels_last": "NHWC"})
    parser.add_argument("--layout", type=parse, default=layouts, help=f"{_one_or_more(LAYOUTS)} (default: {layouts})")


def add_seed_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=_seed, default=0, help="seed of the random operands (default: 0)")


def add_case_options(parser: argparse.ArgumentParser, *, batches: str, layouts: str, own_layers: bool = False) -> None:
    add_workload_options(parser, batches=batches, own_layers=own_layers)
    add_format_options(parser, precisions="all", layouts=layouts)
    add_seed_option(parser)
    parser.add_argument(
        "--every-plan",
        type=_names("precision", EVERY_PRECISION),
        nargs="?",
        const="all",
        default=(),
        metavar="PRECISIONS",
        help="also race every plan of cuDNN's graph API, in these precisions or in all (needs nvidia-cudnn-frontend)",
    )


def add_suite_options(parser: argparse.ArgumentParser, suites: Iterable[str], folder: Path) -> None:
    explanation = f"{_one_or_more(suites)} (default: all)"
    parser.add_argument("--suite", type=_names("suite", suites), default="all", help=explanation)
    parser.add_argument("--folder", type=Path, default=folder, help=f"where to write (default: {folder.name}/)")


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the study's kernel")
    for name, meaning in LAUNCH_FLAGS.items():
        default = getattr(StudyLaunch(), name)
        explanation = f"{meaning} (default: {default or 'one thread for each work item'})"
        group.add_argument(f"--{name}", type=whole_number, default=default, metavar="N", help=explanation)


def launch_from(flags: argparse.Namespace) -> StudyLaunch:
    try:
        return StudyLaunch(**{name: getattr(flags, name) for name in LAUNCH_FLAGS})
    except ValueError as error:
        raise StudyError(str(error)) from error


def workloads_from(flags: argparse.Namespace, notify: Callable[[str], None]) -> list[Workload]:
    """The named layers, then the one from flags, then the file's. A row's own batch comes before `--batch`."""
    given = {name: getattr(flags, name) for name in FIELDS if getattr(flags, name) is not None}
    own = ([_own_layer(given)] if given else []) + (read_layers(flags.layers, notify) if flags.layers else [])
    layers = [LAYERS[name] for name in flags.kernel or ([] if own else LAYERS)] + own
    return [
        (replace(layer, batch=None), batch)
        for layer in layers
        for batch in ([layer.batch] if layer.batch else flags.batch)
    ]


def _own_layer(given: Mapping[str, Any]) -> Layer:
    """A pair may come as two words, as in `--size 540 960`."""
    values = {name: " ".join(value) if name in PAIRS else value for name, value in given.items()}
    try:
        for name in ("inputs", "outputs", "groups"):
            refuse_list(name, values.get(name, ""))
        return layer_from(values, "layer")
    except BadField as error:
        raise StudyError(f"--{error.field}: {error}") from error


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
                choices = ", ".join(dict.fromkeys((*known, *(aliases or {}).values())))
                raise argparse.ArgumentTypeError(f"unknown {what} {word!r}: choose from {choices} or all")
            chosen += meanings[word.lower()]
        return list(dict.fromkeys(chosen))

    return parse


def _batches(text: str) -> list[int]:
    if re.search(r"\d,0\d\d\b", text):
        raise argparse.ArgumentTypeError(f"commas divide the batches in {text!r}: write each without a separator")
    batches = list(dict.fromkeys(map(whole_number, text.split(","))))
    if min(batches) < 1:
        raise argparse.ArgumentTypeError(f"a batch must be at least 1, not {min(batches)}")
    return batches


def _seed(text: str) -> int:
    seed = whole_number(text)
    if not 0 <= seed <= LARGEST_SEED:
        raise argparse.ArgumentTypeError(f"the seed must be from 0 to {LARGEST_SEED}, not {seed}")
    return seed

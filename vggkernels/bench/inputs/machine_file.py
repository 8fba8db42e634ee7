"""The machine that the model runs on: a built-in one, or the user's own file."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import msgspec

from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import Format, Members, require_members
from vggkernels.planner.machine import H100, MACHINES, Machine


def _prepare(members: Members) -> Members:
    """Take a compute capability as NVIDIA writes it too: 8.6 for 86, and 9 for 90."""
    require_members(members.get("kernel_costs"), msgspec.to_builtins(H100.costs), "$.kernel_costs")
    if version := re.fullmatch(r"(1?\d)(?:\.(\d))?", str(members.get("capability"))):
        return members | {"capability": 10 * int(version[1]) + int(version[2] or 0)}
    return members


MACHINE_FILE = Format("vggkernels-machine", 1, "machine", Machine, _prepare)


def add_machine_option(parser: argparse.ArgumentParser, default: str) -> None:
    explanation = f"the machine to model: {', '.join(MACHINES)}, or a machine file (default: {default})"
    parser.add_argument("--machine", metavar="NAME|FILE", help=explanation)


def find_machine(name: str) -> Machine:
    for known, machine in MACHINES.items():
        if "".join(filter(str.isalnum, name.lower())) == known.replace("-", ""):
            return machine
    if not Path(name).exists():
        raise StudyError(f"unknown machine {name!r}: choose from {', '.join(MACHINES)}, or name a machine file")
    return MACHINE_FILE.read(Path(name))

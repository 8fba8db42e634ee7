"""How much of the host's memory this process may still take, and allocations that fail all the same."""

from __future__ import annotations

import errno
import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path, PurePosixPath

import torch

from vggkernels.bench.errors import StudyError

HOST_MEMORY_SHARE = 0.75
PROCESS = Path("/proc/self")
# Each limit, with the line of /proc/self/status that counts against it.
RESOURCE_LIMITS = {"ulimit -v": (resource.RLIMIT_AS, "VmSize"), "ulimit -d": (resource.RLIMIT_DATA, "VmData")}
# By file system: the controller in /proc/self/cgroup, the limit's file, and memory.stat's name for unreclaimable use.
CGROUPS = {"cgroup2": ("", "memory.max", "anon"), "cgroup": ("memory", "memory.limit_in_bytes", "total_rss")}
# PyTorch raises a plain RuntimeError when the host's allocator or a CUDA library runs out.
_EXHAUSTED = re.compile(r"can(no|')t allocate memory|not enough memory|out of memory|bad_alloc|ALLOC_FAILED", re.I)


def require_room(subject: object, needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        place, room, limit = "GPU", torch.cuda.mem_get_info()[0] + unused, ""
    else:
        place, (room, limit) = "host", host_room()
    if needed > room:
        raise StudyError(
            f"{subject} is too large: it needs about {Decimal(needed) / 10**9:,.1f} GB of {place} memory, "
            f"and {room / 1e9:,.1f} GB can be used{f' under {limit}' if limit else ''}"
        )


def host_room() -> tuple[int, str]:
    """The bytes that a case may take, and the limit that decides it, if the machine's own size does not."""
    rooms = [(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "")]
    for name, (kind, counter) in RESOURCE_LIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append((limit - 1024 * _entry(PROCESS / "status", counter), name))
    rooms += [(room, "the container's limit") for room in _cgroup_rooms()]
    room, name = min(rooms)
    return max(0, int(HOST_MEMORY_SHARE * room)), name


def _cgroup_rooms() -> Iterator[int]:
    """What is left in each control group that holds this process. An outer group's limit binds the inner ones too."""
    memberships = [line.split(":", 2) for line in _read(PROCESS / "cgroup").splitlines()]
    groups = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    mounts = re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) ", _read(PROCESS / "mountinfo"), re.MULTILINE)
    for root, mount, system in mounts:
        controller, limit_file, used = CGROUPS[system]
        group = groups.get(controller)
        # A container mounts only its own part of the hierarchy.
        inner = group.relative_to(root) if group and group.is_relative_to(root) else PurePosixPath()
        for folder in (Path(mount, each) for each in (inner, *inner.parents)):
            if (limit := _read(folder / limit_file).strip()).isdigit():
                yield int(limit) - _entry(folder / "memory.stat", used)


def _entry(path: Path, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def _read(path: Path) -> str:
    """A file that the system does not offer sets no limit."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


@contextmanager
def allocating(subject: object) -> Iterator[None]:
    """Turn a failed allocation into an error that names what was too large."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error) or "ALLOC_FAILED" in str(error)
        refused = isinstance(error, MemoryError | torch.OutOfMemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
        if not refused and not _EXHAUSTED.search(str(error)):
            raise
        raise StudyError(f"{subject} is too large: the {'GPU' if on_gpu else 'host'} ran out of memory") from error

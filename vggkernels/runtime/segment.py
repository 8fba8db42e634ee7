"""Consecutive launches of ours as one call into C++, with one allocation for all that dies among them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from vggkernels.planner.arguments import Numbers
from vggkernels.planner.plans import round_up
from vggkernels.runtime.extension import _C, machine_of
from vggkernels.runtime.launch import Prepared, allocator, numbers_for, queue_of
from vggkernels.runtime.switches import settings

ALIGNMENT = 512  # bytes, as in PyTorch's allocator
NOTHING, ARENA = 0, 1  # the first two addresses of a call into C++

Place = tuple[int, int]  # one of those addresses, and an offset


class Planned(NamedTuple):
    """A call of ours in a recording. Its operands and its results have slots, and a result that it lacks has None."""

    prepared: Prepared
    numbers: Numbers
    reads: Sequence[int]
    offsets: Sequence[int]  # in bytes, of each operand from its slot's first element
    writes: Sequence[int | None]

    @property
    def written_bytes(self) -> int:
        return sum(map(_bytes, filter(None, self.prepared.allocations)))


class Segment:
    """`lasting` are the slots that someone reads after these calls."""

    def __init__(self, calls: Sequence[Planned], lasting: Collection[int]) -> None:
        made = {
            slot: each for call in calls for slot, each in zip(call.writes, call.prepared.allocations, strict=False)
        }
        self._outputs = [
            (slot, allocation[1:]) for slot, allocation in made.items() if slot is not None and slot in lasting
        ]
        inputs = dict.fromkeys(slot for call in calls for slot in call.reads if slot not in made)
        self._slots = [*inputs, *(slot for slot, _ in self._outputs)]
        self._launches = [launch for call in calls for launch, _ in call.prepared.launches]
        self._device, arena = (
            self._launches[0].device if self._launches else calls[0].prepared.allocations[0][0],
            _Arena(),
        )
        places: dict[Any, Place] = {slot: (index, 0) for index, slot in enumerate(self._slots, start=ARENA + 1)}
        last_use = {slot: index for index, call in enumerate(calls) for slot in (*call.writes, *call.reads)}
        steps = []
        for index, (prepared, numbers, reads, offsets, writes) in enumerate(calls):
            results = [
                places.get(slot) or arena.take(allocation and _bytes(allocation))
                for slot, allocation in zip((*writes, None), prepared.allocations, strict=True)
            ]
            places |= {slot: place for slot, place in zip(writes, results, strict=False) if slot is not None}
            operands_at = [
                (places[slot][0], places[slot][1] + offset) for slot, offset in zip(reads, offsets, strict=True)
            ]
            at = [*operands_at, *results, (NOTHING, 0)]
            for launch, operands in prepared.launches:
                workspace = arena.take(launch.workspace_bytes)
                steps.append(
                    (launch.launcher, [*(at[each] for each in operands), workspace], numbers_for(operands[3], numbers))
                )
                arena.release(workspace)
            for place in {
                results[-1],
                *(places[slot] for slot in {*reads, *writes} - {None} if last_use[slot] == index),
            }:
                arena.release(place)
        self._arena_bytes, self._start = arena.bytes, _C.Replay(steps).start

    def __call__(self, like: torch.Tensor, values: list[Any], addresses: list[int]) -> None:
        """Fills in the slots that last."""
        if settings.observer:
            for launch in self._launches:
                settings.observer(launch.plan, launch.problem, machine_of(like.device))
        empty = allocator(like, self._device)
        for slot, allocation in self._outputs:
            values[slot] = tensor = empty(*allocation)
            addresses[slot] = tensor.data_ptr()
        arena = empty((self._arena_bytes,), (1,), torch.uint8) if self._arena_bytes else None
        stream, threads = queue_of(self._device)
        bases = [0, 0 if arena is None else arena.data_ptr(), *map(addresses.__getitem__, self._slots)]
        self._start(bases, stream, settings.overlap, threads)


class _Arena:
    """Gives each request the first gap that is large enough."""

    def __init__(self) -> None:
        self.bytes = 0
        self._ends: dict[int, int] = {}  # of each block in use, by its start

    def take(self, size: int | None) -> Place:
        if not size:
            return NOTHING, 0
        start, size = 0, round_up(size, ALIGNMENT)
        for used, end in sorted(self._ends.items()):
            if used - start >= size:
                break
            start = end
        self._ends[start], self.bytes = start + size, max(self.bytes, start + size)
        return ARENA, start

    def release(self, place: Place) -> None:
        if place[0] == ARENA:
            del self._ends[place[1]]


def _bytes(allocation: tuple[Any, ...]) -> int:
    _, shape, _, dtype = allocation
    return int(math.prod(shape) * dtype.itemsize)

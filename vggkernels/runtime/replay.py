"""Repeat a function's launches without the Python that decided on them. A whole network's would outlast its kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from vggkernels import _torch
from vggkernels.planner.arguments import Numbers
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.runtime import switches
from vggkernels.runtime.launch import Prepared, Results
from vggkernels.runtime.segment import Planned, Segment

MOST_RECORDINGS = 256
# A segment frees nothing that it was given until its end. Once it has written this much, the host has time to spare.
SEGMENT_BYTES = 64 << 20

Outcome = tuple[list[Any], Any]  # tensors or None, and a note that holds no tensor


class Replayed:
    """`function(tensors, *options)` may look at its tensors' sizes, strides and alignment, but not at their values.

    While `paused()` is true, it runs as it is.
    """

    def __init__(self, function: Callable[..., Outcome], paused: Callable[[], object]) -> None:
        self._function, self._paused = function, paused
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, tensors: list[Any], layouts: Hashable, *options: Hashable) -> Outcome:
        """`layouts` differs whenever the tensors' do. Each tensor leaves the list when it has been used."""
        if self._paused() or switches.plans_anew():
            return self._function(tensors, *options)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        key = (layouts, options, addresses.count(0), *[address % VECTOR_BYTES for address in addresses])
        if recording := self._recordings.get(key):
            return recording.play(tensors, addresses)
        given = WeakIdKeyDictionary()
        for slot, tensor in enumerate(tensors):
            if tensor is not None:
                tensors[slot] = tensor.detach()  # no two are the same object
                given[tensors[slot]] = tensor
        with _Recorder(tensors) as recorder:
            results, note = self._function(tensors, *options)
        if len(self._recordings) >= MOST_RECORDINGS:
            self._recordings.clear()
        self._recordings[key] = recorder.recording(results, note)
        # Autograd would take an alias of a gradient that it has handed on for a tensor of its own.
        return [None if each is None else given.get(each, each) for each in results], note


class _Foreign(NamedTuple):
    """A call that stays in Python."""

    function: Callable[..., Any]
    reads: Sequence[int]
    writes: Sequence[int | None]  # for each of its results

    def __call__(self, like: Tensor, values: list[Any], addresses: list[int]) -> None:
        made = _listed(self.function(*map(values.__getitem__, self.reads)))
        for slot, tensor in zip(self.writes, made, strict=False):
            if slot is not None:
                values[slot], addresses[slot] = tensor, tensor.data_ptr()


class _Recording:
    """Every tensor and constant has a slot. `later` fills those after the inputs."""

    def __init__(self, calls: Sequence[Any], later: list[Any], results: Sequence[int], note: Any) -> None:
        self._later, self._results, self._note = later, results, note
        groups = _grouped(calls)
        uses = [{slot for call in group for slot in (*call.reads, *call.writes)} - {None} for group in groups]
        self._steps: list[tuple[Any, int, list[int]]] = []
        lasting = set(results)
        for group, used in zip(groups[::-1], uses[::-1], strict=True):
            step = Segment(group, lasting) if isinstance(group[0], Planned) else group[0]
            self._steps.insert(0, (step, group[0].reads[0], list(used - lasting)))
            lasting = lasting | used

    def play(self, values: list[Any], addresses: list[int]) -> Outcome:
        values += self._later
        addresses += [0] * len(self._later)
        for step, first, spent in self._steps:
            step(values[first], values, addresses)
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self._results], self._note


def _grouped(calls: Sequence[Any]) -> list[list[Any]]:
    """Each foreign call alone, and ours in segments."""
    groups: list[list[Any]] = []
    room = -1
    for call in calls:
        if isinstance(call, Planned) and call.written_bytes <= room:
            groups[-1].append(call)
        else:
            groups.append([call])
            room = SEGMENT_BYTES
        room = room - call.written_bytes if isinstance(call, Planned) else -1
    return groups


class _Recorder(TorchFunctionMode):
    """Notes our launches, and those of PyTorch's operations that make or change a tensor."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._inputs, self._later, self._calls = len(inputs), list[Any](), list[Any]()
        self._slots: Any = WeakIdKeyDictionary({each: slot for slot, each in enumerate(inputs) if each is not None})
        self._none = self._new_slot(None)
        self._views: Any = WeakIdKeyDictionary()  # each one's slot, and its offset from there in elements

    def __enter__(self) -> _Recorder:
        switches.this_thread.recorder = self
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        switches.this_thread.recorder = None

    def recording(self, results: Sequence[Any], note: Any) -> _Recording:
        slots = list(map(self._slot_of, results))
        return _Recording(self._calls, self._later, slots, note)

    def run(self, prepared: Prepared, numbers: Numbers, tensors: Sequence[Any], addresses: Sequence[int]) -> Results:
        with _torch.without_torch_functions():
            made = prepared.run(numbers, tensors[0], addresses)
        places = list(map(self._place_of, tensors))
        offsets = [offset and offset * tensor.itemsize for (_, offset), tensor in zip(places, tensors, strict=True)]
        self._calls.append(Planned(prepared, numbers, [slot for slot, _ in places], offsets, self._new_slots(made)))
        return made

    def note_view(self, view: Tensor, source: Tensor, offset: int) -> None:
        slot, earlier = self._place_of(source)
        self._views[view] = slot, earlier + offset

    def _place_of(self, tensor: Tensor | None) -> tuple[int, int]:
        return self._views[tensor] if tensor is not None and tensor in self._views else (self._slot_of(tensor), 0)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        named, count = kwargs or {}, len(args)
        result = func(*args, **named)
        unchanged = count and result is args[0] and not func.__name__.endswith("_")  # as contiguous() may return it
        if not unchanged and _holds_tensor(result):
            tensors = {name: value for name, value in named.items() if _holds_tensor(value)}
            bound = functools.partial(func, **{name: value for name, value in named.items() if name not in tensors})
            self.note(_positional(bound, count, list(tensors)), [*args, *tensors.values()], _listed(result))
        return result

    def note(self, function: Callable[..., Any], arguments: Sequence[Any], made: Sequence[Any]) -> None:
        self._calls.append(_Foreign(function, list(map(self._slot_of, arguments)), self._new_slots(made)))

    def _new_slots(self, made: Sequence[Any]) -> list[int | None]:
        slots = [self._new_slot(None) if isinstance(each, Tensor) else None for each in made]
        self._slots.update({each: slot for each, slot in zip(made, slots, strict=True) if slot is not None})
        return slots

    def _slot_of(self, value: Any) -> int:
        """A view gets a slot only when Python needs it as a tensor."""
        if isinstance(value, Tensor) and value not in self._slots:
            slot, offset = self._views[value]
            geometry = map(self._new_slot, (value.shape, value.stride(), offset))
            self._calls.append(_Foreign(_torch.alias, [slot, *geometry], self._new_slots([value])))
        if isinstance(value, Tensor):
            return int(self._slots[value])
        assert not _holds_tensor(value), "it would be kept as a constant"
        return self._none if value is None else self._new_slot(value)

    def _new_slot(self, value: Any) -> int:
        self._later.append(value)
        return self._inputs + len(self._later) - 1


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in _torch.tree_leaves(value))


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def _positional(function: Callable[..., Any], count: int, names: Sequence[str]) -> Callable[..., Any]:
    """The arguments after the first `count` are passed on under these names."""
    if not names:
        return function
    return lambda *given: function(*given[:count], **dict(zip(names, given[count:], strict=True)))

"""Repeat a function's launches without the Python that decided on them. A whole network's would outlast its kernels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from vggkernels import _torch
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.runtime import switches

MOST_RECORDINGS = 256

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
        tensors[:] = [None if tensor is None else tensor.detach() for tensor in tensors]  # no two are the same object
        with _Recorder(tensors) as recorder, switches.launching_through(recorder.launch):
            outcome = self._function(tensors, *options)
        if len(self._recordings) >= MOST_RECORDINGS:
            self._recordings.clear()
        self._recordings[key] = recorder.recording(*outcome)
        return outcome


class _Call(NamedTuple):
    function: Callable[..., Any]
    reads: Sequence[int]
    writes: Sequence[tuple[int, int]]  # a place among its results, and that result's slot
    ours: bool  # then it takes the first tensor, and all their addresses


class _Recording:
    """Every tensor and constant has a slot. `later` fills those after the inputs."""

    def __init__(self, calls: Sequence[_Call], later: list[Any], results: Sequence[int], note: Any) -> None:
        self._later, self._results, self._note = later, results, note
        last_use = {slot: at for at, call in enumerate(calls) for slot in (*call.reads, *dict(call.writes).values())}
        spent: list[list[int]] = [[] for _ in calls]
        for slot in last_use.keys() - set(results):
            spent[last_use[slot]].append(slot)
        self._steps = [
            (function, reads[0], _getter(reads), writes, ours, done)
            for (function, reads, writes, ours), done in zip(calls, spent, strict=True)
        ]

    def play(self, values: list[Any], addresses: list[int]) -> Outcome:
        values += self._later
        addresses += [0] * len(self._later)
        for function, first, fetch, writes, ours, spent in self._steps:
            made = function(values[first], fetch(addresses)) if ours else _listed(function(*fetch(values)))
            for place, slot in writes:
                values[slot] = made[place]
                addresses[slot] = made[place].data_ptr()
            del made
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self._results], self._note


class _Recorder(TorchFunctionMode):
    """Notes our launches, and those of PyTorch's operations that make or change a tensor."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._inputs, self._later, self._calls = len(inputs), list[Any](), list[_Call]()
        self._slots: Any = WeakIdKeyDictionary({each: slot for slot, each in enumerate(inputs) if each is not None})
        self._none = self._new_slot(None)

    def recording(self, results: Sequence[Any], note: Any) -> _Recording:
        slots = list(map(self._slot_of, results))
        return _Recording(self._calls, self._later, slots, note)

    def launch(self, start: switches.Start, tensors: Sequence[Any], addresses: Sequence[int]) -> Any:
        with _torch.without_torch_functions():
            made = start(tensors[0], addresses)
        self._note(start, tensors, made, ours=True)
        return made

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        named, count = kwargs or {}, len(args)
        result = func(*args, **named)
        unchanged = count and result is args[0] and not func.__name__.endswith("_")  # as contiguous() may return it
        if not unchanged and _holds_tensor(result):
            tensors = {name: value for name, value in named.items() if _holds_tensor(value)}
            bound = functools.partial(func, **{name: value for name, value in named.items() if name not in tensors})
            self._note(
                _positional(bound, count, list(tensors)), [*args, *tensors.values()], _listed(result), ours=False
            )
        return result

    def _note(self, function: Callable[..., Any], arguments: Sequence[Any], made: Sequence[Any], ours: bool) -> None:
        reads, writes = list(map(self._slot_of, arguments)), []
        for place, each in enumerate(made):
            if isinstance(each, Tensor):
                self._slots[each] = self._new_slot(None)
                writes.append((place, self._slots[each]))
        self._calls.append(_Call(function, reads, writes, ours))

    def _slot_of(self, value: Any) -> int:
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


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Any]:
    return operator.itemgetter(*slots) if len(slots) > 1 else operator.itemgetter(slice(slots[0], slots[0] + 1))


def _positional(function: Callable[..., Any], count: int, names: Sequence[str]) -> Callable[..., Any]:
    """The arguments after the first `count` are passed on under these names."""
    if not names:
        return function
    return lambda *given: function(*given[:count], **dict(zip(names, given[count:], strict=True)))

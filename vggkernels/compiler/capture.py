"""Run a module or a function as one graph if Dynamo takes it whole, and otherwise as its own Python.

Python that runs calls the module's children, which are tried in turn. So offloading, checkpointing, data-dependent code
and exceptions need no case of their own.
"""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from vggkernels import _torch
from vggkernels.compiler import observer, policy, recovery
from vggkernels.compiler.backend import Lowered, Options
from vggkernels.compiler.reach import modules_in

MOST_CAPTURES = 48  # of one module: modes, precisions and the states of a cache each take one
MOST_IN_A_ROW = 8  # a module that needs more never repeats itself, as when a hook appends to a list
MOST_SIGNATURES = 256

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added after the first call would never run
    "trace_numpy": False,  # or NumPy's random numbers would come from PyTorch's generator
    "rewrite_assert_with_torch_assert": False,  # or a failed assert would be a RuntimeError
    "specialize_float": True,  # a slope or an epsilon stays a number
    "recompile_limit": 2 * MOST_CAPTURES,
    "suppress_errors": False,
    "optimize_ddp": False,  # it would cut between a layer and its BatchNorm; `grouping` bounds the regions instead
}
_MISSED = object()
_serial_numbers = itertools.count()


@dataclass
class Acceleration:
    """What the captures of one `vk.accelerate` share."""

    options: Options
    settled: bool = False  # something has run on our kernels, or the user has been told that nothing did
    why: str = "it has no convolution or linear layer"
    depth: int = 0


class _Thread(threading.local):
    plain = False  # inside a module of which nothing is taken
    graph: Lowered | None = None  # that the latest call has started


this_thread = _Thread()
switched_off: list[object] = []  # an item for each `vk.disabled()` block that is open


class Capture:
    """The graphs of one module or function. It holds neither that nor any tensor."""

    def __init__(self, name: str, acceleration: Acceleration) -> None:
        self.name, self.acceleration = name, acceleration
        self._entries: dict[bool, tuple[Any, Any]] = {}  # one for calls under checkpointing, and one for the others
        self._refusals: dict[Hashable, str] = {}  # for the modes in which nothing more is captured
        self._idle: set[Hashable] = set()  # the signatures of calls of which nothing is taken
        self._captures = self._in_a_row = self._calls = 0
        self._stood_aside, self._methods = False, Methods()

    def call(self, target: Any, inputs: Any, keywords: Any) -> Any:
        checkpointed = _torch.saved_tensors_hooks(True) is not None
        idle = self._idle and not checkpointed and _signature(target, inputs, keywords) in self._idle
        if idle and not _must_capture():
            before, this_thread.plain = this_thread.plain, True
            try:
                return in_python(target, inputs, keywords)
            finally:
                this_thread.plain = before
        if self._stands_aside(checkpointed):
            return in_python(target, inputs, keywords)
        if self.acceleration.settled:
            return self._run(target, inputs, keywords, checkpointed)
        self.acceleration.depth += 1
        try:
            result = self._run(target, inputs, keywords, checkpointed)
        finally:
            self.acceleration.depth -= 1
        self._warn_if_idle()
        return result

    def descend(self, target: Any) -> None:
        """The children are about to be called from Python."""

    def rest(self, target: Any) -> None:
        """Nothing inside is taken."""

    def _stands_aside(self, checkpointed: bool) -> bool:
        """A recomputation must save what its forward pass saved, so it takes the same way."""
        if not (checkpointed and _torch.current_backward() >= 0):
            watched = _torch.dispatch_modes() or _torch.any_global_hook() or _torch.is_tracing() or is_compiling()
            self._stood_aside = aside = bool(switched_off or watched or _torch.transformed())
            return aside
        return self._stood_aside

    def _run(self, target: Any, inputs: Any, keywords: Any, checkpointed: bool) -> Any:
        this_thread.graph, result, why, failed = None, _MISSED, None, False
        if self._methods.replaced():
            self._entries, self._methods = {}, Methods()
        try:
            if entry := self._entries.get(checkpointed):
                result = _torch.run_captured(entry[0], target, inputs, keywords)
            if result is not _MISSED:
                self._in_a_row = 0
            elif not (why := self._refusal(target, inputs, keywords)):
                result = self._capture(target, inputs, keywords, checkpointed)
        except recovery.Redo as redo:
            why, failed = str(redo), True
        if result is not _MISSED:
            self._note_graph(target, inputs, keywords)
            return result

        if notify := observer.current():
            notify(observer.InPython(self.name, why or ""))
        if failed:
            self.descend(target)
        self.acceleration.why = why or self.acceleration.why
        result = in_python(target, inputs, keywords)  # it raises the user's own error, or catches it as it always did
        if failed:  # the call was good, so the capture was at fault
            self._refusals[_modes(target)] = why or ""
        return result

    def _refusal(self, target: Any, inputs: Any, keywords: Any) -> str | None:
        """Why no new graph is captured."""
        if why := self._refusals.get(_modes(target)):
            return why
        if not (self.acceleration.options.inductor or _must_capture()) and (
            why := policy.unfit(_device(target, inputs, keywords))
        ):
            return why
        if self._captures >= MOST_CAPTURES or self._in_a_row >= MOST_IN_A_ROW:
            raise recovery.Redo("each call would need a new capture, as it does when a hook appends to a list")
        if _torch.is_fx_tracing():
            return "torch.fx is tracing it"
        lazy = isinstance(target, nn.Module) and any(map(nn.parameter.is_lazy, target.parameters()))
        return "its lazy layers have yet to make their weights" if lazy else None

    def _capture(self, target: Any, inputs: Any, keywords: Any, checkpointed: bool) -> Any:
        if checkpointed not in self._entries:
            self._entries[checkpointed] = _new_entry(self.name, self.acceleration.options, checkpointed)
        self._captures, self._in_a_row = self._captures + 1, self._in_a_row + 1
        try:
            with _torch.capture_settings(**_SETTINGS):
                result = self._entries[checkpointed][1](target, inputs, keywords)
        except Exception as error:
            if this_thread.graph:
                raise
            self._captures, self._in_a_row = self._captures - 1, self._in_a_row - 1
            why = recovery.cause_of(error)
        else:
            if result is not _MISSED:
                self._methods.watch(target, this_thread.graph.traced if this_thread.graph else ())
                return result
            why = "Dynamo is switched off"
        raise recovery.Redo(why)

    def _note_graph(self, target: Any, inputs: Any, keywords: Any) -> None:
        if not (graph := this_thread.graph):
            return
        if graph.works:
            self.acceleration.settled = True
            return
        self.acceleration.why = graph.why or self.acceleration.why
        if not self._idle or self._in_a_row:
            self.rest(target)
        if len(self._idle) >= MOST_SIGNATURES:
            self._idle.clear()
        self._idle.add(_signature(target, inputs, keywords))

    def _warn_if_idle(self) -> None:
        """A part of a model may be one of several that a method calls, so it waits for its second call."""
        acceleration = self.acceleration
        self._calls += 1
        if not (acceleration.settled or acceleration.depth or observer.current()) and (
            not self.name or self._calls > 1
        ):
            acceleration.settled = True
            warnings.warn(f"vk.accelerate has left every layer to PyTorch: {acceleration.why}", stacklevel=5)


class Methods:
    """The methods that the captures have traced. Dynamo would not notice if a class were given others."""

    def __init__(self) -> None:
        self._classes: list[type] = []
        self._names: list[str] = []
        self._found: list[object] = []

    def watch(self, target: Any, traced: Collection[CodeType]) -> None:
        places = dict.fromkeys(zip(self._classes, self._names, strict=True))
        for kind in dict.fromkeys(map(type, target.modules() if isinstance(target, nn.Module) else modules_in(target))):
            members = (member for base in kind.__mro__ for member in vars(base).items())
            names = [name for name, each in members if type(each) is FunctionType and each.__code__ in traced]
            places |= dict.fromkeys((kind, name) for name in ("forward", *names))
        self._classes, self._names = [kind for kind, _ in places], [name for _, name in places]
        self._found = self._now()

    def replaced(self) -> bool:
        return self._now() != self._found

    def _now(self) -> list[object]:
        return list(map(getattr, self._classes, self._names, itertools.repeat(None)))


def in_python(target: Any, inputs: Any, keywords: Any) -> Any:
    return (
        _torch.call_hooked(target, inputs, keywords) if isinstance(target, nn.Module) else target(*inputs, **keywords)
    )


def _new_entry(name: str, options: Options, checkpointed: bool) -> tuple[Any, Any]:
    """A function for Dynamo to keep its captures on, and that function compiled."""

    def entry(target: Any, inputs: Any, keywords: Any) -> Any:
        return in_python(target, inputs, keywords) if is_dynamo_compiling() else _MISSED

    def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        lowered = Lowered(module, examples, options, name)
        guarded = recovery.guarded(module.graph, lowered.run, checkpointed)

        def run(*inputs: Any) -> Any:
            this_thread.graph = lowered
            return guarded(*inputs)

        return run

    # Dynamo counts captures and remembers sizes for each code object, by its name.
    entry.__code__ = entry.__code__.replace(co_name=f"accelerated_{next(_serial_numbers)}")
    # A second size must not bring another graph for the first, which a recomputation would then meet.
    return entry, torch.compile(entry, backend=backend, fullgraph=True, dynamic=checkpointed or None)


def _must_capture() -> bool:
    return bool(observer.current() or policy.takes_everything())


def _modes(target: Any) -> Hashable:
    return getattr(target, "training", None), torch.is_grad_enabled()


def _signature(target: Any, inputs: Any, keywords: Any) -> Hashable:
    """It may miss a difference between two calls, since running the model's Python is always right."""
    signature = [getattr(target, "training", None), torch.is_grad_enabled(), _torch.any_autocast()]
    for each in (*inputs, *keywords.values()):
        if type(each) is Tensor:
            signature += each.shape, each.dtype, each.device
    return tuple(signature)


def _device(target: Any, inputs: Any, keywords: Any) -> torch.device:
    """Where the call will probably run. A model may move its inputs to its weights, or its weights to its inputs."""
    if not torch.cuda.is_initialized():
        return torch.device("cpu")
    weights = itertools.islice(target.parameters(), 1) if isinstance(target, nn.Module) else ()
    tensors = itertools.chain(inputs, _torch.tree_leaves((inputs, keywords)), weights)
    return next((each.device for each in tensors if isinstance(each, Tensor) and each.is_cuda), torch.device("cpu"))

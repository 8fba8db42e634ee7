"""`vk.accelerate`."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from vggkernels import _torch

Model = TypeVar("Model", bound=Callable[..., Any])

_CAPTURE_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added after the first call would never run
    "recompile_limit": 16,  # training and evaluation, gradients, autocast and the first sizes each take one
    "error_on_nested_fx_trace": False,
    "optimize_ddp": False,  # it would cut between a layer and its BatchNorm; `grouping` bounds the regions instead
}
_serial_numbers = itertools.count()


def accelerate(model: Model, *, inductor: bool = False) -> Model:
    """Make `model` run its layers on our kernels wherever we expect them to be faster than PyTorch's.

    A module is changed in place and returned; a function is wrapped. The graph is captured on the first call.
    With `inductor=True`, Inductor compiles the rest of the graph.
    """
    if not callable(model) or isinstance(model, type | torch.jit.ScriptModule):
        raise TypeError(f"model must be a module or a function that is not TorchScript, but is {model!r:.80}")
    if not isinstance(inductor, bool):
        raise TypeError(f"inductor must be True or False, not {inductor!r}")
    if not isinstance(model, nn.Module):
        return Accelerated(model, inductor)  # type: ignore[return-value]
    forward = Accelerated(model.forward, inductor)
    if isinstance(forward.__wrapped__, types.MethodType) and forward.__wrapped__.__self__ is model:
        vars(model)[_torch.REPLICATE] = forward.replica
    vars(model)["forward"] = forward
    return model


accelerate.__module__ = "vggkernels"  # saved models name it, and only this name is public


class Accelerated:
    """Stands in for a function, or for one module's `forward`."""

    def __init__(self, function: Callable[..., Any], inductor: bool) -> None:
        self.__wrapped__: Any = function.__wrapped__ if isinstance(function, Accelerated) else function
        self.inductor = inductor
        self._captured: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or _torch.is_tracing():
            return self.__wrapped__(*inputs, **keywords)
        if self._captured is None:
            self._captured = _capture(self.__wrapped__, self.inductor)
        return self._captured(*inputs, **keywords)

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a loaded model captures its own graph."""
        return functools.partial(accelerate, inductor=self.inductor), (self.__wrapped__,)

    def replica(self) -> nn.Module:
        """DataParallel's copy for another GPU must not call the original's `forward`."""
        model = self.__wrapped__.__self__
        copy: nn.Module = getattr(type(model), _torch.REPLICATE)(model)
        del copy.forward, vars(copy)[_torch.REPLICATE]
        return copy


def _capture(function: Callable[..., Any], inductor: bool) -> Callable[..., Any]:
    from vggkernels.compiler import backend, observer, policy

    def entry(*inputs: Any, **keywords: Any) -> Any:
        return function(*inputs, **keywords)

    # Dynamo counts captures and remembers sizes for each code object, by its name.
    entry.__code__ = entry.__code__.replace(co_name=f"accelerated_{next(_serial_numbers)}")
    backend.register()
    compiled = torch.compile(entry, backend=backend.backend, options={"inductor": inductor})
    compiled = _torch.with_capture_settings(compiled, **_CAPTURE_SETTINGS)

    def call(*inputs: Any, **keywords: Any) -> Any:
        if not (policy.could_win(inputs) or inductor or observer.current()) or _torch.transformed():
            return function(*inputs, **keywords)
        return compiled(*inputs, **keywords)

    return call

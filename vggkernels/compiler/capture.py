"""`vk.accelerate`."""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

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
        vars(model)["_replicate_for_data_parallel"] = forward.replica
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
        if torch.compiler.is_compiling() or torch._C._is_tracing():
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
        copy: nn.Module = type(model)._replicate_for_data_parallel(model)
        del copy.forward, copy._replicate_for_data_parallel
        return copy


def _capture(function: Callable[..., Any], inductor: bool) -> Callable[..., Any]:
    from vggkernels.compiler import backend, observer, policy

    def entry(*inputs: Any, **keywords: Any) -> Any:
        return function(*inputs, **keywords)

    # Dynamo counts captures and remembers sizes for each code object, by its name.
    entry.__code__ = entry.__code__.replace(co_name=f"accelerated_{next(_serial_numbers)}")
    backend.register()
    compiled = torch.compile(entry, backend=backend.backend, options={"inductor": inductor})
    shapes: Any = torch._meta_registrations
    apply_settings = torch._dynamo.config._make_closure_patcher(**_CAPTURE_SETTINGS)

    def call(*inputs: Any, **keywords: Any) -> Any:
        if not (policy.could_win(inputs) or inductor or observer.current()) or policy.under_transform():
            return function(*inputs, **keywords)
        # PyTorch 2.11 sizes a pool's output with a guard on each side's parity, which would cost a capture for each.
        restore, divide = apply_settings(), shapes.div_rtn
        shapes.div_rtn = operator.floordiv
        try:
            return compiled(*inputs, **keywords)
        finally:
            restore()
            shapes.div_rtn = divide

    return call

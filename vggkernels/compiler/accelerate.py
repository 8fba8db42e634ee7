"""`vk.accelerate`, and the two ways to switch it off."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from vggkernels import _torch
from vggkernels.compiler.backend import Options
from vggkernels.compiler.capture import Acceleration, Capture, switched_off, this_thread
from vggkernels.compiler.reach import modules_in

Model = TypeVar("Model")

_KEY = "_vggkernels"  # of a module's entry. Copies leave `_torch.CALL` behind, and take this along
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LEAST_CONVOLUTION_SHARE = (
    0.01  # of the weights of a pipeline's module. A transformer has less, and would only be captured
)


def accelerate(model: Model, *, inductor: bool = False, tune: bool = False, precision: str | None = None) -> Model:
    """Make `model` run its layers on our kernels wherever we expect them to be faster than PyTorch's.

    A module, or a pipeline that holds modules, is changed in place and returned. A function is wrapped.
    Graphs are captured on the first calls. With `inductor=True`, Inductor compiles what we leave of them.
    With `tune=True`, those calls time our best few plans and PyTorch's kernels, and the winners are saved.
    With `precision="fp8"`, inference multiplies in FP8 wherever a norm bounds a layer's input. That costs accuracy.
    """
    options = Options(inductor, tune, precision).checked()
    if modules := _modules_of(model):
        acceleration = Acceleration(options)
        for name, module in modules.items():
            if module is model or _is_convolutional(module):
                install(module, name, acceleration)
        return model
    if not callable(model) or isinstance(model, type | torch.jit.ScriptModule):
        kinds = "a module, a pipeline of modules or a function, and not TorchScript"
        raise TypeError(f"model must be {kinds}, but is {model!r:.80}")
    return Accelerated(model, Acceleration(options))  # type: ignore[return-value]


def restore(model: Model) -> Model:
    """Undo `accelerate` for good. It returns the same module or pipeline, or the function that was wrapped."""
    if isinstance(model, Accelerated):
        return model.__wrapped__  # type: ignore[no-any-return]
    for module in (each for holder in _modules_of(model).values() for each in holder.modules()):
        for key in (_KEY, _torch.CALL):
            if isinstance(vars(module).get(key), Entry):
                del vars(module)[key]
        if isinstance(forward := vars(module).get("forward"), Accelerated):  # see `Accelerated.replica`
            vars(module)["forward"] = forward.__wrapped__
    return model


@contextmanager
def disabled() -> Iterator[None]:
    """Inside this block, every accelerated model runs as if it were not, in all threads."""
    switched_off.append(None)
    try:
        yield
    finally:
        switched_off.pop()


def is_accelerated(module: nn.Module) -> bool:
    return isinstance(vars(module).get(_torch.CALL), Entry) or isinstance(module.forward, Accelerated)


def install(module: nn.Module, name: str, acceleration: Acceleration, always: bool = True) -> bool:
    """Give an entry to each module that holds a layer, and say whether this one does. It skips compiled modules."""
    if isinstance(module, torch.jit.ScriptModule) or _torch.is_compiled(module):
        return False
    if not isinstance(vars(module).get(_torch.CALL), Entry | None):
        return False
    children = [
        install(child, f"{name}.{key}".lstrip("."), acceleration, False) for key, child in module.named_children()
    ]
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    filters = any(not nn.parameter.is_lazy(each) and each.dim() > 2 for each in own)
    holds_layer = any(children) or filters or isinstance(module, (nn.Linear, *_CONVOLUTIONS))
    if holds_layer or always:
        Entry(module, name, acceleration)
    return holds_layer


class Entry(Capture):
    """Lies where `Module.compile` puts its function, so `forward` stays the user's own."""

    def __init__(self, module: nn.Module, name: str, acceleration: Acceleration) -> None:
        super().__init__(name, acceleration)
        self.module: Any = weakref.ref(module)
        vars(module)[_KEY] = vars(module)[_torch.CALL] = self
        _torch.skip_code(Entry.__call__.__code__)

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return _torch.call_hooked(self.module(), inputs, keywords)
        module = _torch.calling_frame(1).f_locals["self"]  # a replica has the entry of its original
        if this_thread.plain or _torch.dynamo_callback() is not None or module is not self.module():
            return _torch.call_with_hooks(module)(*inputs, **keywords)
        return self.call(module, inputs, keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a loaded model captures its own graphs."""
        return _accelerated_copy, (self.module(), self.name, *self.acceleration.options)

    def descend(self, target: Any) -> None:
        for module in target.modules():
            if _KEY in vars(module) and vars(module)[_KEY].module() is module:
                vars(module).setdefault(_torch.CALL, vars(module)[_KEY])

    def rest(self, target: Any) -> None:
        """Even an entry that passes a call on takes a microsecond or two, so the lone layers inside give theirs up."""
        for name, module in target.named_modules():
            if name and isinstance(vars(module).get(_torch.CALL), Entry) and not any(module.children()):
                del vars(module)[_torch.CALL]


def _accelerated_copy(module: nn.Module | None, name: str, *options: Any) -> Entry | None:
    return None if module is None else Entry(module, name, Acceleration(Options(*options), settled=True))


accelerate.__module__ = _accelerated_copy.__module__ = "vggkernels"  # saved models hold these two names


class Accelerated(Capture):
    """Stands in for a function."""

    def __init__(self, function: Callable[..., Any], acceleration: Acceleration) -> None:
        super().__init__("", acceleration)
        self.__wrapped__: Any = function.__wrapped__ if isinstance(function, Accelerated) else function
        _torch.skip_code(Accelerated.__call__.__code__)

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        if is_compiling() or this_thread.plain or _torch.dynamo_callback() is not None:
            return self.__wrapped__(*inputs, **keywords)
        return self.call(self.__wrapped__, inputs, keywords)

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(accelerate, **self.acceleration.options._asdict()), (self.__wrapped__,)

    def descend(self, target: Any) -> None:
        """A function has no children, so the modules that it refers to stand in for them."""
        modules = modules_in(target)
        inner = {id(child) for module in modules for child in module.children()}
        for module in modules:
            if id(module) not in inner and not is_accelerated(module):
                install(module, type(module).__name__, self.acceleration)

    def replica(self) -> nn.Module:
        """Models that 20939c8 saved hold a wrapped `forward`, and name this as the way to make their replicas."""
        model = self.__wrapped__.__self__
        copy: nn.Module = getattr(type(model), _torch.REPLICATE)(model)
        del copy.forward, vars(copy)[_torch.REPLICATE]
        return copy


def _modules_of(model: Any) -> dict[str, nn.Module]:
    """A module itself, or those that a pipeline holds, by name."""
    if isinstance(model, nn.Module):
        return {} if isinstance(model, torch.jit.ScriptModule) else {"": model}
    if inspect.isroutine(model) or isinstance(model, type | functools.partial | Accelerated):
        return {}
    return {name: each for name, each in getattr(model, "__dict__", {}).items() if isinstance(each, nn.Module)}


def _is_convolutional(module: nn.Module) -> bool:
    sizes = [(each.dim() > 2, each.numel()) for each in module.parameters() if not nn.parameter.is_lazy(each)]
    return sum(size for is_filter, size in sizes if is_filter) >= LEAST_CONVOLUTION_SHARE * sum(
        size for _, size in sizes
    )

"""Undo a call: note the state that a callable and its inputs can reach, and put it back afterwards."""

from __future__ import annotations

import functools
import operator
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vggkernels import _torch
from vggkernels.compiler.reach import COLLECTIONS, reachable

Undo = Callable[[], object]


@contextmanager
def restored(function: Callable[..., Any], inputs: Any) -> Iterator[None]:
    """Afterwards the inputs, the random generators, and the modules and tensors in reach are as they were."""
    with ExitStack() as stack:
        stack.callback(_default_generators())
        for value, owned in reachable(function, inputs):
            if undo := _note(value, owned):
                stack.callback(undo)
        yield


def _note(value: Any, owned: bool) -> Undo | None:
    """What puts `value` itself back. Its parts have their own."""
    if isinstance(value, Tensor):
        return _tensor(value)
    if isinstance(value, nn.Module):  # a lazy module changes its class on its first call
        return functools.partial(object.__setattr__, value, "__class__", type(value))
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if owned and type(value) is np.ndarray and value.flags.writeable:
        return functools.partial(np.copyto, value, value.copy())
    return _container(value) if owned and isinstance(value, (dict, *COLLECTIONS)) else None


def _default_generators() -> Undo:
    """A GPU's generator lives on the host, so reading it opens no context."""
    generators = (torch.default_generator, *torch.cuda.default_generators)
    states = [generator.get_state() for generator in generators]
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)

    def undo() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        for generator in torch.cuda.default_generators[len(generators) - 1 :]:  # the call was the first to use CUDA
            generator.set_offset(0)
        random.setstate(of_python)
        np.random.set_state(of_numpy)

    return undo


def _container(container: Any) -> Undo:
    keyed = isinstance(container, dict)

    def contents() -> list[Any]:
        return [*container, *(container.values() if keyed else ())]

    before = contents()

    def undo() -> None:
        now = contents()
        if len(now) == len(before) and all(map(operator.is_, now, before)):
            return
        container.clear()
        if keyed:
            for key, value in zip(before, before[len(before) // 2 :], strict=False):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(before)

    return undo


def _tensor(tensor: Tensor) -> Undo | None:
    """The copy of its values is kept on the host, so that a model that fills its GPU can be called."""
    with _torch.without_subclass_functions():  # or a lazy parameter refuses to be read
        if not _has_values(tensor):
            return None
        kind, data, required = type(tensor), tensor.data, tensor.requires_grad
        gradient = tensor.grad if tensor.is_leaf else None
        version = None if tensor.is_inference() else _torch.version_of(tensor)
        distinct = data[tuple(slice(None if step else 1) for step in data.stride())]  # an expanded one repeats values
        values = distinct.to("cpu", copy=True)

    def undo() -> None:
        with _torch.without_subclass_functions(), torch.inference_mode(version is None):
            if _has_values(distinct) and not torch.equal(distinct.cpu(), values):
                distinct.copy_(values)
            if _place(tensor) != _place(data):
                tensor.data = data
            tensor.__class__ = kind
            if tensor.is_leaf and (tensor.requires_grad != required or tensor.grad is not gradient):
                tensor.requires_grad, tensor.grad = required, gradient
            if version is not None:  # a backward pass that is still to come checks it
                _torch.set_versions((tensor,), (version,))

    return undo


def _has_values(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, whose storage has not been freed."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return bool(_torch.has_storage(tensor) and (tensor.untyped_storage().nbytes() or not tensor.numel()))


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device

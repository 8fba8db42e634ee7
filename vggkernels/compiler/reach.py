"""Find the objects that a callable and its inputs can reach."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# Their objects and globals hold no model of the user's, and lead to all of the process.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "vggkernels"}
COLLECTIONS = (list, set, deque)
_PASSED_OVER = {str, int, float, bool, type(None), *weakref.ProxyTypes}


def reachable(function: Callable[..., Any], inputs: Any) -> Iterable[tuple[Any, bool]]:
    """Each object, and whether a module or an input owns it. What a function merely refers to is not owned."""
    found: dict[int, tuple[Any, bool]] = {}
    pending = [(function, False), (inputs, True)]
    while pending:
        value, owned = pending.pop()
        owned = isinstance(value, nn.Module) or (owned and not callable(value))
        if id(value) not in found or owned > found[id(value)][1]:
            found[id(value)] = value, owned
            pending += [(part, owned) for part in _parts(value) if type(part) not in _PASSED_OVER]
    return found.values()


def modules_in(function: Callable[..., Any]) -> list[nn.Module]:
    return [each for each, _ in reachable(function, ()) if isinstance(each, nn.Module)]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        if value.is_leaf:
            yield value.grad
    elif isinstance(value, dict):
        yield from dict.values(value)
    elif isinstance(value, (tuple, *COLLECTIONS)):
        yield from value
    elif isinstance(value, FunctionType):
        yield from _named_by(value)
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, type):
        yield from (vars(base).copy() for base in value.__mro__ if not _in_library(base.__module__))
    elif isinstance(value, nn.Module | SimpleNamespace) or not _in_library(type(value).__module__):
        if not isinstance(value, torch.utils.data.Dataset | ModuleType):
            yield from (getattr(value, "__dict__", None), type(value))
    elif callable(value) or isinstance(value, classmethod):
        yield getattr(value, "__wrapped__", None)


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Its closure, its defaults, and the globals that its code mentions, also those of the modules that it mentions."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
    yield from (function.__defaults__, function.__kwdefaults__)
    names, scopes, entered = _names(function.__code__), [function.__globals__], set()
    for scope in scopes:
        if id(scope) not in entered and not _in_library(scope.get("__name__")):
            entered.add(id(scope))
            values = [scope[name] for name in names if name in scope]
            scopes += [vars(value) for value in values if isinstance(value, ModuleType)]
            yield from values


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _in_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES

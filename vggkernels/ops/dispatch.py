"""The three routes by which an operation runs, and what its `torch.library` operator needs."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from enum import Enum
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from vggkernels._torch import dispatch_modes, has_storage, is_zero_tensor
from vggkernels.ops.compile_cache import tagging
from vggkernels.planner.arguments import Epilogue, Layer, Operand

LIBRARY = torch.library.Library("vggkernels", "FRAGMENT")
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_Options = TypeVar("_Options", Layer, Epilogue)


class Route(Enum):
    direct = 0  # straight to the launch
    dispatched = 1  # through an operator, for tensors that are traced, faked or wrapped
    differentiable = 2  # so that autograd can differentiate a backward pass, and torch.func can transform it


DIRECT, DISPATCHED, DIFFERENTIABLE = Route


def route_for(*tensors: Tensor | None) -> Route:
    """The direct one if the kernels can read these tensors and nothing listens to the dispatcher."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.is_meta
            or not has_storage(tensor)
            or tensor.is_neg()
            or is_zero_tensor(tensor)
        ):
            return DISPATCHED
    return DISPATCHED if dispatch_modes() else DIRECT


def text(options: Layer | Epilogue) -> str:
    """An operator's schema has no tuples of options, so they travel as JSON."""
    return json.dumps(options)


@functools.lru_cache(maxsize=4096)
def parsed(kind: type[_Options], text: str) -> _Options:
    return kind(*_tuples(json.loads(text)))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def fake(like: Tensor, operand: Operand, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty_strided(operand.shape, operand.strides, dtype=dtype)


def filled(like: Tensor, *results: Tensor | None) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(like.new_empty(0) if result is None else result for result in results)


def _refuse_gradient(context: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("vggkernels::layer was decomposed for inference, and no longer has gradients")


def define(
    schema: str,
    on_real: Callable[..., Any],
    on_fake: Callable[..., Any],
    backward: Callable[..., Any] = _refuse_gradient,
    save: Callable[..., Any] | None = None,
) -> None:
    """Exported programs name these operators, so a schema must go on taking what it took."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    LIBRARY.impl(name, on_real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vggkernels::{name}", tagging(on_fake), lib=LIBRARY)
    torch.library.register_autograd(f"vggkernels::{name}", backward, setup_context=save, lib=LIBRARY)

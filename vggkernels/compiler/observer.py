"""How `vk.explain` and the `network` command hear what an accelerated model does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from vggkernels.compiler.region import Step


class Running(NamedTuple):
    """A step that is about to be launched."""

    step: Step
    operands: Sequence[Any]


class Left(NamedTuple):
    """A layer that stays with PyTorch."""

    name: str
    why: str


Listener: TypeAlias = Callable[[Running | Left], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
current = _listener.get


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Holds for this thread."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)

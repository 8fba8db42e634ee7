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


Observer: TypeAlias = Callable[[Running | Left], None]
_notify: ContextVar[Observer | None] = ContextVar("notify", default=None)
current = _notify.get


@contextmanager
def observing(notify: Observer) -> Iterator[None]:
    """Holds for this thread."""
    token = _notify.set(notify)
    try:
        yield
    finally:
        _notify.reset(token)

"""How `vk.explain` and the `network` command hear what an accelerated model does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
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
    flop: int = 0  # with its gradients


class Graph(NamedTuple):
    """A captured graph that is about to run."""

    name: str
    taken_flop: int
    cudnn_flop: int  # of the convolutions that our regions leave to cuDNN
    other_work: Mapping[str, float]  # the modelled nanoseconds of what PyTorch runs, by the operation's name


class InPython(NamedTuple):
    """A module that runs as its own Python."""

    name: str
    why: str


Event: TypeAlias = Running | Left | Graph | InPython
Observer: TypeAlias = Callable[[Event], None]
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

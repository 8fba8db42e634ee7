"""The ways to watch and steer launches, for tests, measurements, tuning, `vk.explain` and `vk.plans`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from vggkernels.planner.describe import Description
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Plan
from vggkernels.planner.problem import Problem

Chooser = Callable[[Problem, Machine | None], Plan]
Observer = Callable[[Plan, Problem, Machine | None], None]


@dataclass
class _Settings:
    """Switches for tests and measurements. They hold for every thread."""

    overlap: bool = True
    observer: Observer | None = None
    chooser: Chooser | None = None


class _Thread(threading.local):
    notify: Callable[[Description, Machine | None], None] | None = None
    recorder: Any = None  # of replay.py
    tunes = False


settings, this_thread = _Settings(), _Thread()


@contextmanager
def _setting(name: str, value: Any) -> Iterator[Any]:
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield value
    finally:
        setattr(settings, name, before)


def overlapped_launch(enabled: bool) -> AbstractContextManager[bool]:
    """Whether a Hopper kernel may start while the kernel before it ends."""
    return _setting("overlap", enabled)


def observing(observer: Observer | None) -> AbstractContextManager[Observer | None]:
    """Tell `observer` of every call."""
    return _setting("observer", observer)


@contextmanager
def recording() -> Iterator[list[Plan]]:
    """A list that gains the plan of every call."""
    plans: list[Plan] = []
    with observing(lambda plan, *_: plans.append(plan)):
        yield plans


def choosing(chooser: Chooser) -> AbstractContextManager[Chooser]:
    """Let `chooser` pick each call's plan in place of the cost model."""
    return _setting("chooser", chooser)


@contextmanager
def rehearsing(notify: Callable[[Description, Machine | None], None]) -> Iterator[None]:
    """This thread's calls tell `notify` what they would compute, and return tensors that nothing has filled."""
    this_thread.notify = notify
    try:
        yield
    finally:
        this_thread.notify = None


@contextmanager
def tuning_if(enabled: bool) -> Iterator[None]:
    """Whether this thread decides by timing. Calls elsewhere never get the plans that it finds."""
    before, this_thread.tunes = this_thread.tunes, enabled
    try:
        yield
    finally:
        this_thread.tunes = before


def is_tuning() -> bool:
    return this_thread.tunes


def plans_anew() -> bool:
    """Whether an earlier call's plan may not be used."""
    return bool(settings.chooser or this_thread.notify)

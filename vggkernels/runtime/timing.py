"""The one timing harness. A timer takes a sample, in µs per call, and `race` takes samples from several in turn."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from vggkernels import _torch

ROUNDS = 9
# A slow contender leaves the race once it has had this many samples and this many seconds, by either rule.
ENOUGH = ((3, 0.3), (1, 3.0))
# From here up a launch costs under 1% of the call, so a graph would only multiply the wait.
SLOW_CALL_US = 5_000
GRAPH_CALLS = 8
QUEUED_CALLS = 4
HEAD_START = 4e9  # cycles for each second of the host's work: about twice as long, at any card's clock
# Sustained load lowers the clocks, which would charge one contender for the work of the one before it.
REST_SECONDS = 0.002
L2_TURNOVERS = 4
MOST_SETS = 64

Timer = Callable[[], float]
Sets = Sequence[tuple[Tensor, ...]]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Timing:
    """`spread` is the interquartile range over the median, and None for a single sample."""

    median_us: float
    spread: float | None
    samples: int

    def __post_init__(self) -> None:
        for name in ("median_us", "samples"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive")


def sets_for_cold_cache(traffic_bytes: int, l2_bytes: int) -> int:
    """The number of operand sets to take in rotation, so that L2 has been overwritten when one comes round again."""
    return min(max(math.ceil(L2_TURNOVERS * l2_bytes / traffic_bytes), 2), MOST_SETS)


def wall_timer(call: Callable[..., object], sets: Sets, calls: int = 1) -> Timer:
    """Wall-clock time of `calls` eager calls and the wait for their results. The rotation carries on across samples."""
    rotation = itertools.cycle(sets)
    wait = torch.cuda.synchronize if sets[0][0].is_cuda else torch.cpu.synchronize

    def sample() -> float:
        wait()
        began = time.perf_counter()
        for operands in itertools.islice(rotation, calls):
            call(*operands)
        wait()
        return (time.perf_counter() - began) / calls * 1e6

    return sample


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One stream for all captures, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()


class GraphTimer:
    """GPU time alone, from a CUDA graph that goes through all the operand sets."""

    def __init__(self, call: Callable[..., object], sets: Sets) -> None:
        self._sets = sets  # the graph holds only their addresses
        self._calls = len(sets) * math.ceil(GRAPH_CALLS / len(sets))
        self._graph = torch.cuda.CUDAGraph()

        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            call(*sets[0])  # whatever a library sets up on its first call on a stream must not be captured
        torch.cuda.synchronize()

        # While recent outputs are alive the allocator cannot hand their memory out again, so outputs rotate as well.
        recent: deque[object] = deque(maxlen=len(sets))
        with torch.cuda.graph(self._graph, stream=_capture_stream()):
            for index in range(self._calls):
                recent.append(call(*sets[index % len(sets)]))

    def __call__(self) -> float:
        began = torch.cuda.Event(enable_timing=True)
        ended = torch.cuda.Event(enable_timing=True)
        time.sleep(REST_SECONDS)
        self._graph.replay()  # keeps the GPU busy while the host queues the replay that counts
        began.record()
        self._graph.replay()
        ended.record()
        ended.synchronize()
        return float(began.elapsed_time(ended)) / self._calls * 1e3


def queued_timer(call: Callable[..., object], sets: Sets) -> Timer:
    """GPU time alone, inside a user's program, whose other threads would break the capture of a graph.

    The GPU spins while the host queues the calls.
    """
    rotation = itertools.cycle(sets)

    def queue() -> float:
        began = time.perf_counter()
        for operands in itertools.islice(rotation, QUEUED_CALLS):
            call(*operands)
        return time.perf_counter() - began

    call(*sets[0])
    cycles = round(queue() * HEAD_START)

    def sample() -> float:
        with torch.cuda.device(sets[0][0].device):
            began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            _torch.spin(cycles)
            began.record()
            queue()
            ended.record()
            ended.synchronize()
        return float(began.elapsed_time(ended)) / QUEUED_CALLS * 1e3

    return sample


def gpu_timer(call: Callable[..., object], sets: Sets) -> Timer:
    """A graph timer, or single calls for a slow contender. `call` must have run once, so that it is autotuned."""
    single = wall_timer(call, sets)
    microseconds = single()
    if SLOW_CALL_US < microseconds < 10 * SLOW_CALL_US:  # this may be a fast call and a stall on the host
        microseconds = single()
    return single if microseconds > SLOW_CALL_US else GraphTimer(call, sets)


def race(timers: Mapping[Key, Timer], taken: Mapping[Key, float] | None = None) -> dict[Key, Timing]:
    """Sample the timers in turn, forwards and backwards, so that a drifting clock favours none.

    `taken` holds a first sample for contenders that are too slow to waste a call on.
    """
    taken = taken or {}
    samples = {key: [taken[key]] if key in taken else [] for key in timers}
    seconds = {key: sum(samples[key]) / 1e6 for key in timers}
    order = list(timers)
    for _ in range(ROUNDS):
        for key in order:
            if not any(len(samples[key]) >= count and seconds[key] >= spent for count, spent in ENOUGH):
                began = time.perf_counter()
                samples[key].append(timers[key]())
                seconds[key] += time.perf_counter() - began
        order.reverse()
    return {key: summarize(values) for key, values in samples.items()}


def summarize(samples_us: Sequence[float]) -> Timing:
    median = statistics.median(samples_us)
    spread = None
    if len(samples_us) > 1:
        lower, _, upper = statistics.quantiles(samples_us, method="inclusive")
        spread = round((upper - lower) / median, 4)
    return Timing(round(median, 3), spread, len(samples_us))

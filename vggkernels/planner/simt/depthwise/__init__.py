"""The plans of the kernels for depthwise and narrow-group layers. csrc/simt/segments.h explains their geometry."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from vggkernels.planner.estimate import Estimate
from vggkernels.planner.limits import stores_one_tensor
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP, Kernel, Plan, Settings, ceil_div
from vggkernels.planner.problem import Dtype, Form, Problem
from vggkernels.planner.simt.depthwise.cost import estimate_depthwise
from vggkernels.planner.simt.depthwise.segments import LONG_SEGMENT, MEDIUM_SEGMENT, SHORT_SEGMENT, Walk
from vggkernels.planner.simt.depthwise.stencil import stencil_plans
from vggkernels.planner.simt.thread_group import (
    MOST_INDEX,
    MOST_THREADS,
    QUAD,
    SHARED_BYTES,
    TILE_PIXELS,
    ThreadGroup,
    evened,
    has_quads,
    image_span,
)

WIDEST_GROUP = 16  # input channels
FLOAT_BYTES = Dtype.float32.bytes
FACTORS = 3  # scale, bias and slope
MOST_GRADIENT_ROUNDS = {2: 1024, 4: 32}  # by element size: they bound the length of a thread's sums


@dataclass(frozen=True)
class DepthwisePlan(Plan):
    kernel: str
    threads: ThreadGroup
    vectors: bool
    width: int
    segment_taps: int
    along_y: bool
    spread: int
    parts: int = 1
    workspace_bytes: int = 0

    @property
    def tile(self) -> tuple[int, int]:
        """A block's pixels and channels."""
        return self.threads.lanes * self.threads.rounds * TILE_PIXELS, self.threads.columns // self.parts * QUAD

    def __str__(self) -> str:
        threads = self.threads
        notes = [
            f"{self.tile[1]} channels by {threads.lanes}×{threads.rounds} runs along {'xy'[self.along_y]}",
            f"{self.segment_taps} taps at a time",
            *[f"{self.parts} parts"] * (self.parts > 1),
            *[f"spread {self.spread}"] * (self.spread > 1),
            *["vectors"] * self.vectors,
            *["quads of inputs"] * (self.width > 1),
        ]
        return f"{self.kernel.replace('_', ' ')} ({', '.join(notes)})"

    @property
    def settings(self) -> Settings:
        return Settings(self.tile)

    def estimate(self, problem: Problem, machine: Machine) -> Estimate:
        walk = Walk(problem, self.vectors, self.width, self.segment_taps, self.along_y, self.spread)
        return estimate_depthwise(walk, self.threads, self.parts, machine)


def depthwise_plans(problem: Problem, machine: Machine) -> Iterator[Plan]:
    if not _suits(problem):
        return
    yield from stencil_plans(problem)
    gradient = problem.form is Form.weight_gradient
    for walk in _walks(problem):
        if walk.runs * problem.output.size.c >= MOST_INDEX * QUAD:
            continue
        settings = (walk.vectors, walk.width, walk.segment_taps, walk.along_y, walk.spread)
        if not gradient:
            yield from (
                DepthwisePlan("depthwise", threads, *settings) for threads in dict.fromkeys(_thread_groups(walk))
            )
            continue
        for threads, parts in dict.fromkeys(_gradient_thread_groups(walk, machine)):
            shares = threads.shares(walk.runs)
            workspace_bytes = shares * problem.weight.elements * FLOAT_BYTES * (shares > 1)
            if walk.column_blocks(threads, parts) * shares < MOST_INDEX:
                yield DepthwisePlan("depthwise_gradient", threads, *settings, parts, workspace_bytes)


def _suits(problem: Problem) -> bool:
    extras, weight = problem.extras, problem.weight
    if problem.groups == 1 or weight.size.c > WIDEST_GROUP or problem.dtype is Dtype.float64:
        return False
    if not stores_one_tensor(problem):
        return False
    axes = zip(problem.filter, problem.stride, problem.padding, problem.dilation, strict=True)
    margin = max(
        abs(padding) + dilation * (taps + 2 * TILE_PIXELS * stride) for taps, stride, padding, dilation in axes
    )
    images = [tensor for tensor in (problem.input, problem.output, extras.residual) if tensor]
    filters = image_span(weight, 0) + weight.size.n * (abs(weight.stride.n) + abs(problem.group_stride))
    spans = [margin * WARP, filters, weight.elements, *(image_span(tensor, margin) for tensor in images)]
    return max(spans) < MOST_INDEX and all(tensor.elements for tensor in (weight, *images))


def _walks(problem: Problem) -> Iterator[Walk]:
    """A warp's lanes lie along the axis that is adjacent in memory, and each thread's run of pixels along another."""
    group = (problem.weight.size.c, problem.output.size.c // problem.groups)
    width = QUAD if math.gcd(*group) % QUAD == 0 else 1
    images = [tensor for tensor in (problem.input, problem.output, problem.extras.residual) if tensor]
    vectors = (width == QUAD or group == (1, 1)) and all(map(has_quads, images))
    _, rows, columns = problem.output.size.pixels
    if problem.input.stride.c == 1:
        runs = [(False, 1), *[(True, 1)] * (rows > columns or problem.filter.y > problem.filter.x)]
    elif rows > 1:
        runs = [(True, 1)]
    else:
        runs = [(False, spread) for spread in sorted({1, min(WARP, ceil_div(columns, TILE_PIXELS))})]
    for along_y, spread in runs:
        short = Walk(problem, vectors, width, SHORT_SEGMENT, along_y, spread)
        yield short
        segments = short.segments
        for taps in (MEDIUM_SEGMENT, LONG_SEGMENT) if width == 1 else ():
            walk = replace(short, segment_taps=taps)
            if walk.segments < segments:
                segments = walk.segments
                yield walk


def _thread_groups(walk: Walk) -> Iterator[ThreadGroup]:
    problem = walk.problem
    quad_bytes = ((problem.weight.elements // problem.weight.size.n | 1) + FACTORS) * QUAD * FLOAT_BYTES
    if quad_bytes > SHARED_BYTES:
        return
    for threads, most, rounds in product(
        (128, MOST_THREADS), (4, 8, 16) if walk.channels_adjacent else (1,), (1, 2, 4)
    ):
        most = max(most, threads // walk.runs)
        quads = evened(walk.quads, min(most, SHARED_BYTES // quad_bytes), QUAD)
        lanes = evened(walk.runs, threads // quads, 1 if walk.channels_adjacent else WARP)
        rounds = evened(ceil_div(walk.runs, lanes), rounds)
        yield ThreadGroup(quads, lanes, 1 if walk.channels_adjacent else lanes, rounds)


def _gradient_thread_groups(walk: Walk, machine: Machine) -> Iterator[tuple[ThreadGroup, int]]:
    thread_bytes = QUAD * walk.width * walk.segment_taps * FLOAT_BYTES
    most_threads = min(MOST_THREADS, SHARED_BYTES // thread_bytes - 1)
    for size, side in product((128, most_threads), (4, 8) if walk.channels_adjacent else (8, 16, WARP)):
        if walk.channels_adjacent:
            quads, adjacent = evened(walk.quads, side, QUAD), 1
        else:
            quads, adjacent = 1, min(side, walk.runs)
        parts = evened(walk.parts, size // (quads * adjacent))
        lanes = min(size // (quads * parts * adjacent), ceil_div(walk.runs, adjacent)) * adjacent
        threads = ThreadGroup(quads * parts, lanes, adjacent, 1)
        resident = (
            machine.resident_blocks(ceil_div(threads.size, WARP) * WARP, walk.registers) * machine.multiprocessors
        )
        for blocks in (0, resident // 2, resident, 2 * resident):
            shares = max(blocks // walk.column_blocks(threads, parts), 1)
            rounds = min(ceil_div(walk.runs, lanes * shares), MOST_GRADIENT_ROUNDS[walk.problem.dtype.bytes])
            yield threads._replace(rounds=rounds), parts


KERNEL = Kernel("depthwise", depthwise_plans, takes="layers of narrow groups, without pool, mask or second output")

"""Probes of the Hopper kernels that take their operands straight into registers."""

from __future__ import annotations

from functools import partial
from itertools import product

from vggkernels.bench.layers import PRECISIONS
from vggkernels.bench.measuring.trials import Trial
from vggkernels.bench.model.probes.pairs import Probe, Probes, case_of, trial_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import GROUP_CHANNELS, Math
from vggkernels.planner.registry import candidates
from vggkernels.planner.sm90.first_layer import FirstLayerPlan
from vggkernels.planner.sm90.matvec import MatvecPlan
from vggkernels.planner.sm90.stream import STREAM_ROWS, StreamPlan


def register_probes(card: Machine) -> Probes:
    for precision in ("fp16", "tf32"):
        yield from _matvec_probes(card.multiprocessors, precision)
    for precision in ("fp16", "tf32", "fp32"):
        yield from _stream_probes(card.multiprocessors, precision)
    yield "patch_ns", Probe(_first_layer(card, 2), _first_layer(card, 8))
    yield "first_layer_launch_ns", Probe(None, _first_layer(card, 1))


def _launch(precision: str, plan: StreamPlan | MatvecPlan, blocks: int, row_kib: float, row_blocks: int = 1) -> Trial:
    rows = row_blocks * STREAM_ROWS if isinstance(plan, StreamPlan) else 1
    inputs = int(row_kib * 1024 / PRECISIONS[precision].dtype.itemsize)
    return trial_of(case_of(rows, inputs, blocks // row_blocks * plan.outputs, precision=precision), plan)


def _longer(precision: str, plan: StreamPlan | MatvecPlan, blocks: int, row_kib: int = 4) -> Probe:
    return Probe(_launch(precision, plan, blocks, row_kib), _launch(precision, plan, blocks, 4 * row_kib))


def _stream_probes(everywhere: int, precision: str) -> Probes:
    stream, launch, longer = (
        partial(StreamPlan, Math[precision]),
        partial(_launch, precision),
        partial(_longer, precision),
    )
    for outputs in (8, 16, 32):
        yield "stream_launch_ns", Probe(None, launch(stream(outputs, 8), 2 * everywhere, 2))
        yield "stream_block_ns", Probe(*(launch(stream(outputs, 8), waves * everywhere, 0.5) for waves in (2, 8)))
        yield "stream_line_ns", longer(stream(outputs, 16), everywhere // 2)
        yield "stream_line_ns", longer(stream(outputs, 8), 2 * everywhere)
        yield "stream_trip_ns", longer(stream(outputs, 8), everywhere // 2)
    for outputs, warps in ((16, 8), (32, 16), (16, 16)):
        yield "stream_dram_share", longer(stream(outputs, warps), 32 // outputs * everywhere, 12)
    for outputs, quarters in product((8, 16), (9, 13)):
        yield "stream_trip_ns", longer(stream(outputs, 8), quarters * everywhere // 4, 6)
    for outputs, row_blocks in product((8, 16, 32), (2, 4)):
        shared = (launch(stream(outputs, 8), 2 * everywhere, row_kib, row_blocks) for row_kib in (3, 12))
        yield "stream_l2_share", Probe(*shared)
    for row_kib, warps in product((4, 16), (8, 16)):
        two, one = launch(stream(16, 8), 2 * everywhere, row_kib), launch(stream(32, warps), everywhere, row_kib)
        yield "lone_block_ns", Probe(two, one)


def _matvec_probes(everywhere: int, precision: str) -> Probes:
    launch, longer = partial(_launch, precision), partial(_longer, precision)
    for plan in (MatvecPlan(2, 4), MatvecPlan(4, 8)):
        yield "matvec_launch_ns", Probe(None, launch(plan, 4 * everywhere, 8))
        yield "matvec_trip_ns", longer(MatvecPlan(plan.outputs, 2), everywhere)
        yield "matvec_dram_share", longer(plan, 32 // plan.outputs * everywhere, 12)
    for outputs, warps in product((1, 2), (2, 8)):
        yield "matvec_issue_share", longer(MatvecPlan(outputs, warps), 16 // outputs * everywhere)
    for plan, halves in product((MatvecPlan(2, 8), MatvecPlan(4, 4), MatvecPlan(4, 8)), (9, 15)):
        yield "matvec_tail_share", Probe(*(launch(plan, count * everywhere // 2, 16) for count in (24, halves)))


def _first_layer(card: Machine, images: int) -> Trial:
    case = case_of(images, 3, GROUP_CHANNELS, 12 * 4, 16 * card.multiprocessors, precision="fp16")
    return trial_of(case, next(plan for plan in candidates(case.problem, card) if isinstance(plan, FirstLayerPlan)))

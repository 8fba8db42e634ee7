"""Probes of the study's kernels, the matrix products and the mma.sync kernel."""

from __future__ import annotations

from vggkernels.bench.measuring.trials import Trial
from vggkernels.bench.model.probes.pairs import Probe, Probes, case_of, trial_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import Math
from vggkernels.planner.sm80.mma import BLOCK_SHAPES, mma_plans
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.planner.study.product import ProductPlan


def fp32_probes(everywhere: int) -> Probes:
    def rows(outputs: int, block: int, *lengths: int) -> Probe:
        return Probe(*(trial_of(case_of(1, inputs, outputs), StudyLaunch(block=block)) for inputs in lengths))

    yield "fill_passes", rows(1024, 1024, 256, 512)
    yield "tag_passes", rows(1024, 1024, 264, 520)  # the rows begin in different banks
    yield "straggler_cycles", rows(32 * everywhere, 32, 512, 1024)

    def deeper(plan: ProductPlan, blocks: int) -> Probe:
        return Probe(*(trial_of(case_of(blocks, inputs, 16, 8, 8), plan) for inputs in (64, 256)))

    branching = ProductPlan(vectors=True, shared_weights=True, taps_inside=True)
    zeroed = ProductPlan(vectors=True, shared_weights=True, taps_inside=True, zero_line=True)
    yield "product_issue_cycles", deeper(branching, 4 * everywhere)
    yield "product_lone_cycles", deeper(zeroed, everywhere)
    yield (
        "product_miss_cycles",
        Probe(*(trial_of(case_of(batch, 2048, 16 * everywhere), branching) for batch in (1, 4))),
    )


def mma_probes(card: Machine) -> Probes:
    def launch(shape: int, blocks: int, chunks: int, precision: str = "fp16", layout: str = "NHWC") -> Trial:
        size = (
            chunks * Math[precision].chunk_channels,
            BLOCK_SHAPES[shape].channels,
            BLOCK_SHAPES[shape].pixels // 16,
            16,
        )
        case = case_of(blocks, *size, precision=precision, layout=layout)
        return trial_of(case, next(plan for plan in mma_plans(case.problem, card) if plan.shape == shape))

    def deeper(shape: int, blocks: int = 1, **kind: str) -> Probe:
        return Probe(launch(shape, blocks, 1, **kind), launch(shape, blocks, 4, **kind))

    medium, small, least = range(len(BLOCK_SHAPES))[-3:]
    everywhere = card.multiprocessors
    for shape in (0, medium):
        yield "mma_issue_cycles", deeper(shape, precision="tf32")
        yield "mma_issue_cycles", deeper(shape, everywhere)
        yield "mma_start_cycles", Probe(None, launch(shape, everywhere, 1))
    for shape in (small, least):
        yield "barrier_cycles", deeper(shape)
        yield "copying_l2_share", deeper(shape, 4 * everywhere)
    for shape in (0, medium, small):
        yield "half_gather_cycles", deeper(shape, everywhere, layout="NCHW")
        yield "float_gather_cycles", deeper(shape, everywhere, precision="tf32", layout="NCHW")

"""A synthetic launch of the tiled kernel, from the settings that a probe can vary."""

from __future__ import annotations

import random
from itertools import cycle, islice
from math import isqrt
from typing import NamedTuple

from vggkernels.bench.layers import Case
from vggkernels.bench.measuring.trials import Trial
from vggkernels.bench.model.probes.pairs import case_of, trial_of
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import GROUP_CHANNELS, OCTET, ROW_BYTES, Math, Pixels
from vggkernels.planner.sm90.tiled.loading import FEW_WARPS, Loader, loadings
from vggkernels.planner.sm90.tiled.plan import Schedule
from vggkernels.planner.sm90.tiled.search import COLUMNS, RANKS, plans_of_loading


class Settings(NamedTuple):
    busy: float  # the share of the multiprocessors that get a block
    jobs: int  # of each block
    chunks: int  # likewise
    columns: int
    schedule: Schedule
    precision: str
    style: str
    width: int  # of a flat tile
    groups: int  # blocks that share a tile and differ in their output channels
    variant: int  # among plans that differ only in their buffers
    ranks: int = 1
    layout: str = "NHWC"
    loader: Loader = Loader.tma
    warps: int = FEW_WARPS
    margin: int = 0  # columns that an image lacks
    lacking_bytes: int = 0  # of the last chunk
    lacking_outputs: int = 0  # of the last group
    stages: int = 0  # of weights, if not as many as fit
    linear: bool = False  # a linear layer of `columns` rows, in place of a 3×3 filter


def background(chance: random.Random) -> Settings:
    """Values for what a probe does not vary itself."""
    jobs = chance.choice((1, 1, 1, 1, 2, 3, 5, 8))
    return Settings(
        busy=chance.uniform(0.9 if jobs > 1 else 0.3, 1),
        jobs=jobs,
        chunks=chance.randint(2, 6),
        columns=chance.choice(COLUMNS[FEW_WARPS] if jobs == 1 else COLUMNS[FEW_WARPS][3:]),
        schedule=chance.choice((Schedule.ping_pong, *Schedule)),
        precision=chance.choice(("fp16", "bf16", "tf32", "fp32")),
        style=chance.choice(("wide", "tall", "flat", "flat")),
        width=chance.randint(6, 40),
        groups=chance.choice((1, 2, 2, 3, 4, 6, 11)),
        variant=chance.randrange(4),
        ranks=chance.choice((1,) * 4 + (2,) + RANKS) if jobs == 1 else 1,
        layout=chance.choice(("NHWC", "NCHW")),
        lacking_bytes=chance.choice((0, 0, 0, 32, 64, 96)),
        lacking_outputs=chance.choice((0, 0, 8, 32)),
    )


def trial_with(settings: Settings, card: Machine) -> Trial | None:
    """None where the kernel cannot run with these settings."""
    case = _case(settings, card)
    wanted = (settings.columns, settings.schedule, settings.ranks, "flat" if settings.linear else settings.style)
    fitting = (
        plan
        for loading in loadings(case.problem)
        if (loading.loader, loading.input_warps) == (settings.loader, settings.warps)
        for plan in plans_of_loading(case.problem, card, loading)
        if (plan.tiling.columns, plan.schedule, plan.ranks, plan.tiling.style) == wanted
        and plan.shared.weights.slots >= settings.stages
    )
    if (plan := next(islice(cycle(fitting), settings.variant, None), None)) is None:
        return None
    return trial_of(case, plan.with_stages(settings.stages) if settings.stages else plan)


def _case(settings: Settings, card: Machine) -> Case:
    """Each job of each set of blocks gets a whole tile."""
    math = Math[settings.precision]
    inputs = settings.ranks * settings.chunks * math.chunk_channels
    inputs -= settings.lacking_bytes * math.chunk_channels // ROW_BYTES
    blocks = int(min(settings.busy * card.multiprocessors, card.concurrent_blocks(settings.ranks))) // settings.ranks
    groups = max(1, blocks if settings.linear else min(settings.groups, blocks))
    outputs = (
        groups * GROUP_CHANNELS * (2 if settings.schedule is Schedule.cooperative_channels else 1)
        - settings.lacking_outputs
    )
    if settings.linear:
        return case_of(settings.columns, inputs, outputs, precision=settings.precision)
    images, height, width = _images(settings, max(1, blocks // groups))
    kind = {"precision": settings.precision, "layout": settings.layout}
    return case_of(settings.jobs * images, inputs, outputs, height, width - settings.margin, **kind)


def _images(settings: Settings, tiles: int) -> Pixels:
    """Flat tiles are a small image each. Any others make up one large image."""
    halves = 2 if settings.schedule is Schedule.cooperative_pixels else 1
    if settings.style == "flat":
        width = min(settings.width, settings.columns)
        return Pixels(tiles, halves * ((settings.columns - width) // (width + 2) + 1), width)
    across = max(side for side in range(1, isqrt(tiles) + 1) if tiles % side == 0)
    along = settings.columns // OCTET
    height, width = (along, halves * OCTET) if settings.style == "tall" else (halves * OCTET, along)
    return Pixels(1, tiles // across * height, across * width)

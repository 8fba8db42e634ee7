"""Probes for each of the kernels' costs. A probe is two synthetic launches that differ in how often they pay it.

Their sizes are whole tiles for one multiprocessor or for all, so that nothing else differs. Where a cost is that of
the launch itself, one launch with next to no work is enough.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import chain, product
from math import isqrt
from typing import Any, NamedTuple

from vggkernels.planning.candidates import candidates
from vggkernels.planning.machine import Machine
from vggkernels.planning.mma import mma_plans
from vggkernels.planning.plans import (
    BLOCK_SHAPES,
    GROUP_CHANNELS,
    FirstLayerPlan,
    Loader,
    Math,
    MatvecPlan,
    ProductPlan,
    StreamPlan,
    Teaming,
    TiledPlan,
)
from vggkernels.planning.study import StudyLaunch
from vggkernels.planning.tiled import tiled_plans, with_stages
from vggkernels.planning.tiles import OCTET
from vggkernels.study.layers import Case, Layer, cases
from vggkernels.study.modelling import Kernel
from vggkernels.study.trials import Trial


class Probe(NamedTuple):
    short: Trial | None
    long: Trial


Probes = Iterator[tuple[str, Probe]]


def probes(card: Machine) -> dict[str, list[Probe]]:
    """By the name of the cost, for the kernels that the card runs."""
    kinds = [_fp32_probes(card.multiprocessors)]
    kinds += [_mma_probes(card)] * (card.capability >= 80)
    kinds += [_tiled_probes(card), _register_probes(card)] * card.hopper
    found: dict[str, list[Probe]] = {}
    for cost, probe in chain(*kinds):
        found.setdefault(cost, []).append(probe)
    return found


def launches(pairs: Mapping[str, list[Probe]]) -> list[Trial]:
    return list(dict.fromkeys(trial for probe in chain(*pairs.values()) for trial in probe if trial))


def _case(batch: int, inputs: int, outputs: int, *image: int, precision: str = "fp32", layout: str = "NHWC") -> Case:
    layer = Layer.vgg("probe", inputs, outputs, *image) if image else Layer("probe", inputs, outputs)
    return cases(layer, batch, [precision], [layout])[0]


def _trial(case: Case, kernel: Kernel) -> Trial:
    return Trial(case, "probe", kernel)


def _fp32_probes(everywhere: int) -> Probes:
    def rows(outputs: int, block: int, *lengths: int) -> Probe:
        return Probe(*(_trial(_case(1, inputs, outputs), StudyLaunch(block=block)) for inputs in lengths))

    yield "fill_passes", rows(1024, 1024, 256, 512)
    yield "tag_passes", rows(1024, 1024, 264, 520)  # the rows begin in different banks
    yield "straggler_cycles", rows(32 * everywhere, 32, 512, 1024)

    def deeper(plan: ProductPlan, blocks: int) -> Probe:
        return Probe(*(_trial(_case(blocks, inputs, 16, 8, 8), plan) for inputs in (64, 256)))

    branching = ProductPlan(vectors=True, shared_weights=True, taps_inside=True)
    zeroed = ProductPlan(vectors=True, shared_weights=True, taps_inside=True, zero_line=True)
    yield "product_issue_cycles", deeper(branching, 4 * everywhere)
    yield "product_lone_cycles", deeper(zeroed, everywhere)
    yield "product_miss_cycles", Probe(*(_trial(_case(batch, 2048, 16 * everywhere), branching) for batch in (1, 4)))


def _mma_probes(card: Machine) -> Probes:
    def launch(shape: int, blocks: int, chunks: int, precision: str = "fp16", layout: str = "NHWC") -> Trial:
        size = (
            chunks * Math[precision].chunk_channels,
            BLOCK_SHAPES[shape].channels,
            BLOCK_SHAPES[shape].pixels // 16,
            16,
        )
        case = _case(blocks, *size, precision=precision, layout=layout)
        return _trial(case, next(plan for plan in mma_plans(case.problem, card) if plan.shape == shape))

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


class _Tiled(NamedTuple):
    """A launch of the tiled kernel, whose images have one tile for each of `blocks` blocks or clusters."""

    blocks: int = 1
    jobs: int = 1
    chunks: int = 2
    columns: int = 128
    teaming: Teaming = Teaming.alternate
    precision: str = "fp16"
    layout: str = "NHWC"
    loader: Loader = Loader.tma
    warps: int = 3
    ranks: int = 1
    style: str = "wide"
    groups: int = 1  # of output channels
    margin: int = 0  # columns that an image lacks
    stages: int = 0  # of weights, if not as many as fit


@cache
def _plans(case: Case, card: Machine) -> list[TiledPlan]:
    return list(tiled_plans(case.problem, card))


def _tiled(card: Machine, launch: _Tiled) -> Trial:
    across = max(side for side in range(1, isqrt(launch.blocks) + 1) if launch.blocks % side == 0)
    tile = (launch.columns // OCTET, OCTET) if launch.style == "tall" else (OCTET, launch.columns // OCTET)
    inputs = launch.chunks * Math[launch.precision].chunk_channels
    outputs = launch.groups * GROUP_CHANNELS * (2 if launch.teaming is Teaming.channels else 1)
    image = (launch.blocks // across * tile[0], across * tile[1] - launch.margin)
    case = _case(launch.jobs, inputs, outputs, *image, precision=launch.precision, layout=launch.layout)
    wanted = (launch.columns, launch.teaming, launch.loader, launch.warps, launch.ranks)
    fitting = [
        plan
        for plan in _plans(case, card)
        if (plan.tiling.columns, plan.teaming, plan.feed.loader, plan.feed.input_warps, plan.ranks) == wanted
        and plan.tiling.style == launch.style
    ]
    return _trial(case, with_stages(fitting[0], launch.stages) if launch.stages else fitting[0])


def _tiled_probes(card: Machine) -> Probes:
    def vary(base: _Tiled, **values: tuple[Any, Any]) -> Probe:
        return Probe(*(_tiled(card, base._replace(**{name: pair[i] for name, pair in values.items()})) for i in (0, 1)))

    deeper = partial(vary, chunks=(2, 6))
    one, every = _Tiled(), _Tiled(blocks=card.multiprocessors)
    teamed, many = one._replace(teaming=Teaming.channels), every._replace(jobs=4)
    teamings, unfolded = (Teaming.alternate, Teaming.channels), one._replace(loader=Loader.im2col, style="run")
    yield "tap_ns", deeper(one._replace(columns=32))
    yield "tap_ns", deeper(one)
    yield "port_row_ns", deeper(teamed._replace(columns=32))
    yield "shared_row_ns", deeper(teamed)
    for teaming in teamings:
        yield "column_ns", deeper(one._replace(columns=256, teaming=teaming))
        yield "busy_column_ns", deeper(many._replace(columns=256, teaming=teaming))
        yield "flush_ns", vary(every._replace(layout="NCHW", chunks=6, teaming=teaming), precision=("tf32", "fp32"))
        yield "crowded_row_ns", vary(many._replace(columns=256, chunks=4, teaming=teaming), style=("wide", "dense"))
        yield "unfolded_tap_ns", deeper(unfolded._replace(columns=32, teaming=teaming))
        yield "crowded_row_ns", deeper(unfolded._replace(blocks=every.blocks, columns=256, teaming=teaming))
        yield "crowded_row_ns", deeper(unfolded._replace(blocks=16, groups=8, columns=160, teaming=teaming))
        for columns in (128, 224):
            yield "queue_ns", vary(many._replace(columns=columns, chunks=4, teaming=teaming), stages=(5, 3))

    for columns in (64, 128, 256):
        least = one._replace(blocks=card.multiprocessors // 2 - 2, columns=columns)
        yield "tiled_launch_ns", Probe(None, _tiled(card, least))
        yield "crowding_ns", vary(least, blocks=(least.blocks, card.multiprocessors))
        yield "epilogue_ns", vary(least._replace(chunks=1), teaming=teamings)
        yield "handoff_ns", vary(every._replace(teaming=Teaming.channels, chunks=4, columns=columns), jobs=(2, 6))
        yield "epilogue_share", vary(every._replace(chunks=4, columns=columns), jobs=(2, 6))
    yield (
        "unfolding_ns",
        vary(
            one._replace(blocks=16, columns=192, chunks=1, teaming=Teaming.channels),
            loader=(Loader.tma, Loader.im2col),
            style=("wide", "run"),
        ),
    )
    for precision in ("fp16", "tf32"):
        for blocks in (32, card.multiprocessors):
            yield "pack_launch_ns", vary(one._replace(blocks=blocks, precision=precision), layout=("NHWC", "NCHW"))
        yield "pack_row_ns", deeper(every._replace(precision=precision, layout="NCHW"))
        yield "pack_row_ns", vary(one._replace(precision=precision, layout="NCHW", chunks=4), groups=(16, 48))

    clusters = one._replace(blocks=16, chunks=8, ranks=4)
    for ranks in (2, 4, 6):
        yield "rank_ns", vary(clusters._replace(columns=32), ranks=(1, ranks))
        yield "remote_row_ns", vary(clusters._replace(ranks=ranks), columns=(32, 192))
        yield "teamed_share", vary(clusters._replace(ranks=ranks, columns=192), teaming=teamings)
    for teaming, ranks in product(teamings, (2, 3)):
        crowd = clusters._replace(blocks=12, groups=3, ranks=ranks, teaming=teaming, layout="NCHW", chunks=6)
        yield "remote_plane_ns", vary(crowd, columns=(56, 192))
        yield "remote_row_ns", vary(crowd._replace(layout="NHWC"), columns=(56, 192))
    planes = every._replace(layout="NCHW", precision="tf32", style="tall")
    for precision in ("fp16", "tf32"):
        yield "batch_ns", vary(planes._replace(blocks=16, precision=precision), columns=(64, 256))
        yield "remote_plane_ns", vary(planes._replace(blocks=48, chunks=6, precision=precision), ranks=(1, 2))
    yield "epilogue_share", vary(planes, jobs=(1, 3))
    for teaming, precision in product(teamings, ("fp16", "tf32")):
        yield (
            "ragged_piece_ns",
            vary(
                planes._replace(jobs=2, chunks=4, teaming=teaming, precision=precision, loader=Loader.planes, warps=7),
                margin=(0, 1),
            ),
        )
    for loader, warps in ((Loader.transpose, 3), (Loader.planes, 7)):
        shallow = every._replace(jobs=16, chunks=1, layout="NCHW", precision="tf32", loader=loader, warps=warps)
        yield "run_bytes", vary(shallow, columns=(64, 128))

    loaded = one._replace(blocks=32, layout="NCHW", loader=Loader.planes)
    for warps in (3, 7):
        for cost, precision in (("trip_ns", "tf32"), ("element_ns", "fp16"), ("splitting_ns", "fp32")):
            yield cost, deeper(loaded._replace(precision=precision, warps=warps))
    for precision, warps in product(("fp16", "tf32"), (3, 7)):
        crowded = many._replace(layout="NCHW", loader=Loader.planes, precision=precision, warps=warps, columns=192)
        yield "fresh_line_ns", deeper(crowded)
        yield "converting_share", deeper(crowded._replace(teaming=Teaming.channels))
    for cost, precision in (("half_squares_ns", "fp16"), ("float_squares_ns", "tf32"), ("split_squares_ns", "fp32")):
        for teaming in teamings:
            yield (
                cost,
                deeper(many._replace(layout="NCHW", loader=Loader.transpose, precision=precision, teaming=teaming)),
            )

    def streamed(inputs: int, groups: int, ranks: int) -> Trial:
        case = _case(32, inputs, GROUP_CHANNELS * groups, precision="fp16")
        return _trial(
            case, next(plan for plan in _plans(case, card) if (plan.teaming, plan.ranks) == (Teaming.alternate, ranks))
        )

    for groups, ranks in ((card.multiprocessors, 1), (card.multiprocessors // 2, 1), (card.multiprocessors // 2, 2)):
        yield "tiled_dram_share", Probe(streamed(2048, groups, ranks), streamed(8192, groups, ranks))


def _register_probes(card: Machine) -> Probes:
    def launch(plan: StreamPlan | MatvecPlan, blocks: int, inputs: int) -> Trial:
        return _trial(
            _case(16 if isinstance(plan, StreamPlan) else 1, inputs, blocks * plan.outputs, precision="fp16"), plan
        )

    def longer(plan: StreamPlan | MatvecPlan, blocks: int, inputs: int = 2048) -> Probe:
        return Probe(launch(plan, blocks, inputs), launch(plan, blocks, 4 * inputs))

    stream, everywhere = partial(StreamPlan, Math.fp16), card.multiprocessors
    for outputs in (8, 16, 32):
        yield "stream_launch_ns", Probe(None, launch(stream(outputs, 8), 2 * everywhere, 1024))
        yield "stream_block_ns", Probe(*(launch(stream(outputs, 8), waves * everywhere, 256) for waves in (2, 8)))
        yield "stream_line_ns", longer(stream(outputs, 16), everywhere // 2)
        yield "stream_line_ns", longer(stream(outputs, 8), 2 * everywhere)
        yield "stream_trip_ns", longer(stream(outputs, 8), everywhere // 2)
    for outputs, warps in ((16, 8), (32, 16), (16, 16)):
        yield "stream_dram_share", longer(stream(outputs, warps), 32 // outputs * everywhere, 6144)
    for inputs, warps in product((2048, 8192), (8, 16)):
        yield (
            "lone_block_ns",
            Probe(launch(stream(16, 8), 2 * everywhere, inputs), launch(stream(32, warps), everywhere, inputs)),
        )
    for plan in (MatvecPlan(2, 4), MatvecPlan(4, 8)):
        yield "matvec_launch_ns", Probe(None, launch(plan, 4 * everywhere, 4096))
        yield "matvec_trip_ns", longer(MatvecPlan(plan.outputs, 2), everywhere)
        yield "matvec_dram_share", longer(plan, 32 // plan.outputs * everywhere, 6144)
    for outputs, warps in product((1, 2), (2, 8)):
        yield "matvec_issue_share", longer(MatvecPlan(outputs, warps), 16 // outputs * everywhere)

    def first_layer(images: int) -> Trial:
        case = _case(images, 3, GROUP_CHANNELS, 12 * 4, 16 * everywhere, precision="fp16")
        return _trial(case, next(plan for plan in candidates(case.problem, card) if isinstance(plan, FirstLayerPlan)))

    yield "patch_ns", Probe(first_layer(2), first_layer(8))
    yield "first_layer_launch_ns", Probe(None, first_layer(1))

"""What each step of the ladder teaches: what it changes, what that gained, and the counter that shows why."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from vggkernels.bench.outputs import text
from vggkernels.bench.records import Measurement
from vggkernels.study import steps
from vggkernels.study.counters import Counters
from vggkernels.study.ladder import foundations, measured_ladders
from vggkernels.study.report.evidence import CONVS, Evidence, NotMeasured


class Gauge(NamedTuple):
    """A counter, and how to show it, given the call's counters and its time in the ladder."""

    name: str
    show: Callable[[Counters, Measurement], str]


def _counted(count: float | None) -> float:
    if count is None:
        raise NotMeasured("Not measured: the counters lack instructions and L1's passes, so run `perf/counters.py`.")
    return count


def _millions(count: float | None) -> str:
    return f"{text.rate(_counted(count) / 1e6)} million"


SMS = Gauge("Multiprocessors in use", lambda counted, _: f"{counted.multiprocessors:.0f}")
PASSES = Gauge("Passes through L1", lambda counted, _: _millions(counted.l1_passes))
INSTRUCTIONS = Gauge("Warp instructions", lambda counted, _: _millions(counted.instructions))
ISSUE_RATE = Gauge(
    "Instructions per multiprocessor and cycle",
    lambda counted, _: f"{_counted(counted.instructions) / counted.cycles:.2f}",
)
L1_BYTES = Gauge("Global bytes through L1", lambda counted, _: text.size(counted.l1_bytes))
L2_BYTES = Gauge("Bytes through L2", lambda counted, _: text.size(counted.l2_bytes))
TENSOR_USE = Gauge("The tensor cores' busy share", lambda counted, row: f"{counted.tensor_share(row):.0%}")


class Lesson(NamedTuple):
    gauge: Gauge
    batch: int  # at which its figures are shown
    idea: str


LESSONS = {
    steps.STUDY: Lesson(
        SMS, 1, "Each thread works alone, in blocks of 1,024, and loads two values for each multiply-add."
    ),
    steps.FULL_GRID: Lesson(
        SMS,
        1,
        "A block runs on one multiprocessor, so a few large blocks leave the others idle. The kernel stays as it is, "
        "and its blocks shrink until each multiprocessor has three.",
    ),
    steps.COALESCED: Lesson(
        PASSES,
        1,
        "L1 serves a warp's load in passes, and words in the same bank need a pass each. Eight lanes now divide the "
        "input channels of one output, read one cache line together, and add up their sums at the end. "
        "The layer has become a sum of matrix products, one for each tap.",
    ),
    steps.REGISTER_TILES: Lesson(
        INSTRUCTIONS,
        1,
        "A thread now sums for 4 pixels by 8 channels, so it uses each input eight times and each weight four times. "
        "It loads 12 values for 32 multiply-adds, where it loaded 64, and they all share its address arithmetic.",
    ),
    steps.VECTORS: Lesson(
        L1_BYTES, 1, "One 16-byte load replaces four loads of a word, each of which touched the whole line."
    ),
    steps.SHARED_WEIGHTS: Lesson(
        L1_BYTES,
        1,
        "A block copies its weights into shared memory once, and all its warps read them there, at constant offsets. "
        "The price is two barriers for each copy.",
    ),
    steps.TAPS_INSIDE: Lesson(
        L2_BYTES,
        1,
        "The taps of a filter read nearly the same pixels. With taps as the inner loop they do so one after another, "
        "while L1 still holds them. That matters only where all the channels of those pixels would not fit.",
    ),
    steps.ZERO_LINE: Lesson(
        ISSUE_RATE,
        1,
        "Behind a bounds branch, each pixel's load waits for the products of the pixel before it. A read outside the "
        "image now goes to a line of zeros, so the four loads start together and their latencies overlap.",
    ),
    steps.WINOGRAD: Lesson(
        INSTRUCTIONS,
        16,
        "This is a side step, on which nothing later builds. Sums and differences of a 4×4 patch and of the filter "
        "give 2×2 outputs from 16 products in place of 36, with a load and an address for 16 pixels in place of 36. "
        "The lanes, tiles, staging and zeros are those of the step before, and all three transforms are timed. "
        "A thread needs four times the accumulators, which halves the occupancy.",
    ),
    steps.MMA_SYNC: Lesson(
        INSTRUCTIONS,
        16,
        "One TF32 instruction does 1,024 multiply-adds for a warp, where an fp32 one does 32. This is the kernel that "
        "we run on older cards, so it also brings a patch in shared memory and asynchronous copies.",
    ),
    steps.HALVES: Lesson(
        L2_BYTES, 16, "The same kernel in fp16 moves half the bytes, and each instruction sums twice as deep."
    ),
    steps.SHORT_KERNEL: Lesson(
        TENSOR_USE,
        16,
        "The ladder steps back here, so that each of Hopper's features can be added alone. One block on each "
        "multiprocessor takes jobs of 16×16 pixels by 64 channels. For each tap its threads copy both operands into "
        "shared memory, wait, and multiply with mma.sync. Nothing overlaps.",
    ),
    steps.WGMMA: Lesson(
        PASSES,
        16,
        "mma.sync takes its operands from registers, so every warp first loads them from shared memory. "
        "Four warps issue one wgmma together, and it reads shared memory itself, once for all of them.",
    ),
    steps.TMA: Lesson(
        INSTRUCTIONS,
        16,
        "One thread names a box of the tensor, and the copy engine works out the addresses, the swizzle and the zeros "
        "of the padding. A barrier counts the bytes as they land. The block still waits for each load, so the gain "
        "comes only with the next step.",
    ),
    steps.PIPELINE: Lesson(
        TENSOR_USE,
        16,
        "A warp of its own now requests the loads, several slots ahead and from one job into the next. Each slot has "
        "a barrier that says it is full and one that says it is free, so loading and multiplying overlap.",
    ),
    steps.PATCH: Lesson(
        L2_BYTES,
        16,
        "The nine taps load nearly the same 16×16 pixels. One 18×18 patch holds them all, and a tap becomes an offset "
        "in wgmma's descriptor. A chunk of channels then takes 324 rows of input in place of 2,304.",
    ),
    steps.EPILOGUE: Lesson(
        TENSOR_USE,
        16,
        "So far the threads copy each finished tile from shared memory to the output, while the tensor cores wait. "
        "Now TMA does that during the next job. It can help only a block that has a next job.",
    ),
    steps.LAUNCH: Lesson(
        TENSOR_USE,
        1,
        "The kernel is the same, but it is launched while the one before it still runs, and waits for that one just "
        "before its first load. The tensor cores' busy time stays, and the idle time between kernels shrinks.",
    ),
    steps.TUNED: Lesson(
        SMS,
        1,
        "This is what `vk.conv2d` and `vk.linear` run. A model picks the tile's shape for each layer, splits the sum "
        "over a cluster where jobs are few, keeps small filters in shared memory, and lets one warpgroup multiply "
        "during the other's epilogue. Linear layers of few rows get kernels that only stream their weights.",
    ),
}


def _source_link(step: str) -> str:
    """As seen from the report's folder."""
    path, name = steps.SOURCES[step]
    return f"[{path.removeprefix('csrc/')}](../{path})" + f", `{name}`" * bool(name)


def _figures(evidence: Evidence, layer: str, step: str) -> str:
    gauge, batch, _ = LESSONS[step]

    def reading(row: Measurement) -> str:
        return gauge.show(evidence.counters("ladder", row), row)

    after = evidence.rung(layer, step, batch)
    foundation = foundations(measured_ladders(evidence.trials("ladder"))[layer, batch])[step]
    if not foundation:
        return f"{layer} {reading(after)}"
    before = evidence.rung(layer, foundation.step, batch)
    gain = text.ratio(before.time.median_us / after.time.median_us)
    return f"{layer} {reading(before)} → {reading(after)}, for a gain of **{gain}**"


def lessons(evidence: Evidence) -> str:
    items = []
    for step, (gauge, batch, idea) in LESSONS.items():
        try:
            shown = "; ".join(_figures(evidence, layer, step) for layer in CONVS)
            figures = f"{gauge.name} at batch {batch}: {shown}."
        except NotMeasured as missing:
            figures = str(missing)
        items.append(f"- **{step}** ({_source_link(step)}). {idea}\n\n  {figures}")
    return "\n\n".join(items)

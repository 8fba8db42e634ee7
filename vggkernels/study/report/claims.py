"""The claims that the report tests. Each verdict follows from the measurements by the rule in its function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from statistics import geometric_mean

from vggkernels.bench.layers import LAYERS, channels_last
from vggkernels.bench.measuring.trials import VENDOR
from vggkernels.bench.model import predictions
from vggkernels.bench.outputs import text
from vggkernels.planner.machine import TITAN_V
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.study.published import MODELLED_INTENSITY, published_by
from vggkernels.study.report.evidence import CONVS, Evidence, NotMeasured, median_error
from vggkernels.study.steps import (
    FULL_GRID,
    REGISTER_TILES,
    SHARED_WEIGHTS,
    STUDY,
    TAPS_INSIDE,
    VECTORS,
    WINOGRAD,
    ZERO_LINE,
)

Verdict = tuple[str, str]  # and its reason
NOISE = 1.03  # a smaller gain counts as none


def _judged(*tests: bool) -> str:
    return "Holds" if all(tests) else "Holds in part" if any(tests) else "Does not hold"


def _span(values: Iterable[float], show: Callable[[float], str] = text.ratio) -> str:
    ordered = sorted(values)
    return f"{show(ordered[0])} to {show(ordered[-1])}"


def _gains(
    evidence: Evidence, before: str, after: str, layers: Iterable[str], batches: Iterable[int] = (1, 16)
) -> list[float]:
    return [
        evidence.rung(layer, before, batch).time.median_us / evidence.rung(layer, after, batch).time.median_us
        for layer in layers
        for batch in batches
    ]


def _bandwidth(evidence: Evidence) -> Verdict:
    ceilings = evidence.comparison().ceilings
    assert ceilings
    rungs = [evidence.rung(layer, STUDY) for layer in LAYERS]
    shares = [
        evidence.counters("ladder", rung).dram_bytes / rung.time.median_us / 1e3 / ceilings.copy_gbs for rung in rungs
    ]
    reason = f"They use {_span(shares, '{:.3%}'.format)} of DRAM's bandwidth."
    return _judged(*(share > 0.5 for share in shares)), reason


def _reuse(evidence: Evidence) -> Verdict:
    rows = [evidence.rung(layer, STUDY) for layer in CONVS]
    counted = [evidence.counters("ladder", row) for row in rows]
    dram = [row.flop / each.dram_read for row, each in zip(rows, counted, strict=True)]
    l2 = [row.flop / each.l2_bytes for row, each in zip(rows, counted, strict=True)]
    quoted = [row.intensity or 0 for row in published_by("study") if row.layer in CONVS]
    reason = (
        f"The published figures give Conv2 {text.rate(quoted[1])} FLOP per byte read from DRAM, and Conv1 "
        f"{text.rate(quoted[0])}. Here they do {text.rate(dram[1])} and {text.rate(dram[0])}; per byte at L2, "
        f"{text.rate(l2[1])} and {text.rate(l2[0])}."
    )
    return _judged(*(conv2 > 2 * conv1 for conv1, conv2 in (quoted, dram, l2))), reason


def _idle(evidence: Evidence) -> Verdict:
    gains = _gains(evidence, STUDY, FULL_GRID, LAYERS, [1])
    named = ", ".join(f"{text.ratio(gain)} on {layer}" for layer, gain in zip(LAYERS, gains, strict=True))
    return _judged(*(gain > NOISE for gain in gains)), f"At batch 1, a grid that fills the chip gains {named}."


def _gap(evidence: Evidence) -> Verdict:
    gaps = _gains(evidence, STUDY, VENDOR, LAYERS, [1])
    closed = _gains(evidence, STUDY, VECTORS, LAYERS, [1])
    reason = (
        f"In fp32 they trail by {_span(gaps)}. With neither shared memory nor tensor cores, "
        f"the ladder gains {_span(closed)}."
    )
    unexplained = all(gain**2 < gap for gain, gap in zip(closed, gaps, strict=True))
    return _judged(min(gaps) * NOISE > 100, unexplained), reason


def _winograd(evidence: Evidence) -> Verdict:
    """It explains a gap if it gains more than all other causes together."""
    gaps, gains = _gains(evidence, STUDY, VENDOR, CONVS), _gains(evidence, ZERO_LINE, WINOGRAD, CONVS)
    direct, fast, vendor = (
        [evidence.rung(layer, step, batch) for layer in CONVS for batch in (1, 16)]
        for step in (ZERO_LINE, WINOGRAD, VENDOR)
    )
    direct_error, error = (text.error(max(row.error.norm or 0 for row in rows)) for rows in (direct, fast))
    chosen = sum("winograd" in " ".join(evidence.counters("ladder", row).kernels).lower() for row in vendor)
    reason = (
        f"F(2×2, 3×3) runs at {_span(gains)} the speed of the best direct step in fp32, of a gap of {_span(gaps)}. "
        f"Its error is at most {error}, and the direct step's {direct_error}. On this card, cuDNN's own search chose "
        f"a Winograd kernel in {chosen} of these {len(vendor)} cases."
    )
    return _judged(*(gain**2 > gap for gain, gap in zip(gains, gaps, strict=True))), reason


def _intensity(evidence: Evidence) -> Verdict:
    parts = []
    for (layer, level), quoted in MODELLED_INTENSITY.items():
        case = channels_last(LAYERS[layer], 1)
        best = next(row for row in predictions.study_rows(case, StudyLaunch(), TITAN_V) if row.role.endswith(level))
        behind = best.levels["L2" if level == "L1" else "DRAM"]
        parts.append(f"{text.rate(case.flop / behind.traffic)} for {layer} behind {level} (quoted: {quoted})")
    error = median_error([point for point in evidence.dram_reads() if point[0].step == "study"])
    reason = (
        f"Such a model gives the DRAM reads of the study's kernels with a median error of {error:.0%}. The figures "
        f"cannot be checked without their tiles: on the Titan V, its fastest fitting tiles give {' and '.join(parts)}."
    )
    return _judged(error <= 0.1, False), reason


def _one_product(evidence: Evidence) -> Verdict:
    rows = [row for suite in ("ladder", "sweep") for row in evidence.trials(suite).of("trial")]
    rows = [row for row in rows if row.kernel.startswith("mma.sync")]
    layers = len({row.layer for row in rows})
    reason = f"One mma.sync kernel ran {layers} layers, linear and 1×1 to 7×7, on the operands as they lay in memory."
    return _judged(*(row.passed and "packed" not in row.kernel for row in rows)), reason


def _loop_order(evidence: Evidence) -> Verdict:
    order = _gains(evidence, SHARED_WEIGHTS, TAPS_INSIDE, CONVS)
    vectors, zeros = _gains(evidence, REGISTER_TILES, VECTORS, CONVS), _gains(evidence, TAPS_INSIDE, ZERO_LINE, CONVS)
    tuning = [a * b for a, b in zip(vectors, zeros, strict=True)]
    reason = f"Loop order gains {_span(order)}; vector loads and the line of zeros together gain {_span(tuning)}."
    return _judged(*(a > b for a, b in zip(order, tuning, strict=True))), reason


def _vectors_and_staging(evidence: Evidence) -> Verdict:
    both = _gains(evidence, REGISTER_TILES, SHARED_WEIGHTS, LAYERS)
    before = _gains(evidence, FULL_GRID, REGISTER_TILES, LAYERS)
    reason = (
        f"Together they gain {text.ratio(geometric_mean(both))} in the geometric mean, after matrix products with "
        f"coalesced loads and register tiles have gained {text.ratio(geometric_mean(before))}."
    )
    return _judged(geometric_mean(both) > NOISE, geometric_mean(both) > geometric_mean(before)), reason


def _zero_line(evidence: Evidence) -> Verdict:
    gains = _gains(evidence, TAPS_INSIDE, ZERO_LINE, CONVS)
    return _judged(*(gain > NOISE for gain in gains)), f"The line of zeros gains {_span(gains)}."


def _filter_and_stride(evidence: Evidence) -> Verdict:
    reuse = {
        (row.shape.filter[0], row.shape.stride[0]): row.flop / evidence.counters("sweep", row).dram_read
        for row in evidence.trials("sweep").of("trial")
        if row.shape
    }
    by_filter, by_stride = [reuse[taps, 1] for taps in (1, 3, 5, 7)], [reuse[3, stride] for stride in (1, 2, 3)]
    reason = (
        f"FLOP per byte read from DRAM: {', '.join(map(text.rate, by_filter))} for filters of 1, 3, 5 and 7; "
        f"{', '.join(map(text.rate, by_stride))} for a 3×3 filter at strides 1, 2 and 3."
    )
    return _judged(by_filter == sorted(by_filter), by_stride == sorted(by_stride, reverse=True)), reason


CLAIMS: dict[str, Callable[[Evidence], Verdict]] = {
    "Memory bandwidth limits all four kernels": _bandwidth,
    "Conv2's threads, spread over channels, reuse far more than Conv1's, spread over pixels": _reuse,
    "Large blocks leave multiprocessors idle": _idle,
    "The kernels trail cuDNN by hundreds of times, for want of shared memory and tensor cores": _gap,
    "cuDNN owes its lead on convolutions to Winograd's algorithm": _winograd,
    "Tile sizes give the intensity at each cache level": _intensity,
    "In NHWC, one matrix product serves linear layers and every filter": _one_product,
    "Loop order matters more than tuning instructions": _loop_order,
    "The speed comes from vector loads and from weights in shared memory": _vectors_and_staging,
    "Reading a line of zeros beats a bounds branch": _zero_line,
    "Input reuse grows with the filter and falls with the stride": _filter_and_stride,
}


def verdicts(evidence: Evidence) -> str:
    lines = []
    for number, (claim, judge) in enumerate(CLAIMS.items(), start=1):
        try:
            verdict, reason = judge(evidence)
            lines.append(f"{number}. {claim}. **{verdict}.** {reason}")
        except NotMeasured as missing:
            lines.append(f"{number}. {claim}. {missing}")
    return "\n".join(lines)

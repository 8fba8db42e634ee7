"""The two rooflines and the speed-up chart."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from vggkernels.bench.errors import StudyError
from vggkernels.bench.records import Ceilings, Measurement, Report
from vggkernels.planner.machine import TITAN_V
from vggkernels.study import published
from vggkernels.study.figures import (
    INK,
    LAYER_COLORS,
    PRECISION_COLORS,
    Label,
    finish,
    key,
    log_axes,
    marker,
    new_figure,
    place_labels,
    roof,
)


def titan_v_roofline() -> Figure:
    figure = new_figure(9, 6.4, "Titan V, batch 1, fp32: the published study")
    axes = figure.subplots()
    log_axes(axes, "FLOP per byte read from DRAM", "GFLOP/s", (0.1, 1000), (0.1, 50_000))
    peak = TITAN_V.fp32_tflops * 1000
    legend = [
        roof(axes, gbs, peak, style, f"{level}: {gbs:,g} GB/s, up to {peak / 1000:g} TFLOP/s")
        for level, gbs, style in (("DRAM", TITAN_V.dram_gbs, "-"), ("L2", TITAN_V.l2_gbs, "--"))
    ]
    labels = []
    for row in published.PUBLISHED:
        if row.intensity is not None:
            color = LAYER_COLORS[row.layer]
            axes.plot(row.intensity, row.gflops, **marker(row.contender, color))
            name = row.layer if row.contender == "study" else f"{row.layer}, cuDNN"
            labels.append(Label(f"{name}: {row.milliseconds:g} ms", (row.intensity, row.gflops), color))
    legend += [key("study", "The study's kernel"), key("vendor", "cuDNN")]
    note = (
        "Ceilings and times are quoted. The points are derived from the quoted times and DRAM read throughputs.\n"
        "cuDNN's Conv2 is absent, because its throughput was not published."
    )
    finish(figure, legend, note)
    place_labels(axes, labels)
    return figure


def measured_roofline(report: Report) -> Figure:
    """A panel for each precision, because the ceilings and the intensities both depend on it."""
    if report.ceilings is None or not report.measurements:
        raise StudyError("the report has no measured ceilings: make it with perf/compare.py on a GPU")
    precisions = list(dict.fromkeys(row.precision for row in report.measurements))
    columns = min(len(precisions), 2)
    rows = -(-len(precisions) // columns)
    figure = new_figure(12, 1.4 + 4.4 * rows, f"{report.environment.device}: measured roofline")
    panels = {}
    for number, precision in enumerate(precisions, start=1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(precision, fontweight="bold")
        points = [row for row in report.measurements if row.precision == precision]
        roofs = _measured_roofs(axes, report.ceilings, points)
        panels[axes] = _measured_points(axes, points)
    note = (
        "Intensity counts unavoidable traffic: each operand read once and the output written once. "
        f"b is the batch. The slope is {report.ceilings.copy_gbs / 1000:.2f} TB/s.\n"
        "Our fp32 lies above the fp32 units' roof: it runs on the tensor cores, as split products at half TF32's rate."
        f"\n{report.environment}; {report.date}."
    )
    keys = [key("ours", "Ours"), key("vendor", "cuDNN or cuBLAS"), key("study", "The study's kernel")]
    finish(figure, [*roofs, *keys, key("ours", "Hollow: NCHW", hollow=True)], note)
    for axes, labels in panels.items():
        place_labels(axes, labels)
    return figure


def speedup_chart(report: Report) -> Figure:
    """Bars start at 1× on a log scale, so that a loss hangs below the line, as long as the matching gain."""
    ratios = {row.case: ratio for row in report.of("ours") if (ratio := report.speedup(row))}
    if not ratios:
        raise StudyError("the report has no timings of our kernels: make it with perf/compare.py on a GPU")
    groups = list(dict.fromkeys((layer, layout) for layer, _, _, layout in ratios))
    batches = sorted({batch for _, batch, _, _ in ratios})
    precisions = list(dict.fromkeys(precision for _, _, precision, _ in ratios))
    title = f"Speed-up over the fastest cuDNN or cuBLAS call, {report.environment.device}"
    figure = new_figure(11, 1.2 + 2.6 * len(batches), title)
    width = 0.88 / len(precisions)
    lowest, highest = min(*ratios.values(), 1), max(*ratios.values(), 1.5)
    label_room = (highest / lowest) ** 0.12

    for axes, batch in zip(figure.subplots(len(batches), squeeze=False)[:, 0], batches, strict=True):
        axes.set(yscale="log", ylim=(lowest / label_room, highest * label_room), xlim=(-0.55, len(groups) - 0.45))
        axes.set_ylabel(f"Batch {batch}", fontweight="bold")
        axes.set_xticks(range(len(groups)), [" ".join(filter(None, group)) for group in groups])
        axes.yaxis.set_major_locator(LogLocator(base=2))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}×"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.axhline(1, color=INK, linewidth=1)
        for (place, (layer, layout)), (slot, precision) in itertools.product(enumerate(groups), enumerate(precisions)):
            if ratio := ratios.get((layer, batch, precision, layout)):
                x = place + (slot - (len(precisions) - 1) / 2) * width
                _bar(axes, x, 0.92 * width, ratio, PRECISION_COLORS.get(precision, INK))
    note = f"GPU time with a cold cache, in the same precision and layout.\n{report.environment}."
    finish(figure, [Patch(color=PRECISION_COLORS.get(name, INK), label=name) for name in precisions], note)
    return figure


def _bar(axes: Axes, x: float, width: float, ratio: float, color: str) -> None:
    axes.bar(x, ratio - 1, width, bottom=1, color=color)
    offset, side, ink = (2, "bottom", INK) if ratio >= 1 else (-3, "top", "#C00000")
    text = f"{ratio:#.3g}" if ratio >= 1 else f"{ratio:.2f}"
    axes.annotate(text, (x, ratio), (0, offset), textcoords="offset points", ha="center", va=side, color=ink, size=8)


def _measured_roofs(axes: Axes, ceilings: Ceilings, points: Sequence[Measurement]) -> list[Line2D]:
    """Set the limits and draw the roofs. Split fp32 takes two products, each as long as one in TF32."""
    terabytes = ceilings.copy_gbs / 1000
    intensities = [*(row.intensity for row in points), ceilings.fp16_tflops / terabytes]
    rates = [*(row.tflops for row in points), ceilings.fp16_tflops]
    spans = [(min(values) / 3, max(values) * 3) for values in (intensities, rates)]
    log_axes(axes, "FLOP per byte", "TFLOP/s", *spans)
    peaks = {
        "fp16": (ceilings.fp16_tflops, "-"),
        "TF32": (ceilings.tf32_tflops, "--"),
        "split fp32": (ceilings.tf32_tflops / 2, "-."),
        "fp32": (ceilings.fp32_tflops, ":"),
    }
    return [roof(axes, terabytes, peak, style, f"{name}: {peak:.0f} TFLOP/s") for name, (peak, style) in peaks.items()]


def _measured_points(axes: Axes, points: Sequence[Measurement]) -> list[Label]:
    """Draw the points. Ours and the vendor's on one problem lie above one another, and share a label."""
    clusters: dict[tuple[str, int, bool], list[Measurement]] = {}
    for row in points:
        color = LAYER_COLORS.get(row.layer, INK)
        axes.plot(row.intensity, row.tflops, **marker(row.contender, color, hollow=row.layout == "NCHW"))
        clusters.setdefault((row.layer, row.batch, row.contender == "study"), []).append(row)
    labels = []
    for (layer, batch, _), cluster in clusters.items():
        color, x, rates = LAYER_COLORS.get(layer, INK), cluster[0].intensity, [row.tflops for row in cluster]
        axes.plot([x, x], [min(rates), max(rates)], color=color, linewidth=0.7)
        labels.append(Label(f"{layer} b{batch}", (x, max(rates)), color))
    return labels

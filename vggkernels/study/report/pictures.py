"""The report's pictures."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from vggkernels.bench.layers import LAYERS
from vggkernels.bench.measuring.trials import VENDOR
from vggkernels.bench.records import Measurement
from vggkernels.planner.machine import MACHINES
from vggkernels.study.figures import INK, MARKER_SIZE, PALETTE, Label, finish, log_axes, new_figure, place_labels, roof
from vggkernels.study.ladder import measured_ladders
from vggkernels.study.ladder_plot import ladder_chart
from vggkernels.study.report.evidence import Evidence, median_error
from vggkernels.study.steps import REGISTER_TILES, STUDY, TUNED

ROOFLINE_STEPS = {
    "study": (STUDY, "fp32"),
    "matrix products": (REGISTER_TILES, "fp32"),
    "cuDNN or cuBLAS, fp16": (VENDOR, "fp16"),
    "ours, fp16": (TUNED, "fp16"),
}
LEVEL_MARKERS = {"DRAM": "o", "L2": "s"}


def ladder(evidence: Evidence) -> Figure:
    report = evidence.trials("ladder")
    ladders = {key: rungs for key, rungs in measured_ladders(report).items() if key[1] == 1}
    return ladder_chart(ladders, "The optimisation ladder", f"Measured: {report.environment}.")


def hierarchical_roofline(evidence: Evidence) -> Figure:
    """Each kernel is two points at one height: its intensity at DRAM, and at L2."""
    report, machine = evidence.comparison(), MACHINES[evidence.card]
    ceilings = report.ceilings
    assert ceilings
    figure = new_figure(12, 9.6, f"{report.environment.device}: hierarchical roofline, batch 1")
    panels = {}
    for axes, layer in zip(figure.subplots(2, 2).flat, LAYERS, strict=True):
        axes.set_title(layer, fontweight="bold")
        log_axes(axes, "FLOP per byte, counted", "TFLOP/s", (0.01, 10_000), (0.001, 3000))
        roofs = [
            roof(axes, gbs / 1000, peak, style, f"{level} {gbs / 1000:.2f} TB/s, {unit} {peak:.0f} TFLOP/s")
            for level, gbs, unit, peak, style in (
                ("DRAM", ceilings.copy_gbs, "tensor cores", ceilings.fp16_tflops, "-"),
                ("L2", machine.l2_gbs, "tensor cores", ceilings.fp16_tflops, "--"),
                ("DRAM", ceilings.copy_gbs, "fp32", ceilings.fp32_tflops, ":"),
            )
        ]
        panels[axes] = [
            _both_levels(axes, evidence, evidence.rung(layer, step, 1, precision), name, color)
            for (name, (step, precision)), color in zip(ROOFLINE_STEPS.items(), PALETTE, strict=True)
        ]
    keys = [Line2D([], [], marker=mark, ls="none", color=INK, label=level) for level, mark in LEVEL_MARKERS.items()]
    finish(figure, [*roofs, *keys], f"Bytes from Nsight Compute, times from the ladder. {report.environment}.")
    for axes, labels in panels.items():
        place_labels(axes, labels)
    return figure


def _both_levels(axes: Axes, evidence: Evidence, row: Measurement, name: str, color: str) -> Label:
    counted = evidence.counters("ladder", row)
    intensities = [row.flop / counted.dram_bytes, row.flop / counted.l2_bytes]
    axes.plot(intensities, [row.tflops] * 2, color=color, linewidth=0.7)
    for intensity, mark in zip(intensities, LEVEL_MARKERS.values(), strict=True):
        axes.plot(intensity, row.tflops, marker=mark, ms=MARKER_SIZE, color=color, linestyle="none", zorder=3)
    return Label(name, (max(intensities), row.tflops), color)


def predicted_times(evidence: Evidence) -> Figure:
    return _against_measured(evidence, evidence.times(), "time (µs)", 1)


def predicted_reads(evidence: Evidence) -> Figure:
    return _against_measured(evidence, evidence.dram_reads(), "DRAM read (MB)", 1e-6)


def _against_measured(
    evidence: Evidence, points: list[tuple[Measurement, float, float]], what: str, scale: float
) -> Figure:
    figure = new_figure(
        7.5, 6.6, f"The model on {len(points)} held-out trials: median error {median_error(points):.1%}"
    )
    axes = figure.subplots()
    values = [value * scale for _, *pair in points for value in pair]
    span = (min(values) / 1.5, max(values) * 1.5)
    log_axes(axes, f"Measured {what}", f"Predicted {what}", span, span)
    axes.fill_between(span, [0.9 * end for end in span], [1.1 * end for end in span], color="#DDDDDD", linewidth=0)
    legend: list[Line2D] = []
    for step, color in zip(dict.fromkeys(row.step for row, *_ in points), PALETTE, strict=False):
        measured, predicted = zip(*((a * scale, b * scale) for row, a, b in points if row.step == step), strict=True)
        legend += axes.plot(measured, predicted, "o", ms=5, color=color, label=step)
    finish(figure, legend, f"The band is ±10%.\n{evidence.trials('validation').environment}.")
    return figure

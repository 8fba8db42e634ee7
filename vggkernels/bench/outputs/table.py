"""A report as text: one table for the terminal, and rows for a spreadsheet."""

from __future__ import annotations

import textwrap

from vggkernels.bench.inputs.layer_text import layer_cells
from vggkernels.bench.layers import LAYERS, Layer
from vggkernels.bench.outputs import text
from vggkernels.bench.outputs.plan_key import plan_key
from vggkernels.bench.records import Measurement, Report

KERNEL_WIDTH, LINE_WIDTH = 36, 110


def describe_failure(measurement: Measurement) -> str:
    error, who = measurement.error, measurement.step or measurement.contender
    subject = f"{measurement.layer} batch {measurement.batch} {measurement.variant}, {who}"
    if error.norm is None or error.worst is None:
        return f"{subject}: the output is not finite, or has the wrong shape"
    return f"{subject}: error {error.norm:.1e}, worst element {error.worst:.1e}, limit {measurement.error_limit:.0e}"


def terminal_table(report: Report) -> str:
    header = ["Precision", "Kernel", "Time (us)", "Spread", "TFLOP/s", "GB/s", "Error", "Ratio", "Check"]
    rows = [
        [
            row.variant,
            _kernel(row),
            text.microseconds(row.time.median_us),
            text.ABSENT if row.time.spread is None else f"{row.time.spread:.1%}",
            text.rate(row.tflops),
            text.rate(row.gbs),
            text.error(row.error.norm),
            text.ratio(report.speedup(row), "x"),
            "" if row.error_limit is None else "ok" if row.passed else "FAIL",
        ]
        for row in report.measurements
    ]
    headings = [heading(row.layer, row.shape, row.batch) for row in report.measurements]
    note = "Ratio: the vendor's time over this row's. GB/s: unavoidable traffic. Error: relative, to float64."
    table = text.grouped(header, rows, headings, text_columns=2)
    return "\n\n".join([str(report.environment), table, note, *_our_plans(report)])


def heading(name: str, layer: Layer | None, batch: int) -> str:
    shape = "" if layer in (None, LAYERS.get(name)) else f" ({layer})"
    return f"{name}{shape}, batch {batch}"


def sheet_rows(report: Report) -> list[dict[str, object]]:
    return [
        {
            **layer_cells(row.shape or Layer(row.layer, 0, 0), row.batch),
            "precision": row.precision,
            "layout": row.layout,
            "device": report.environment.device,
            "contender": row.contender,
            "step": row.step,
            "kernel": row.kernel,
            "time_us": row.time.median_us,
            "spread": row.time.spread,
            "tflops": row.tflops,
            "gbs": row.gbs,
            "error": row.error.norm,
            "ratio": report.speedup(row),
            "passed": row.passed,
            "commit": report.environment.commit,
        }
        for row in report.measurements
    ]


def _kernel(row: Measurement) -> str:
    names = {"study": "study", "ours": f"ours: {row.kernel.partition(' (')[0]}", "trial": row.step}
    vendor = row.kernel.partition(" (eng")[0]  # only the files have the engine and knobs of a plan of cuDNN's
    return textwrap.shorten(names.get(row.contender) or vendor, KERNEL_WIDTH)


def _our_plans(report: Report) -> list[str]:
    """Their settings are too long for a column, so they follow the table."""
    rows = [row for row in report.of("ours") if " (" in row.kernel]
    plans = [text.printable(f"  {row.layer}, batch {row.batch}, {row.variant}: {row.kernel}") for row in rows]
    plans = [textwrap.fill(line, LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False) for line in plans]
    blocks = (["Our plans:", *plans] if plans else [], plan_key(row.kernel for row in rows))
    return ["\n".join(lines) for lines in blocks if lines]

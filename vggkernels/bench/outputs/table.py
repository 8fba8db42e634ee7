"""A report as text: one table for the terminal, Markdown tables for documents, and rows for a spreadsheet."""

from __future__ import annotations

from collections.abc import Sequence

from vggkernels.bench.inputs.layer_text import layer_cells
from vggkernels.bench.layers import LAYERS, Layer
from vggkernels.bench.outputs import text
from vggkernels.bench.outputs.text import ABSENT
from vggkernels.bench.records import Environment, Measurement, Report, Timing

KERNEL_WIDTH = 36


def describe_machine(report: Report) -> str:
    return describe_environment(report.environment)


def describe_environment(environment: Environment) -> str:
    versions = {
        "driver": environment.driver,
        "CUDA": environment.cuda,
        "cuDNN": environment.cudnn,
        "torch": environment.torch,
        "vggkernels": environment.vggkernels,
        "commit": environment.commit,
    }
    named = (f"{name} {version}" for name, version in versions.items() if version)
    return text.printable(", ".join([environment.device, *named]))


def describe_failure(measurement: Measurement) -> str:
    error, who = measurement.error, measurement.step or measurement.contender
    subject = f"{measurement.layer} batch {measurement.batch} {_variant(measurement)}, {who}"
    if error.norm is None or error.worst is None:
        return f"{subject}: the output is not finite, or has the wrong shape"
    return f"{subject}: error {error.norm:.1e}, worst element {error.worst:.1e}, limit {measurement.error_limit:.0e}"


def terminal_table(report: Report) -> str:
    header = ["Precision", "Kernel", "Time (us)", "Spread", "TFLOP/s", "GB/s", "Error", "Ratio", "Check"]
    rows = [
        [
            _variant(row),
            _kernel(row),
            _time(row.time),
            _spread(row.time),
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
    return "\n\n".join([describe_machine(report), text.grouped(header, rows, headings, text_columns=2), note])


def heading(name: str, layer: Layer | None, batch: int) -> str:
    shape = "" if layer in (None, LAYERS.get(name)) else f" ({layer})"
    return f"{name}{shape}, batch {batch}"


def markdown_tables(report: Report) -> str:
    """The machine, then a table for each kind of measurement that the report holds."""
    sections = [text.literal(f"{describe_machine(report)}. Measured on {report.date}.")]
    ours = [(row, vendor) for row in report.of("ours") if (vendor := report.vendor_for(row))]
    sections += _markdown(
        "Ours against the vendor's fastest call",
        ["Ours (µs)", "Vendor (µs)", "Speed-up", "TFLOP/s", "GB/s", "Our error", "Vendor's error"],
        [
            (
                row,
                [
                    *_duel(row.time, vendor.time),
                    text.rate(row.tflops),
                    text.rate(row.gbs),
                    text.error(row.error.norm),
                    text.error(vendor.error.norm),
                ],
            )
            for row, vendor in ours
        ],
    )
    sections += _markdown(
        "The study's kernels",
        ["Study (µs)", "Vendor (µs)", "Ratio", "TFLOP/s", "Error"],
        [
            (
                row,
                [
                    *_duel(row.time, getattr(report.vendor_for(row), "time", None)),
                    text.rate(row.tflops),
                    text.error(row.error.norm),
                ],
            )
            for row in report.of("study")
        ],
    )
    sections += _markdown(
        "Eager calls, by the wall clock",
        ["Ours (µs)", "Vendor (µs)", "Speed-up"],
        [(row, _duel(row.eager_time, vendor.eager_time)) for row, vendor in ours if row.eager_time],
    )
    sections += _markdown(
        "Overlapped launch",
        ["With (µs)", "Without (µs)", "Gain"],
        [(row, _duel(row.time, row.time_without_overlap)) for row, _ in ours if row.time_without_overlap],
    )
    if ceilings := report.ceilings:
        sections.append(
            f"Measured ceilings: {text.rate(ceilings.copy_gbs)} GB/s for a copy; "
            f"{text.rate(ceilings.fp16_tflops)} TFLOP/s in fp16, {text.rate(ceilings.tf32_tflops)} in TF32 and "
            f"{text.rate(ceilings.fp32_tflops)} in fp32."
        )
    return "\n\n".join(sections)


def _markdown(title: str, columns: list[str], rows: Sequence[tuple[Measurement, list[str]]]) -> list[str]:
    if not rows:
        return []
    cells = [[row.layer, _variant(row), str(row.batch), *values] for row, values in rows]
    return [f"**{title}**", text.markdown(["Layer", "Precision", "Batch", *columns], cells, text_columns=2)]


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


def _duel(time: Timing, rival: Timing | None) -> list[str]:
    if rival is None:
        return [_time(time), ABSENT, ABSENT]
    return [_time(time), _time(rival), text.ratio(rival.median_us / time.median_us)]


def _variant(row: Measurement) -> str:
    return f"{row.precision} {row.layout or ''}".rstrip()


def _kernel(row: Measurement) -> str:
    name = {"study": "study", "ours": f"ours: {row.kernel}", "trial": row.step}.get(row.contender) or row.kernel
    return name if len(name) <= KERNEL_WIDTH else name[: KERNEL_WIDTH - 3] + "..."


def _time(timing: Timing) -> str:
    return text.microseconds(timing.median_us)


def _spread(timing: Timing) -> str:
    return ABSENT if timing.spread is None else f"{timing.spread:.1%}"

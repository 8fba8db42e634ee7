"""A report as text: one table for the terminal, and Markdown tables for documents."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from vggkernels.study.records import Measurement, Report, Timing

KERNEL_WIDTH = 36
ABSENT = "-"


def describe_machine(report: Report) -> str:
    environment = report.environment
    versions = {
        "driver": environment.driver,
        "CUDA": environment.cuda,
        "cuDNN": environment.cudnn,
        "torch": environment.torch,
        "vggkernels": environment.vggkernels,
    }
    return ", ".join([environment.device, *(f"{name} {version}" for name, version in versions.items() if version)])


def describe_failure(measurement: Measurement) -> str:
    error = measurement.error
    subject = f"{measurement.layer} batch {measurement.batch} {_variant(measurement)}, {measurement.contender}"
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
            _rate(row.tflops),
            _rate(row.gbs),
            _error(row),
            _ratio(report.speedup(row)),
            "" if row.error_limit is None else "ok" if row.passed else "FAIL",
        ]
        for row in report.measurements
    ]
    head, *body = ("  ".join(cells).rstrip() for cells in _aligned([header, *rows], text_columns=2))
    lines = [describe_machine(report), "", head, "-" * len(head)]
    for (layer, batch), group in itertools.groupby(
        zip(report.measurements, body, strict=True), lambda pair: pair[0].case[:2]
    ):
        lines += [f"{layer}, batch {batch}", *(line for _, line in group), ""]
    lines.append("Ratio: the vendor's time over this row's. GB/s: unavoidable traffic. Error: relative, to float64.")
    return "\n".join(lines)


def markdown_tables(report: Report) -> str:
    """The machine, then a table for each kind of measurement that the report holds."""
    sections = [f"{describe_machine(report)}. Measured on {report.date}."]
    ours = [(row, vendor) for row in report.of("ours") if (vendor := report.vendor_for(row))]
    sections += _markdown(
        "Ours against the vendor's fastest call",
        ["Ours (µs)", "Vendor (µs)", "Speed-up", "TFLOP/s", "GB/s", "Our error", "Vendor's error"],
        [
            (row, [*_duel(row.time, vendor.time), _rate(row.tflops), _rate(row.gbs), _error(row), _error(vendor)])
            for row, vendor in ours
        ],
    )
    sections += _markdown(
        "The study's kernels",
        ["Study (µs)", "Vendor (µs)", "Ratio", "TFLOP/s", "Error"],
        [
            (row, [*_duel(row.time, getattr(report.vendor_for(row), "time", None)), _rate(row.tflops), _error(row)])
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
            f"Measured ceilings: {_rate(ceilings.copy_gbs)} GB/s for a copy; {_rate(ceilings.fp16_tflops)} TFLOP/s in "
            f"fp16, {_rate(ceilings.tf32_tflops)} in TF32 and {_rate(ceilings.fp32_tflops)} in fp32."
        )
    return "\n\n".join(sections)


def _markdown(title: str, columns: list[str], rows: Sequence[tuple[Measurement, list[str]]]) -> list[str]:
    if not rows:
        return []
    cells = [[row.layer, _variant(row), str(row.batch), *values] for row, values in rows]
    head, *body = _aligned([["Layer", "Precision", "Batch", *columns], *cells], text_columns=2)
    rule = ["-" * (len(name) - 1) + ("-" if column < 2 else ":") for column, name in enumerate(head)]
    return [f"**{title}**", "\n".join(f"| {' | '.join(line)} |" for line in [head, rule, *body])]


def _aligned(rows: list[list[str]], text_columns: int) -> list[list[str]]:
    """Pad every column to one width: the leading text columns to the left, and the figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [cell.ljust(widths[at]) if at < text_columns else cell.rjust(widths[at]) for at, cell in enumerate(row)]
        for row in rows
    ]


def _duel(time: Timing, rival: Timing | None) -> list[str]:
    if rival is None:
        return [_time(time), ABSENT, ABSENT]
    return [_time(time), _time(rival), _ratio(rival.median_us / time.median_us).replace("x", "×")]


def _variant(row: Measurement) -> str:
    return f"{row.precision} {row.layout or ''}".rstrip()


def _kernel(row: Measurement) -> str:
    name = {"study": "study", "ours": f"ours: {row.kernel}", "vendor": row.kernel}[row.contender]
    return name if len(name) <= KERNEL_WIDTH else name[: KERNEL_WIDTH - 3] + "..."


def _time(timing: Timing) -> str:
    return f"{timing.median_us:,.{0 if timing.median_us >= 1000 else 1}f}"


def _spread(timing: Timing) -> str:
    return ABSENT if timing.spread is None else f"{timing.spread:.1%}"


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 0.1 else f"{value:.4f}"


def _error(row: Measurement) -> str:
    return "invalid" if row.error.norm is None else f"{row.error.norm:.1e}"


def _ratio(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.2f}x" if value >= 0.1 else f"{value:.4f}x"

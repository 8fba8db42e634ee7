"""What the full comparison of the four layers adds to a run: the card's ceilings, and tables in Markdown."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from vggkernels.bench.layers import PRECISIONS, Precision
from vggkernels.bench.measuring.switches import computing_in
from vggkernels.bench.outputs import text
from vggkernels.bench.records import Ceilings, Measurement, Report
from vggkernels.runtime.timing import Timing, gpu_timer, race

COPY_BYTES = 1 << 30
MATRIX_SIDE = 8192
# The title of each table, and its own columns.
OURS = (
    "Ours against the vendor's fastest call",
    "Ours (µs), Vendor (µs), Speed-up, TFLOP/s, GB/s, Our error, Vendor's error",
)
STUDY = "The study's kernels", "Study (µs), Vendor (µs), Ratio, TFLOP/s, Error"
EAGER = "Eager calls, by the wall clock", "Ours (µs), Vendor (µs), Speed-up"
OVERLAP = "Overlapped launch", "With (µs), Without (µs), Gain"


def measure_ceilings() -> Ceilings:
    """The card's practical limits, measured with the same harness as the layers."""
    rates = {f"{name}_tflops": _product_tflops(PRECISIONS[name]) for name in ("fp16", "tf32", "fp32")}
    return Ceilings(copy_gbs=_copy_gbs(), **rates)


def _copy_gbs() -> float:
    """Bytes read plus bytes written by a copy that is far larger than L2."""
    source = torch.randn(COPY_BYTES // 4, device="cuda")
    target = source.clone()
    # An elementwise kernel: `copy_` becomes a memcpy node in a graph, which may go to a slower copy engine.
    timer = gpu_timer(lambda a, b: torch.neg(a, out=b), [(source, target)])
    return round(2 * COPY_BYTES / race({"copy": timer})["copy"].median_us / 1e3, 1)


def _product_tflops(precision: Precision) -> float:
    """A large square product. The data is random, because zeros draw less power and so run at higher clocks."""
    left, right = torch.randn(2, MATRIX_SIDE, MATRIX_SIDE, dtype=precision.dtype, device="cuda")
    with computing_in(precision):
        # Both operands run along the reduction, the only order that Hopper's TF32 instructions read directly.
        result = torch.mm(left, right.t())
        timer = gpu_timer(lambda a, b, c: torch.mm(a, b, out=c), [(left, right.t(), result)])
        return round(2 * MATRIX_SIDE**3 / race({"product": timer})["product"].median_us / 1e6, 2)


def markdown_tables(report: Report) -> str:
    """The machine, then a table for each kind of measurement that the report holds."""
    tables: dict[tuple[str, str], list[list[str]]] = {}
    for table, row, cells in _cells(report):
        tables.setdefault(table, []).append([row.layer, row.variant, str(row.batch), *cells])
    sections = [text.literal(f"{report.environment}. Measured on {report.date}.")]
    for (title, columns), rows in tables.items():
        sections += [f"**{title}**", text.markdown(f"Layer, Precision, Batch, {columns}".split(", "), rows, 2)]
    if ceilings := report.ceilings:
        sections.append(
            f"Measured ceilings: {text.rate(ceilings.copy_gbs)} GB/s for a copy; "
            f"{text.rate(ceilings.fp16_tflops)} TFLOP/s in fp16, {text.rate(ceilings.tf32_tflops)} in TF32 and "
            f"{text.rate(ceilings.fp32_tflops)} in fp32."
        )
    return "\n\n".join(sections)


def _cells(report: Report) -> Iterator[tuple[tuple[str, str], Measurement, list[str]]]:
    """Each row's cells, with the title and the columns of its table."""
    ours = [(row, vendor) for row in report.of("ours") if (vendor := report.vendor_for(row))]
    for row, vendor in ours:
        figures = [*map(text.rate, (row.tflops, row.gbs)), *map(text.error, (row.error.norm, vendor.error.norm))]
        yield OURS, row, [*_compared(row.time, vendor.time), *figures]
    for row in report.of("study"):
        rival = getattr(report.vendor_for(row), "time", None)
        yield STUDY, row, [*_compared(row.time, rival), text.rate(row.tflops), text.error(row.error.norm)]
    yield from ((EAGER, row, _compared(row.eager_time, vendor.eager_time)) for row, vendor in ours if row.eager_time)
    yield from ((OVERLAP, row, _compared(row.time, time)) for row, _ in ours if (time := row.time_without_overlap))


def _compared(time: Timing, rival: Timing | None) -> list[str]:
    if rival is None:
        return [text.microseconds(time.median_us), text.ABSENT, text.ABSENT]
    return [*map(text.microseconds, (time.median_us, rival.median_us)), text.ratio(rival.median_us / time.median_us)]

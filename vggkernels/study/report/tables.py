"""The documents' tables, in Markdown."""

from __future__ import annotations

import statistics
from collections import defaultdict
from itertools import product

from vggkernels.bench.layers import LAYERS, PRECISIONS, channels_last
from vggkernels.bench.measuring.trials import VENDOR
from vggkernels.bench.model import predictions
from vggkernels.bench.outputs import text
from vggkernels.bench.records import Measurement, Report
from vggkernels.planner.machine import TITAN_V
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.study.comparison import markdown_tables
from vggkernels.study.ladder import measured_ladders
from vggkernels.study.published import published_by
from vggkernels.study.report.evidence import CONVS, Evidence, NotMeasured, median_error
from vggkernels.study.steps import FULL_GRID, HALVES, STUDY, TUNED, WINOGRAD, ZERO_LINE

CLOSE_ENOUGH = 0.05


def _ours(report: Report, layer: str, batch: int, precision: str, layout: str) -> Measurement:
    wanted = (layer, batch, precision, layout if LAYERS[layer].is_conv else None)
    for row in report.of("ours"):
        if row.case == wanted:
            return row
    raise NotMeasured(f"Not measured: the comparison lacks {layer} at batch {batch} in {precision}.")


def headline(evidence: Evidence) -> str:
    report = evidence.comparison()
    formats = (("fp16", "NHWC"), ("tf32", "NCHW"), ("fp32", "NCHW"))
    rows = [
        [
            layer,
            *(
                text.ratio(report.speedup(_ours(report, layer, batch, *kind)))
                for kind, batch in product(formats, (1, 16))
            ),
        ]
        for layer in LAYERS
    ]
    header = ["Layer", *(f"{' '.join(kind)}, batch {batch}" for kind, batch in product(formats, (1, 16)))]
    caption = f"Speed-up over the fastest cuDNN or cuBLAS call, on an {report.environment.device}:"
    return f"{caption}\n\n{text.markdown(header, rows)}"


def strongest_peer(evidence: Evidence) -> str:
    report, rows = evidence.comparison(), []
    for ours in report.of("ours"):
        if (vendor := report.vendor_for(ours)) and vendor.pytorch_time and vendor.graph_api_time:
            times = [each.median_us for each in (ours.time, vendor.pytorch_time, vendor.graph_api_time)]
            ratios = map(text.ratio, (times[1] / times[0], report.speedup(ours)))
            rows.append([ours.layer, ours.variant, str(ours.batch), *map(text.microseconds, times), *ratios])
    if not rows:
        raise NotMeasured("Not measured: `python perf/compare.py --every-plan` races cuDNN's graph API.")
    header = ["Layer", "Precision", "Batch", "Ours (µs)", "Through PyTorch (µs)", "Graph API (µs)"]
    return text.markdown([*header, "Against PyTorch's", "Against the best"], rows, text_columns=2)


def comparison(evidence: Evidence) -> str:
    return markdown_tables(evidence.comparison())


def errors(evidence: Evidence) -> str:
    report = evidence.comparison()
    rows = []
    for layer in LAYERS:
        ours = [_ours(report, layer, 16, precision, "NCHW") for precision in PRECISIONS]
        pairs = [(row, report.vendor_for(row)) for row in ours]
        rows.append([layer, *(" / ".join(text.error(row.error.norm) for row in pair if row) for pair in pairs)])
    caption = f"Ours / the vendor's, at batch 16 in NCHW on normal data. {report.environment}."
    return f"{text.markdown(['Layer', *PRECISIONS], rows)}\n\n{caption}"


def published(_: Evidence) -> str:
    rows = []
    for study, vendor in zip(published_by("study"), published_by("vendor"), strict=True):
        cells = [
            f"{value:g}" if value else text.ABSENT
            for row in (study, vendor)
            for value in (row.milliseconds, row.dram_read_gbs)
        ]
        rows.append([study.layer, *cells, text.ratio(study.milliseconds / vendor.milliseconds)])
    return text.markdown(
        ["Titan V, quoted", "Study (ms)", "DRAM read (GB/s)", "cuDNN (ms)", "DRAM read (GB/s)", "Gap"], rows
    )


def reproduced(evidence: Evidence) -> str:
    report, rows = evidence.comparison(), []
    for study in (row for row in report.of("study") if row.batch == 1):
        ours = _ours(report, study.layer, 1, "fp32", "NHWC")
        times = [
            f"{row.time.median_us / 1e3:#.3g}".rstrip(".") for row in (study, report.vendor_for(study), ours) if row
        ]
        rows.append(
            [study.layer, *times, text.ratio(1 / (report.speedup(study) or 1)), text.ratio(report.speedup(ours))]
        )
    header = [f"{report.environment.device}, measured", "Study (ms)", "Vendor (ms)", "Ours (ms)", "Gap", "Our speed-up"]
    return text.markdown(header, rows)


def counters(evidence: Evidence) -> str:
    steps = [(1, STUDY, "fp32"), (1, FULL_GRID, "fp32"), (1, VENDOR, "fp32")]
    steps += [(batch, step, "fp16") for batch in (1, 16) for step in (HALVES, TUNED, VENDOR)]
    rows = []
    for layer, (batch, step, precision) in product(LAYERS, steps):
        rung = evidence.rung(layer, step, batch, precision)
        counted = evidence.counters("ladder", rung)
        read_gbs = counted.dram_read / (rung.time.median_us * 1e3)
        sizes = map(text.size, (counted.dram_bytes, counted.l2_bytes, counted.l1_bytes))
        use = [f"{counted.occupancy:.0%}", f"{counted.multiprocessors:.0f}", f"{counted.tensor_share(rung):.0%}"]
        name = "mma.sync" if step == HALVES else step
        rows.append([layer, f"{name}, {precision}", str(batch), text.rate(read_gbs), *sizes, *use])
    header = [
        "Layer",
        "Kernel",
        "Batch",
        "DRAM read (GB/s)",
        "DRAM",
        "L2",
        "L1",
        "Occupancy",
        "SMs used",
        "Tensor cores",
    ]
    return text.markdown(header, rows, text_columns=2)


def ladder(evidence: Evidence) -> str:
    """A column for each layer and batch."""
    ladders = measured_ladders(evidence.trials("ladder"))
    steps = dict.fromkeys((rung.step, rung.precision) for rungs in ladders.values() for rung in rungs)
    times = [{rung.step: rung.time_us for rung in rungs} for rungs in ladders.values()]
    rows = []
    for step, precision in steps:
        cells = (text.microseconds(column[step]) if step in column else text.ABSENT for column in times)
        rows.append([step, precision, *cells])
    for precision in dict.fromkeys(precision for _, precision in steps):
        vendors = (evidence.rung(layer, VENDOR, batch, precision) for layer, batch in ladders)
        rows.append(["cuDNN or cuBLAS", precision, *(text.microseconds(row.time.median_us) for row in vendors)])
    header = ["Time (µs)", "Precision", *(f"{layer} b{batch}" for layer, batch in ladders)]
    return text.markdown(header, rows, text_columns=2)


def winograd(evidence: Evidence) -> str:
    rows = []
    for layer, batch in product(CONVS, (1, 16)):
        direct, fast, vendor = (evidence.rung(layer, step, batch, "fp32") for step in (ZERO_LINE, WINOGRAD, VENDOR))
        times = (text.microseconds(row.time.median_us) for row in (direct, fast, vendor))
        gain = text.ratio(direct.time.median_us / fast.time.median_us)
        rows.append([layer, str(batch), *times, gain, *(text.error(row.error.norm) for row in (direct, fast, vendor))])
    header = ["Layer, fp32", "Batch", "Direct (µs)", "Winograd (µs)", "cuDNN (µs)", "Winograd's gain"]
    return text.markdown([*header, "Direct error", "Winograd's error", "cuDNN's error"], rows)


def sweep(evidence: Evidence) -> str:
    report = evidence.trials("sweep")
    rows = [
        [
            row.layer,
            text.rate(row.intensity),
            text.microseconds(row.time.median_us),
            text.rate(row.tflops),
            text.ratio(report.speedup(row)),
        ]
        for row in report.of("trial")
    ]
    return text.markdown(["Filter", "FLOP per unavoidable byte", "Time (µs)", "TFLOP/s", "Of cuDNN"], rows)


def titan_v(_: Evidence) -> str:
    rows = []
    for quoted in published_by("study"):
        modelled = predictions.estimate(StudyLaunch(), channels_last(LAYERS[quoted.layer], 1), TITAN_V)
        assert modelled
        assert quoted.dram_read_gbs
        times = [f"{modelled.nanoseconds / 1e6:.3g}", f"{quoted.milliseconds:g}"]
        reads = map(text.size, (modelled.dram_read_bytes, quoted.dram_read_gbs * quoted.milliseconds * 1e6))
        rows.append([quoted.layer, modelled.bottleneck, *times, *reads])
    header = ["Titan V", "Modelled bottleneck", "Modelled (ms)", "Published (ms)", "Modelled DRAM read", "Published"]
    return text.markdown(header, rows, text_columns=2)


def _errors_by_kernel(points: list[tuple[Measurement, float, float]]) -> str:
    groups = {
        step: [point for point in points if point[0].step == step]
        for step in dict.fromkeys(row.step for row, *_ in points)
    }
    rows = [
        [step or "all", str(len(group)), f"{median_error(group):.1%}"]
        for step, group in (groups | {None: points}).items()
    ]
    return text.markdown(["Kernel", "Trials", "Median error"], rows)


def time_error(evidence: Evidence) -> str:
    regrets = evidence.regrets("validation").values()
    close = sum(regret <= CLOSE_ENOUGH for regret in regrets)
    return (
        f"{_errors_by_kernel(evidence.times())}\n\nThe chosen plan was within {CLOSE_ENOUGH:.0%} of the fastest "
        f"tried on {close} of {len(regrets)} shapes, and {max(regrets):.0%} slower at worst."
    )


def choices(evidence: Evidence) -> str:
    """A trial's name is its kind of layer, a number, and its direction."""
    regrets, groups = evidence.regrets("choices"), defaultdict(list)
    for part in (lambda name: name.split()[0], lambda name: name.partition(", ")[2], lambda _: "all"):
        for chosen, regret in regrets.items():
            groups[part(chosen.layer)].append(regret)
    rows = [
        [
            name,
            *map(str, (len(own), sum(each <= CLOSE_ENOUGH for each in own))),
            f"{statistics.fmean(own):.1%}",
            f"{max(own):.0%}",
        ]
        for name, own in groups.items()
    ]
    return text.markdown(["Layers", "Shapes", f"Within {CLOSE_ENOUGH:.0%}", "Mean loss", "Worst"], rows)


def dram_error(evidence: Evidence) -> str:
    return _errors_by_kernel(evidence.dram_reads())

"""The tables and the picture of FP8's speed and quality."""

from __future__ import annotations

from collections.abc import Mapping

from matplotlib.figure import Figure

from vggkernels.bench.networks.decodes import EXACT, IN_FP8, MODEL, Decodes, Pictures
from vggkernels.bench.outputs import text
from vggkernels.study.figures import new_figure
from vggkernels.study.report.evidence import Evidence

MAGNIFIED = 10  # so that a difference can be seen


def fp8_layers(evidence: Evidence) -> str:
    report, rows = evidence.fp8(), []
    for ours, vendor in zip(report.of("ours"), report.of("vendor"), strict=True):
        assert ours.shape
        peers = [vendor.pytorch_time or vendor.time, vendor.graph_api_time]
        shape = f"{ours.batch} of {'×'.join(map(str, ours.shape.pixels))}, {ours.shape.inputs} → {ours.shape.outputs}"
        rows.append([shape, text.microseconds(ours.time.median_us), text.rate(ours.tflops)])
        rows[-1] += [text.ratio(peer.median_us / ours.time.median_us if peer else None) for peer in peers]
    header = ["3×3 layer", "Ours, µs", "TFLOP/s", "Against cuDNN in bf16", "Against cuDNN's best FP8 plan"]
    return f"{text.markdown(header, rows)}\n\n{report.environment}."


def fp8_decodes(evidence: Evidence) -> str:
    stored = evidence.decodes()
    eager = stored.decoders[0]
    rows = [
        [each.name, text.microseconds(each.burst_us), text.ratio(eager.burst_us / each.burst_us)]
        + [f"{value:.1f} dB" for value in each.decibels.values()]
        for each in stored.decoders
    ]
    picture = f"![Decodes in float32 and in FP8, and their difference](../reports/{evidence.card}-decodes.jpg)"
    return (
        f"{text.markdown(['Decoder', 'µs', 'Speed-up', *eager.decibels], rows)}\n\n{stored.environment}.\n\n{picture}"
    )


def decoded_pictures(stored: Decodes, pictures: Mapping[str, Pictures]) -> Figure:
    exact, narrow = pictures[EXACT], pictures[IN_FP8]
    decibels = next(each.decibels for each in stored.decoders if each.name == IN_FP8)
    figure = new_figure(13, 8.4, f"{MODEL} decodes scikit-image's pictures")
    for column, name in zip(figure.subplots(3, len(exact)).T, exact, strict=True):
        difference = (0.5 + MAGNIFIED * (narrow[name] - exact[name])).clamp(0, 1)
        panels = {f"{name}, float32": exact[name], f"FP8: {decibels[name]} dB": narrow[name]}
        for axes, (title, pixels) in zip(
            column, (panels | {f"difference × {MAGNIFIED}": difference}).items(), strict=True
        ):
            axes.imshow(pixels.movedim(0, -1).numpy())
            axes.set_title(title, size=9)
            axes.set_axis_off()
    return figure

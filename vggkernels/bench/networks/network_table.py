"""The `network` command's result for the terminal, and as a spreadsheet's rows."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict

from vggkernels.bench.networks.network import Request, Result
from vggkernels.bench.outputs import text


def title(request: Request) -> str:
    images = f"batch {request.batch}, {request.sides}"
    work = "training" if request.train else "forward and backward" if request.backward else "forward"
    return f"{request.name}, {images}, {request.precision} {request.layout}, {work}"


def contenders(result: Result) -> list[list[str]]:
    """The header first."""
    eager = result.contenders[0]
    header = ["", "burst µs", "speed-up", "sustained µs", "speed-up", "peak memory", "error", "first call"]
    return [header] + [
        [
            each.name,
            *(text.microseconds(each.burst_us), text.ratio(eager.burst_us / each.burst_us)),
            *(text.microseconds(each.sustained_us), text.ratio(eager.sustained_us / each.sustained_us)),
            text.ABSENT if each.peak_bytes is None else text.size(each.peak_bytes),
            *(text.error(each.error), f"{each.first_call_s:.1f} s"),
        ]
        for each in result.contenders
    ]


def terminal_text(result: Result) -> str:
    heading = f"{title(result.request)}, on {result.environment.device}"
    return "\n".join([heading, "", *_layer_lines(result), *text.columns(contenders(result), text_columns=1)])


def _layer_lines(result: Result) -> list[str]:
    rows, left = [], defaultdict(list)
    for layer in result.layers:
        if layer.ours_us and layer.pytorch_us:
            times = [*map(text.microseconds, (layer.ours_us, layer.pytorch_us))]
            ratio = text.ratio(layer.pytorch_us / layer.ours_us)
            rows.append([layer.name, layer.input, layer.fused, layer.kernel, *times, ratio])
        elif layer.why_left:
            left[layer.why_left].append(layer.name)
    header = ["layer, forward", "input", "fused", "kernel", "ours µs", "eager µs", "speed-up"]
    lines = text.columns([header, *rows], text_columns=4) if rows else []
    return [*lines, *(f"Left with PyTorch ({why}): {', '.join(names)}" for why, names in left.items()), ""]


def sheet_rows(result: Result) -> list[dict[str, object]]:
    """A row for each contender, then one for each layer."""
    rows = [*map(asdict, result.contenders), *map(asdict, result.layers)]
    columns = dict.fromkeys(name for row in rows for name in row)
    return [columns | row for row in rows]

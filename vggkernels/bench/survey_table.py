"""A survey of real layers as rows of text."""

from __future__ import annotations

import statistics

from vggkernels.bench.measuring.survey import Duel, RealLayer, Survey
from vggkernels.bench.outputs import text

Table = list[list[str]]  # the header first


def by_mode(survey: Survey) -> dict[str, list[Duel]]:
    modes = dict.fromkeys(duel.mode for duel in survey.duels)
    return {mode: [duel for duel in survey.duels if duel.mode == mode] for mode in modes}


def summary(survey: Survey) -> Table:
    rows = [["Speed-up over cuDNN", "Layers", "Geometric mean", "Worst", "Median", "Best", "Lost"]]
    for mode, duels in by_mode(survey).items():
        ratios = [duel.speedup for duel in duels]
        figures = (figure(ratios) for figure in (statistics.geometric_mean, min, statistics.median, max))
        rows.append([mode, str(len(ratios)), *map(text.ratio, figures), str(sum(ratio < 1 for ratio in ratios))])
    return rows


def each_layer(survey: Survey) -> Table:
    """The layer with the worst loss comes first."""
    modes = by_mode(survey)
    layers = sorted(zip(*modes.values(), strict=True), key=lambda duels: min(duel.speedup for duel in duels))
    return [
        ["Layer", "Shape", *modes],
        *([duels[0].layer.name, _shape(duels[0].layer), *map(_result, duels)] for duels in layers),
    ]


def terminal_text(survey: Survey) -> str:
    return "\n".join([*text.columns(each_layer(survey), 2), "", *text.columns(summary(survey), 1)])


def _result(duel: Duel) -> str:
    return f"{text.ratio(duel.speedup)} ({text.microseconds(duel.ours.median_us)} µs)"


def _shape(layer: RealLayer) -> str:
    def sides(values: list[int]) -> str:
        return "×".join(map(str, values))

    notes = [f"{layer.batch} of {sides(layer.size)}", f"{layer.inputs} → {layer.outputs}", sides(layer.filter)]
    notes += [f"{name} {sides(steps)}" for name in ("stride", "dilation") if max(steps := getattr(layer, name)) > 1]
    return ", ".join(notes + [f"{layer.groups} groups"] * (layer.groups > 1) + ["transposed"] * layer.transposed)

"""The ladder as a picture."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from vggkernels.bench.outputs import text
from vggkernels.study.figures import INK, PLAIN_NUMBERS, PRECISION_COLORS, finish, new_figure
from vggkernels.study.ladder import Ladders, Rung


def ladder_chart(ladders: Ladders, title: str, note: str) -> Figure:
    columns = min(len(ladders), 2)
    rows = -(-len(ladders) // columns)
    heights = [max(map(len, [*ladders.values()][row * columns :][:columns])) for row in range(rows)]
    figure = new_figure(2 + 5.5 * columns, 1.3 + sum(0.8 + 0.23 * height for height in heights), title)
    grid = figure.add_gridspec(rows, columns, height_ratios=heights)
    for number, ((layer, batch), rungs) in enumerate(ladders.items()):
        axes = figure.add_subplot(grid[number])
        axes.set_title(f"{layer}, batch {batch}", fontweight="bold")
        _panel(axes, rungs)
    every = [rung for rungs in ladders.values() for rung in rungs]
    legend: list[Line2D | Patch] = [
        Patch(color=PRECISION_COLORS[name], label=name) for name in dict.fromkeys(rung.precision for rung in every)
    ]
    if any(rung.vendor_us for rung in every):
        legend.append(
            Line2D([], [], label="cuDNN or cuBLAS, same precision", marker="|", ms=12, mew=2, color=INK, ls="none")
        )
    finish(figure, legend, note)
    return figure


def _panel(axes: Axes, rungs: Sequence[Rung]) -> None:
    times = [time for rung in rungs for time in (rung.time_us, rung.vendor_us) if time]
    least, most = min(times) / 2, max(times)
    axes.set(xscale="log", xlim=(least, most * (most / least) ** 0.25), ylim=(len(rungs) - 0.5, -0.5), xlabel="µs")
    axes.set_yticks(range(len(rungs)), [rung.step for rung in rungs], fontsize=9)
    axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    for place, rung in enumerate(rungs):
        axes.barh(place, rung.time_us, 0.7, color=PRECISION_COLORS[rung.precision])
        if rung.vendor_us:
            axes.vlines(rung.vendor_us, place - 0.45, place + 0.45, color=INK, linewidth=2)
        end = (max(rung.time_us, rung.vendor_us or 0), place)
        axes.annotate(text.microseconds(rung.time_us), end, (4, 0), textcoords="offset points", va="center", size=8.5)

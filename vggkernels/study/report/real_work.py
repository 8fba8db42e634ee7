"""The tables and the pictures of real layers and whole networks."""

from __future__ import annotations

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FixedLocator, NullLocator

from vggkernels.bench.measuring.survey import by_mode, each_layer, summary
from vggkernels.bench.networks import learning, network, network_table
from vggkernels.bench.outputs import text
from vggkernels.study.figures import INK, PALETTE, PLAIN_NUMBERS, Label, finish, new_figure, place_labels
from vggkernels.study.report.evidence import Evidence

TICKS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 16, 32)
LABEL_ROOM = 0.2  # of an axis, beyond the points
BAR = 0.4  # of the distance between two networks


def layer_summary(evidence: Evidence) -> str:
    header, *rows = summary(evidence.survey())
    return text.markdown(header, rows)


def every_layer(evidence: Evidence) -> str:
    survey = evidence.survey()
    header, *rows = each_layer(survey)
    return f"{text.markdown(header, rows, 2)}\n\n{survey.environment}."


def distribution(evidence: Evidence) -> Figure:
    survey = evidence.survey()
    figure = new_figure(12, 6, "Speed-up over cuDNN on layers of real networks")
    axes = figure.subplots()
    axes.set(yscale="log", xlabel="Layers, from the worst to the best in each mode", ylabel="cuDNN's time over ours")
    legend: list[Line2D] = []
    labels = []
    for (mode, races), color in zip(by_mode(survey).items(), PALETTE, strict=False):
        ratios = sorted(race.speedup for race in races)
        legend += axes.plot(range(1, len(ratios) + 1), ratios, "o", ms=3.5, color=color, label=mode)
        worst, *_, best = sorted(races, key=lambda race: race.speedup)
        labels += [Label(race.layer.name, (at, race.speedup), color) for at, race in ((1, worst), (len(races), best))]
    axes.axhline(1, color=INK, linewidth=1)
    axes.yaxis.set(major_locator=FixedLocator(TICKS), minor_locator=NullLocator(), major_formatter=PLAIN_NUMBERS)
    axes.grid(color="#ECECEC")
    axes.set_axisbelow(True)
    axes.margins(y=LABEL_ROOM)
    finish(figure, legend, f"Each mode's worst and best layer are named.\n{survey.environment}.")
    place_labels(axes, labels)
    return figure


def network_headline(evidence: Evidence) -> str:
    rows = []
    for result in evidence.networks().results:
        *peers, ours = result.contenders
        ratios = [text.ratio(peer.burst_us / ours.burst_us) for peer in peers]
        ratios += [text.ABSENT] * (not result.request.compile)
        rows.append([network_table.title(result.request), text.microseconds(ours.burst_us), *ratios])
    return text.markdown(["Network", "vk.accelerate, µs", "Against eager", "Against torch.compile"], rows)


def network_chart(evidence: Evidence) -> Figure:
    results = evidence.networks().results
    figure = new_figure(10, 1.6 + 0.5 * len(results), "Whole networks: speed-up over eager PyTorch")
    axes = figure.subplots()
    colors = dict(zip((network.ACCELERATED, network.COMPILED), PALETTE, strict=False))
    for row, (eager, *others) in enumerate(result.contenders for result in results):
        for each in others:
            place, ratio = row + BAR * (list(colors).index(each.name) - 0.5), eager.burst_us / each.burst_us
            axes.bar_label(
                axes.barh(place, ratio, BAR, color=colors[each.name]), [text.ratio(ratio)], padding=3, size=8
            )
    axes.set_yticks(range(len(results)), [network_table.title(result.request) for result in results])
    axes.set(xlabel="Eager PyTorch's time over the contender's", ylim=(len(results) - 0.5, -0.5))
    axes.axvline(1, color=INK, linewidth=1)
    axes.margins(x=LABEL_ROOM / 2)
    axes.spines[["top", "right"]].set_visible(False)
    legend = [Patch(color=color, label=name) for name, color in colors.items()]
    finish(figure, legend, f"Wall-clock time of a burst. A missing bar was not measured.\n{results[0].environment}.")
    return figure


def loss_curves(evidence: Evidence) -> Figure:
    stored = evidence.learning()
    figure = new_figure(11, 4.6, "Training with and without vk.accelerate")
    styles = (
        (network.EAGER, INK, "-"),
        (network.ACCELERATED, PALETTE[0], "--"),
        ("eager, another seed", PALETTE[1], ":"),
    )
    for axes, curves in zip(figure.subplots(1, len(stored.curves), squeeze=False).flat, stored.curves, strict=True):
        axes.set(yscale="log", xlabel="Step", ylabel=f"Loss, the mean of {learning.WINDOW} steps")
        axes.set_title(str(curves), size=10)
        steps = range(learning.WINDOW, len(curves.eager) + 1, learning.WINDOW)
        legend = [
            axes.plot(steps, learning.smoothed(losses), style, color=color, label=name)[0]
            for losses, (name, color, style) in zip(
                (curves.eager, curves.accelerated, curves.other_seed), styles, strict=True
            )
        ]
    finish(figure, legend, f"The percentages are mean relative differences between the curves.\n{stored.environment}.")
    return figure


def networks(evidence: Evidence) -> str:
    results, rows = evidence.networks().results, []
    for result in results:
        header, *own = network_table.contenders(result)
        rows += [["" if at else network_table.title(result.request), *row] for at, row in enumerate(own)]
    return f"{text.markdown(['Network', *header], rows, 2)}\n\n{results[0].environment}."

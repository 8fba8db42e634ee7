"""The figures, drawn from invented timings: every label must be readable, wherever the points fall."""

import itertools
import random
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.transforms import Bbox

from vggkernels.bench.errors import StudyError
from vggkernels.bench.layers import LAYERS, LAYOUTS, PRECISIONS, cases
from vggkernels.bench.records import Ceilings, Environment, Error, Measurement, Report, Timing, write_report
from vggkernels.study import figures, plots
from vggkernels.study.published import PUBLISHED

pytest.importorskip("textalloc")

draw = runpy.run_path(str(Path(__file__).parents[2] / "perf" / "roofline.py"))["draw"]


def invented_report(seed, batches=(1, 16), precisions=tuple(PRECISIONS)):
    chance = random.Random(seed)
    rows = []
    for layer, batch in itertools.product(LAYERS.values(), batches):
        for case in cases(layer, batch, precisions, LAYOUTS):
            bound = 3 + max(case.flop / 800e6, case.traffic_bytes / 3e6)
            times = {"ours": bound * chance.uniform(1, 2), "vendor": bound * chance.uniform(1, 4)}
            if case.precision.name == "fp32" and case.layout != "NCHW":
                times["study"] = chance.uniform(20e3, 400e3)
            problem = (layer.name, batch, case.precision.name, case.layout, case.flop, case.traffic_bytes)
            rows += [Measurement(*problem, who, "", Timing(us, 0, 9), Error(0, 0), 1) for who, us in times.items()]
    card = Environment("Example Card", True, "1.2", "13.0", "9.1.0", "2.11.0", "0.1.0", "0123abc-dirty")
    return Report("2020-01-02", card, seed, Ceilings(3000, 800, 400, 52), rows)


def marker_boxes(axes):
    boxes = []
    for line in axes.lines:
        if line.get_marker() != "None":
            radius = (line.get_markersize() + line.get_markeredgewidth()) / 2 * axes.figure.dpi / 72
            boxes += [
                Bbox([centre - radius, centre + radius]) for centre in axes.transData.transform(line.get_xydata())
            ]
    return boxes


def readable_labels(figure):
    """The labels' texts, after checking that each is inside its axes and clear of everything else."""
    figure.draw_without_rendering()
    for axes in figure.axes:
        boxes = [text.get_window_extent() for text in axes.texts]
        marks = marker_boxes(axes) + [bar.get_window_extent() for bar in axes.patches]
        for index, (text, box) in enumerate(zip(axes.texts, boxes, strict=True)):
            assert all(axes.bbox.contains(*corner) for corner in box.corners()), text
            assert box.count_overlaps(boxes[:index] + marks) == 0, text
    parts = [axes.get_tightbbox() for axes in figure.axes]
    parts += [part.get_window_extent() for part in figure.legends + figure.texts]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(parts, 2))
    assert all(figure.bbox.contains(*corner) for part in parts for corner in part.corners())
    return [text.get_text() for axes in figure.axes for text in axes.texts]


def test_the_published_points_follow_from_the_published_table():
    study = [row for row in PUBLISHED if row.contender == "study"]
    assert [row.intensity for row in study] == pytest.approx([0.58, 218, 0.45, 0.63], rel=0.02)
    assert [row.gflops for row in study] == pytest.approx([30.5, 21.2, 1.53, 0.49], rel=0.02)


def test_titan_v_labels():
    assert len(readable_labels(plots.titan_v_roofline())) == 7


@pytest.mark.parametrize(("batches", "precisions", "labels"), [((1, 16), PRECISIONS, 40), ((1, 2, 3, 4), ["fp32"], 32)])
def test_measured_labels(batches, precisions, labels):
    assert len(readable_labels(plots.measured_roofline(invented_report(1, batches, precisions)))) == labels


def test_a_picture_comes_out_the_same_each_time(tmp_path):
    for name in ("one.png", "two.png"):
        figures.save(plots.titan_v_roofline(), tmp_path / name)
    assert (tmp_path / "one.png").read_bytes() == (tmp_path / "two.png").read_bytes()


@pytest.mark.parametrize("plot", [plots.measured_roofline, plots.speedup_chart])
def test_names_that_look_like_formulas_stay_text(plot, tmp_path):
    report = invented_report(1, [1], ["fp16"])
    rows = [replace(row, layer=f"${row.layer}_$", precision="$^$") for row in report.measurements]
    figure = plot(replace(report, environment=replace(report.environment, device="$x_$"), measurements=rows))
    figures.save(figure, tmp_path / "plot.svg")
    assert all(name in (tmp_path / "plot.svg").read_text("utf-8") for name in ("$x_$", "$Conv1_$", "$^$"))


def test_the_speedup_chart_shows_every_case_and_losses_hang_down():
    report = invented_report(2)
    ratios = sorted(report.speedup(row) for row in report.of("ours"))
    figure = plots.speedup_chart(report)
    assert ratios[0] < 0.9
    assert sorted(map(float, readable_labels(figure))) == pytest.approx(ratios, abs=0.006)
    assert sorted(1 + bar.get_height() for axes in figure.axes for bar in axes.patches) == pytest.approx(ratios)


def test_the_script_writes_three_pictures_beside_the_report(tmp_path):
    write_report(invented_report(3, [1], ["fp16"]), tmp_path / "h100.json")
    assert draw([str(tmp_path / "h100.json")]) == 0
    pictures = {path.name for path in tmp_path.iterdir() if path.read_bytes().startswith(b"\x89PNG")}
    assert pictures == {"roofline-titan-v.png", "roofline-h100.png", "speedup-h100.png"}


def test_a_report_without_ceilings_is_refused_and_nothing_is_drawn(tmp_path):
    write_report(replace(invented_report(3), ceilings=None), tmp_path / "run.json")
    with pytest.raises(StudyError, match="no measured ceilings"):
        draw([str(tmp_path / "run.json")])
    assert not list(tmp_path.glob("*.png"))

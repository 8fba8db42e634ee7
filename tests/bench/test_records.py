"""The measurement file, and the tables made from it."""

import codecs
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vggkernels.bench.errors import StudyError
from vggkernels.bench.outputs.destination import report_name
from vggkernels.bench.outputs.table import terminal_table
from vggkernels.bench.records import Error, Timing, read_report, write_report
from vggkernels.study.comparison import markdown_tables

# Every later release must read this text. Never edit it: add another for a new format. The figures are invented.
FORMAT_1 = """{
 "format": "vggkernels-measurements", "version": 1, "date": "2020-01-02", "seed": 3,
 "environment": {"device": "Example Card", "gpu": true, "driver": "1.2", "cuda": "13.0", "cudnn": "9.1.0",
                 "torch": "2.11.0", "vggkernels": "0.1.0"},
 "ceilings": {"copy_gbs": 1000.0, "fp16_tflops": 400.0, "tf32_tflops": 200.0, "fp32_tflops": 25.0},
 "measurements": [
  {"layer": "Conv1", "batch": 1, "precision": "fp32", "layout": "NHWC", "flop": 4000000000, "traffic_bytes": 20000000,
   "contender": "study", "kernel": "tn=32", "time": {"median_us": 50000.0, "spread": null, "samples": 1},
   "error": {"norm": 4e-07, "worst": 9e-07}, "error_limit": 1e-05, "eager_time": null, "time_without_overlap": null},
  {"layer": "Conv1", "batch": 1, "precision": "fp32", "layout": "NCHW", "flop": 4000000000, "traffic_bytes": 20000000,
   "contender": "ours", "kernel": "tiled", "time": {"median_us": 40.0, "spread": 0.01, "samples": 9},
   "error": {"norm": 2e-07, "worst": 3e-07}, "error_limit": 1e-06,
   "eager_time": {"median_us": 50.0, "spread": 0.02, "samples": 9},
   "time_without_overlap": {"median_us": 44.0, "spread": 0.01, "samples": 9}},
  {"layer": "Conv1", "batch": 1, "precision": "fp32", "layout": "NCHW", "flop": 4000000000, "traffic_bytes": 20000000,
   "contender": "vendor", "kernel": "cuDNN bare", "time": {"median_us": 100.0, "spread": 0.0, "samples": 9},
   "error": {"norm": 0.001, "worst": 0.002}, "error_limit": null,
   "eager_time": {"median_us": 110.0, "spread": 0.02, "samples": 9}, "time_without_overlap": null}
 ]
}
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "report.json"
    path.write_text(FORMAT_1)
    return path


def test_format_1_opens(path):
    report = read_report(path)
    study, ours, vendor = report.measurements
    assert (report.environment.device, report.ceilings.tf32_tflops, report.seed) == ("Example Card", 200, 3)
    assert (ours.time, ours.tflops, ours.gbs, ours.intensity) == (Timing(40, 0.01, 9), 100, 500, 200)
    assert [report.speedup(row) for row in (study, ours, vendor)] == [0.002, 2.5, 1]
    assert report.failures == []  # the vendor's large error is not ours to judge


def test_a_report_with_an_invalid_output_survives_writing(path):
    report = read_report(path)
    report.measurements[1] = replace(report.measurements[1], error=Error(None, None))
    write_report(report, path)
    assert read_report(path) == report
    assert read_report(path).failures == report.of("ours")


@pytest.mark.parametrize(("mark", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")])
def test_a_file_reads_the_same_as_editors_save_it(path, mark, encoding):
    clean = read_report(path)
    path.write_bytes(mark + FORMAT_1.replace("\n", "\r\n").encode(encoding))
    assert read_report(path) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2, and this release reads up to 1"),
        ('"version": 1', '"version": "one"', r"Expected `int`, got `str` - at `\$.version`"),
        ("vggkernels-measurements", "other", "not a vggkernels measurement file"),
        (" ]\n}", "", "not valid JSON"),
        ('"seed": 3,', "", "missing required field `seed`"),
        ('"median_us": 40.0', '"median_us": 0', r"median_us must be positive - at `\$.measurements\[1\].time`"),
        ('"median_us": 40.0', '"median_us": NaN', r"median_us must be positive - at `\$.measurements\[1\].time`"),
        ('"spread": 0.0,', '"spread": Infinity,', r"finite number >= 0 - at `\$.measurements\[2\].time.spread`"),
        ('"batch": 1', '"batch": true', r"got `bool` - at `\$.measurements\[0\].batch`"),
        ('"ours"', '"theirs"', r"'theirs' - at `\$.measurements\[1\].contender`"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(path, old, new, message):
    path.write_text(FORMAT_1.replace(old, new))
    with pytest.raises(StudyError, match=f"report.json .*{message}"):
        read_report(path)


def members(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from members(node[key])


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.data(), st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "x", [], [1], {}]))
def test_any_changed_value_is_refused_or_gives_tables(tmp_path_factory, data, value):
    document = json.loads(FORMAT_1)
    node, key = data.draw(st.sampled_from(list(members(document))))
    node[key] = value
    path = tmp_path_factory.getbasetemp() / "changed.json"
    path.write_text(json.dumps(document))
    try:
        report = read_report(path)
        outcome, expected = terminal_table(report) + markdown_tables(report), "Measured on"
    except StudyError as error:
        outcome, expected = str(error), "changed.json"
    assert expected in outcome


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(StudyError, match="No space left"):
        write_report(read_report(path), path)
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], FORMAT_1)


def test_writing_through_a_link_keeps_the_link(path):
    link = path.with_name("link.json")
    link.symlink_to(path)
    write_report(replace(read_report(path), seed=4), link)
    assert (link.is_symlink(), read_report(path).seed) == (True, 4)


@pytest.mark.parametrize(
    ("device", "name"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA H100 PCIe", "h100-pcie"), ("NVIDIA GeForce RTX 4090", "rtx-4090")],
)
def test_each_card_has_its_own_file(path, device, name):
    assert report_name(replace(read_report(path).environment, device=device)) == f"{name}.json"


def test_the_terminal_table_has_the_figures_and_fits(path):
    report = read_report(path)
    assert "fp32 NCHW ours: tiled 40.0 1.0% 100 500 2.0e-07 2.50x ok" in " ".join(terminal_table(report).split())
    report.measurements[1] = replace(report.measurements[1], kernel="long " * 40)
    assert max(map(len, terminal_table(report).splitlines())) <= 110


def test_the_markdown_tables_have_every_kind_of_figure(path):
    text = " ".join(markdown_tables(read_report(path)).split())
    for figures in ("40.0 | 100.0 | 2.50× | 100 | 500 | 2.0e-07", "50.0 | 110.0 | 2.20×", "40.0 | 44.0 | 1.10×"):
        assert f"| Conv1 | fp32 NCHW | 1 | {figures} |" in text
    assert "| Conv1 | fp32 NHWC | 1 | 50,000 | 100.0 | 0.0020× |" in text
    assert "1,000 GB/s" in text


def test_the_table_is_followed_by_each_plans_whole_name():
    report = read_report(Path(__file__).parents[2] / "reports" / "h100.json")
    printed = " ".join(terminal_table(report).split())
    assert all(row.kernel in printed for row in report.of("ours"))
    assert "..." not in printed

"""The documents' tables and the report's pictures."""

import csv
import random
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from test_plots import invented_report, readable_labels

from vggkernels.planning import cost
from vggkernels.planning.machine import H100, MACHINES
from vggkernels.report import claims
from vggkernels.report.documents import DOCUMENTS, PICTURES, PLACE, TABLES, drawn, refreshed
from vggkernels.report.evidence import Evidence
from vggkernels.study import counters
from vggkernels.study.ladder import SWITCHES
from vggkernels.study.layers import PRECISIONS, Case
from vggkernels.study.measure import record
from vggkernels.study.records import Error, Timing, read_report, write_report
from vggkernels.study.suites import SUITES

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", DOCUMENTS)
def test_the_documents_follow_the_stored_measurements(name):
    assert (ROOT / name).read_text("utf-8") == refreshed(ROOT / name, Evidence(ROOT / "reports")), "run perf/report.py"


def test_every_table_and_picture_has_its_place():
    places = {place[2] for name in DOCUMENTS for place in PLACE.finditer((ROOT / name).read_text("utf-8"))}
    assert places == {*TABLES, *PICTURES}


@pytest.fixture(scope="module")
def invented(tmp_path_factory):
    """A folder of measurements in which everything took 1.25 times what the model says."""
    folder, chance, comparison = tmp_path_factory.mktemp("reports"), random.Random(0), invented_report(0)
    write_report(comparison, folder / "h100.json")
    for name in ("h100-layers.json", "h100-networks.json"):
        shutil.copy(ROOT / "reports" / name, folder)
    for suite, trials in SUITES.items():
        rows, lines = [], [(counters.TRIAL, *counters.METRICS)]
        for trial in trials(H100):
            model, case = trial.prediction(H100), trial.case
            time = 1.25 * model.time_us if model else 5 + case.flop / 4e7
            row = record(case, "trial" if model else "vendor", str(trial.kernel), Timing(time, 0, 9), Error(0, 0))
            rows.append(replace(row, step=trial.step, prediction=model))
            read = model.dram_read_bytes if model else case.operand_bytes
            moved = (read, 0, case.output_bytes, read * chance.uniform(2, 9), read * 20)
            lines.append((counters.label(*case.key, trial.step), time * 1e3, *moved, 50, 10, 100, 1))
        write_report(replace(comparison, ceilings=None, measurements=rows), folder / f"h100-{suite}.json")
        with (folder / f"h100-{suite}.csv").open("w") as file:
            csv.writer(file).writerows(lines)
    return folder


def test_every_table_is_made_from_a_full_set(invented):
    made = {name: table(Evidence(invented)) for name, table in TABLES.items()}
    assert not [name for name, table in made.items() if "Not measured" in table]
    assert made["verdicts"].count("**") == 2 * 10
    assert "| all | 110 | 20.0% |" in made["time_error"]
    assert made["time_error"].endswith("on 80 of 80 shapes, and 0% slower at worst.")
    assert "| all | 110 | 0.0% |" in made["dram_error"]


@pytest.mark.parametrize("stored", [False, True])
def test_every_picture_is_readable(invented, stored):
    figures = dict(drawn(Evidence(ROOT / "reports" if stored else invented)))
    assert [path.name for path in figures] == list(PICTURES)
    assert sum(len(readable_labels(figure)) for figure in figures.values()) > 100


def test_a_changed_measurement_changes_the_text_and_the_verdict(invented, tmp_path):
    shutil.copytree(invented, tmp_path, dirs_exist_ok=True)
    document = tmp_path / "README.md"
    document.write_text("Kept.\n<!-- ladder -->\nstale\n<!-- end -->\n")
    document.write_text(refreshed(document, Evidence(tmp_path)))
    assert document.read_text().startswith("Kept.\n<!-- ladder -->\n\n| Time")
    assert "branch. **Holds" in claims.verdicts(Evidence(tmp_path))

    report = read_report(tmp_path / "h100-ladder.json")
    slow = [
        replace(row, time=Timing(1e6, 0, 9)) if row.step == SWITCHES["zero_line"] else row
        for row in report.measurements
    ]
    write_report(replace(report, measurements=slow), tmp_path / "h100-ladder.json")
    assert refreshed(document, Evidence(tmp_path)) != document.read_text()
    assert "branch. **Does not hold" in claims.verdicts(Evidence(tmp_path))


def test_a_figure_of_a_plan_that_is_not_chosen_is_named(tmp_path):
    def chosen(row):
        return str(cost.choose(Case(row.shape, row.batch, PRECISIONS[row.precision], row.layout).problem, H100))

    report = read_report(ROOT / "reports" / "h100.json")
    rows = [
        replace(row, kernel="other" if row.case == ("Conv2", 1, "bf16", "NCHW") else chosen(row))
        for row in report.of("ours")
    ]
    write_report(replace(report, measurements=[*rows, *report.of("vendor")]), tmp_path / "h100.json")
    assert TABLES["headline"](Evidence(tmp_path)).endswith("planner's choice: Conv2 at batch 1 in bf16.")


def test_a_validation_of_another_model_is_named(invented, monkeypatch):
    monkeypatch.setitem(MACHINES, "h100", replace(H100, kernel_costs=replace(H100.costs, tap_ns=500)))
    assert "another version of the model" in TABLES["time_error"](Evidence(invented))


def test_what_was_not_measured_is_said(tmp_path):
    assert claims.verdicts(Evidence(tmp_path)).count("Not measured: `python perf/") == 10
    assert [path.name for path, _ in drawn(Evidence(tmp_path))] == ["roofline-titan-v.png"]


def test_the_roofline_script_finds_its_files_among_the_stored_ones(tmp_path, monkeypatch):
    for path in (ROOT / "reports").glob("*.json"):
        shutil.copy(path, tmp_path)
    draw = runpy.run_path(str(ROOT / "perf" / "roofline.py"))["draw"]
    monkeypatch.setitem(draw.__globals__, "REPORTS", tmp_path)
    assert draw([]) == 0
    assert {path.stem for path in tmp_path.glob("*.png")} == {"roofline-titan-v", "roofline-h100", "speedup-h100"}

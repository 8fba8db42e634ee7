"""The documents' tables and the report's pictures."""

import csv
import random
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image
from test_plots import invented_report, readable_labels

from vggkernels import cli
from vggkernels.bench.layers import LAYERS
from vggkernels.bench.measuring.measure import record
from vggkernels.bench.networks.decodes import DECODES, Decoder, Decodes
from vggkernels.bench.records import Error, Timing, read_report, write_report
from vggkernels.planner.machine import H100
from vggkernels.study import counters
from vggkernels.study.figures import FINGERPRINT, fingerprint
from vggkernels.study.report import claims, lessons
from vggkernels.study.report.documents import DOCUMENTS, PICTURES, PLACE, TABLES, drawn, refreshed
from vggkernels.study.report.evidence import Evidence
from vggkernels.study.steps import SOURCES, WINOGRAD, ZERO_LINE
from vggkernels.study.suites import SUITES

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", DOCUMENTS)
def test_the_documents_follow_the_stored_measurements(name):
    assert (ROOT / name).read_text("utf-8") == refreshed(ROOT / name, Evidence(ROOT / "reports")), "run perf/report.py"


@pytest.fixture(scope="module")
def stored_figures():
    return dict(drawn(Evidence(ROOT / "reports")))


def stale(figures):
    """The pictures whose file shows other words or numbers than the figure."""

    def saved(path):
        with Image.open(path) as image:
            return image.info.get(FINGERPRINT)

    return [path.name for path, figure in figures.items() if saved(path) != fingerprint(figure)]


def test_the_pictures_follow_the_stored_measurements(stored_figures):
    assert [path.name for path in stored_figures] == list(PICTURES)
    assert stale(stored_figures) == [], "run perf/report.py"


def test_no_document_has_a_table_or_a_picture_that_escapes_the_check():
    for path in {*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *(ROOT / name for name in DOCUMENTS)}:
        content = path.read_text("utf-8")
        unchecked = PLACE.sub("", content) if str(path.relative_to(ROOT)) in DOCUMENTS else content
        assert not re.search(r"^<!-- [\w.-]+ -->$|!\[.*\]\(.*\.png\)", unchecked, re.MULTILINE), path


def test_every_table_and_picture_has_its_place():
    places = {place[2] for name in DOCUMENTS for place in PLACE.finditer((ROOT / name).read_text("utf-8"))}
    assert places == {*TABLES, *PICTURES}


@pytest.fixture(scope="module")
def invented(tmp_path_factory):
    """A folder of measurements in which everything took 1.25 times what the model says."""
    folder, chance, comparison = tmp_path_factory.mktemp("reports"), random.Random(0), invented_report(0)
    raced = [replace(row, pytorch_time=row.time, graph_api_time=row.time) for row in comparison.measurements]
    write_report(replace(comparison, measurements=raced), folder / "h100.json")
    shaped = [replace(row, shape=LAYERS["Conv1"]) for row in raced]
    write_report(replace(comparison, ceilings=None, measurements=shaped), folder / "h100-fp8.json")
    decoders = [Decoder(name, time, {"cat": 45.0}) for name, time in (("eager", 4.0), ("in FP8", 1.0))]
    DECODES.write(Decodes(comparison.date, comparison.environment, decoders), folder / "h100-decodes.json")
    for name in ("h100-layers.json", "h100-networks.json", "h100-learning.json"):
        shutil.copy(ROOT / "reports" / name, folder)
    for suite, trials in SUITES.items():
        rows, lines = [], [(counters.TRIAL, *counters.METRICS, *counters.OPTIONAL_METRICS)]
        for trial in trials(H100):
            model, case = trial.prediction(H100), trial.case
            time = 1.25 * model.time_us if model else 5 + case.flop / 4e7
            row = record(case, "trial" if model else "vendor", str(trial.kernel), Timing(time, 0, 9), Error(0, 0))
            rows.append(replace(row, step=trial.step, prediction=model))
            read = model.dram_read_bytes if model else case.operand_bytes
            moved = (read, 0, case.output_bytes, read * chance.uniform(2, 9), read * 20)
            lines.append((counters.label(*case.key, trial.step), time * 1e3, *moved, 50, 10, 100, 1, 200, 3e6))
        write_report(replace(comparison, ceilings=None, measurements=rows), folder / f"h100-{suite}.json")
        with (folder / f"h100-{suite}.csv").open("w") as file:
            csv.writer(file).writerows(lines)
    return folder


def test_every_table_is_made_from_a_full_set(invented):
    made = {name: table(Evidence(invented)) for name, table in TABLES.items()}
    assert not [name for name, table in made.items() if "Not measured" in table]
    assert "| in FP8 | 1.0 | 4.00× | 45.0 dB |" in made["fp8_decodes"]
    assert made["verdicts"].count("**") == 2 * 11
    assert "| all | 110 | 20.0% |" in made["time_error"]
    # The planner models only a shortlist of plans, so it may miss the one that the model likes best.
    close, worst = re.search(r"on (\d+) of 80 shapes, and (\d+)% slower at worst", made["time_error"]).groups()
    assert (int(close) >= 78, int(worst) <= 15) == (True, True)
    assert "| all | 110 | 0.0% |" in made["dram_error"]


@pytest.mark.parametrize("stored", [False, True])
def test_every_picture_is_readable(invented, stored_figures, stored):
    figures = stored_figures if stored else dict(drawn(Evidence(invented)))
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
    slow = [replace(row, time=Timing(1e6, 0, 9)) if row.step == ZERO_LINE else row for row in report.measurements]
    write_report(replace(report, measurements=slow), tmp_path / "h100-ladder.json")
    assert refreshed(document, Evidence(tmp_path)) != document.read_text()
    assert "branch. **Does not hold" in claims.verdicts(Evidence(tmp_path))


def test_every_step_has_its_lesson_with_a_gain_and_a_counter(invented):
    assert list(lessons.LESSONS) == list(SOURCES)
    figures = re.findall(r"Conv\d [^;]+? → [^;]+?, for a gain of \*\*[\d.,]+×\*\*", lessons.lessons(Evidence(invented)))
    assert len(figures) == 2 * (len(SOURCES) - 1)


def test_winograd_would_be_credited_if_it_closed_the_gap(invented, tmp_path):
    shutil.copytree(invented, tmp_path, dirs_exist_ok=True)
    assert "algorithm. **Does not hold" in claims.verdicts(Evidence(tmp_path))
    report = read_report(tmp_path / "h100-ladder.json")
    fast = [replace(row, time=Timing(0.1, 0, 9)) if row.step == WINOGRAD else row for row in report.measurements]
    write_report(replace(report, measurements=fast), tmp_path / "h100-ladder.json")
    assert "algorithm. **Holds." in claims.verdicts(Evidence(tmp_path))


@pytest.mark.parametrize(
    ("name", "member", "pictures"),
    [
        ("h100.json", "median_us", ["roofline-h100.png", "speedup-h100.png"]),
        ("h100-ladder.json", "median_us", ["hierarchy-h100.png", "ladder-h100.png"]),
        ("h100-validation.json", "dram_read_bytes", ["model-dram-h100.png"]),
        ("h100-layers.json", "median_us", ["layers-h100.png"]),
        ("h100-networks.json", "burst_us", ["networks-h100.png"]),
    ],
)
def test_one_changed_figure_makes_its_pictures_stale(name, member, pictures, tmp_path):
    shutil.copytree(ROOT / "reports", tmp_path, dirs_exist_ok=True)
    content = (tmp_path / name).read_text()
    start = content.index('"ours"') if name == "h100.json" else 0  # the speed-ups leave out the study's kernel
    (tmp_path / name).write_text(content[:start] + content[start:].replace(f'"{member}": ', f'"{member}": 1', 1))
    figures = {tmp_path / picture: PICTURES[picture][1](Evidence(tmp_path)) for picture in pictures}
    assert stale(figures) == pictures


def test_what_was_not_measured_is_said(tmp_path):
    assert claims.verdicts(Evidence(tmp_path)).count("Not measured: `python perf/") == 11
    assert [path.name for path, _ in drawn(Evidence(tmp_path))] == ["roofline-titan-v.png"]


def test_other_output_under_a_measurements_name_counts_as_not_measured(tmp_path):
    outputs = ["--json", str(tmp_path / "h100-ladder.json"), "--csv", str(tmp_path / "h100-ladder.csv")]
    assert cli.main(["ladder", "-k", "classifier2", "--machine", "h100", *outputs]) == 0
    write_report(replace(invented_report(0), ceilings=None), tmp_path / "h100.json")
    assert claims.verdicts(Evidence(tmp_path)).count("Not measured: `python perf/") == 11
    assert [path.name for path, _ in drawn(Evidence(tmp_path))] == ["roofline-titan-v.png"]


def test_the_roofline_script_finds_its_files_among_the_stored_ones(tmp_path, monkeypatch):
    for path in (ROOT / "reports").glob("*.json"):
        shutil.copy(path, tmp_path)
    assert cli.main(["model", "-k", "classifier2", "--json", str(tmp_path / "predictions.json")]) == 0
    comparison = (tmp_path / "h100.json").read_text()
    others = {"notes": "[1]", "empty": "", "cut-off": comparison[:2000], "h100.failed": comparison}
    for name, content in (others | {"newer": comparison.replace('"version": 1', '"version": 2')}).items():
        (tmp_path / f"{name}.json").write_text(content)
    (tmp_path / "folder.json").mkdir()
    draw = runpy.run_path(str(ROOT / "perf" / "roofline.py"))["draw"]
    monkeypatch.setitem(draw.__globals__, "REPORTS", tmp_path)
    assert draw([]) == 0
    assert {path.stem for path in tmp_path.glob("*.png")} == {"roofline-titan-v", "roofline-h100", "speedup-h100"}

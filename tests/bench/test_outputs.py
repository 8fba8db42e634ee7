"""What an output may replace, and that no accident of the terminal or the disk costs a file."""

import csv
import errno
import io
import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from vggkernels import cli
from vggkernels.bench import command
from vggkernels.bench.command import exit_status
from vggkernels.bench.errors import StudyError
from vggkernels.bench.inputs.machine_file import MACHINE_FILE
from vggkernels.bench.measuring import hardware
from vggkernels.bench.networks import network, network_table
from vggkernels.bench.outputs import table, text
from vggkernels.bench.outputs.destination import PICTURE, Content, Kind, content_of, require_outputs
from vggkernels.bench.records import read_report, write_report
from vggkernels.planner.machine import H100
from vggkernels.study import counters

ROOT = Path(__file__).parents[2]
REPORTS = ROOT / "reports"
RUN = ["run", "--inputs", "8", "--outputs", "4"]
MODEL = ["model", "-k", "classifier2"]
LADDER = ["ladder", "-k", "classifier2"]
PRECIOUS = {
    "run.json": Content(Kind.RUN, gpu=True),
    "run.csv": Content(Kind.RUN, gpu=True, csv=True),
    "comparison.json": Content(Kind.COMPARISON, gpu=True),
    "trials.json": Content(Kind.TRIALS, gpu=True),
    "trials.csv": Content(Kind.TRIALS, gpu=True, csv=True),
    "survey.json": Content(Kind.SURVEY, gpu=True),
    "network.json": Content(Kind.NETWORK, gpu=True),
    "network.csv": Content(Kind.NETWORK, gpu=True, csv=True),
    "networks.json": Content(Kind.NETWORKS, gpu=True),
    "counters.csv": Content(Kind.COUNTERS, gpu=True, csv=True),
    "machine.json": Content(Kind.MACHINE),
    "list.json": Content(Kind.LAYER_LIST),
    "newer.json": Content(Kind.NEWER),
    "newer-predictions.json": Content(Kind.NEWER),
    "unknown.json": Content(Kind.NEWER),
}


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "why_no_gpu", lambda: "it is hidden")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder with each of the PRECIOUS files."""
    folder = tmp_path_factory.mktemp("stored")
    copies = {"comparison.json": ".json", "trials.json": "-sweep.json", "counters.csv": "-sweep.csv"}
    for name, suffix in (copies | {"survey.json": "-layers.json", "networks.json": "-networks.json"}).items():
        (folder / name).write_bytes((REPORTS / f"h100{suffix}").read_bytes())
    (folder / "list.json").write_bytes((ROOT / "perf" / "layers.json").read_bytes())
    run = replace(read_report(folder / "comparison.json"), ceilings=None)
    write_report(run, folder / "run.json")
    text.write_spreadsheet(table.sheet_rows(run), folder / "run.csv")
    text.write_spreadsheet(table.sheet_rows(read_report(folder / "trials.json")), folder / "trials.csv")
    result = network.NETWORKS.read(folder / "networks.json").results[0]
    network.NETWORK.write(result, folder / "network.json")
    text.write_spreadsheet(network_table.sheet_rows(result), folder / "network.csv")
    MACHINE_FILE.write(H100, folder / "machine.json")
    for name, kind, version in (
        ("newer", "measurements", 2),
        ("newer-predictions", "predictions", 2),
        ("unknown", "x", 1),
    ):
        (folder / f"{name}.json").write_text(json.dumps({"format": f"vggkernels-{kind}", "version": version}))
    return folder


def script(name, *arguments):
    entries = runpy.run_path(str(ROOT / "perf" / f"{name}.py"))
    return exit_status(lambda: (entries.get("main") or entries[name])(list(map(str, arguments))))


@pytest.mark.parametrize("name", PRECIOUS)
def test_no_flag_of_a_command_on_the_host_replaces_it(stored, name, monkeypatch, capsys):
    monkeypatch.setattr(command, "measure", pytest.fail)
    monkeypatch.setattr(network, "measure", pytest.fail)
    monkeypatch.setattr(network, "request_from", lambda _: None)
    Path("link.png").symlink_to(stored / name)
    before = (stored / name).read_bytes()
    calls = [[*each, flag] for each in (RUN, MODEL, LADDER, ["network", "vgg16"]) for flag in ("--json", "--csv")]
    statuses = [cli.main([*call, "link.png"]) for call in (*calls, [*LADDER, "--plot"])]
    statuses.append(script("compare", "-k", "classifier2", "-b", 1, "--output", stored / name))
    out, err = capsys.readouterr()
    assert (statuses, out, (stored / name).read_bytes()) == ([2] * 10, "", before)
    assert err.count("\n") == err.count(f"holds {PRECIOUS[name]}, which this command will not replace") == 10


@pytest.mark.parametrize("name", PRECIOUS)
def test_it_gives_way_only_to_its_own_kind(stored, name):
    def may(content):
        return exit_status(lambda: require_outputs([(stored / name, content)])) is None

    written = {PICTURE, Content(Kind.PREDICTIONS), *PRECIOUS.values()} - {Content(Kind.NEWER)}
    assert set(filter(may, written)) == {PRECIOUS[name]} & written


@pytest.mark.parametrize("name", PRECIOUS)
def test_it_is_known_after_an_editor_or_a_spreadsheet_saved_it(stored, name):
    content = (stored / name).read_text("utf-8-sig")
    if name.endswith(".csv"):
        csv.writer(lines := io.StringIO(), delimiter=";").writerows(csv.reader(content.splitlines()))
        content = lines.getvalue()
    else:
        content = "<<<<<<< HEAD\n" + json.dumps(json.loads(content), sort_keys=True)
    Path("saved").write_text(content, "utf-16")
    assert content_of(Path("saved")) == PRECIOUS[name]


@pytest.mark.parametrize(
    ("name", "arguments", "victim"),
    [
        ("calibrate", "out", "out"),
        ("layers", "--output out", "out"),
        ("layers", "--output out.json", "out.failed.json"),
        ("networks", "--folder .", "host-networks.json"),
        ("trials", "--folder .", "host-validation.json"),
        ("counters", "--folder .", "host-validation.csv"),
    ],
)
def test_the_scripts_for_a_gpu_follow_the_rule(stored, name, arguments, victim, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "require_gpu", lambda _: torch.device("cpu"))
    monkeypatch.setattr(hardware, "card", lambda _: H100)
    monkeypatch.setattr(counters, "find_ncu", lambda: "ncu")
    Path(victim).symlink_to(stored / "comparison.json")
    assert script(name, *arguments.split()) == 2
    assert capsys.readouterr().err.startswith(f"error: {victim} holds a full comparison's measurements from a GPU")
    assert os.listdir() == [victim]


@pytest.mark.parametrize("arguments", [RUN, MODEL, LADDER])
def test_a_command_runs_again_over_its_own_output(arguments):
    Path("out.csv").write_text("some notes, of no format")
    Path("out.csv").chmod(0o600)
    assert [cli.main([*arguments, "--json", "out.json", "--csv", "out.csv"]) for _ in range(2)] == [0, 0]
    assert Path("out.csv").read_text("utf-8-sig").startswith("name,")
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600


def test_predictions_under_the_default_name_do_not_stop_the_comparison(tmp_path):
    compare = runpy.run_path(str(ROOT / "perf" / "compare.py"))["compare"]
    compare.__globals__["REPORTS"] = tmp_path
    assert cli.main([*MODEL, "--json", "host.json"]) == 0
    assert compare(["-k", "classifier2", "-b", "1"]) == 0
    assert read_report(Path("host.json")).measurements


def test_the_hosts_timings_give_way_to_a_gpus_but_not_to_predictions():
    assert cli.main([*RUN, "--json", "out.json", "--csv", "out.csv"]) == 0
    assert cli.main([*MODEL, "--json", "out.json"]) == cli.main([*MODEL, "--csv", "out.csv"]) == 2
    require_outputs([(Path("out.json"), PRECIOUS["comparison.json"]), (Path("out.csv"), PRECIOUS["run.csv"])])


@pytest.mark.parametrize(
    "arguments",
    [
        "model --layers in.csv --csv soft",
        "model --layers soft --json hard",
        "model --machine card.json --csv here/card.json",
        "model --json new --csv dangling",
        "ladder --csv here/new.png --plot new.png",
    ],
)
def test_one_file_under_two_names_is_refused(arguments, capsys):
    Path("in.csv").write_text("inputs,outputs\n8,4\n")
    MACHINE_FILE.write(H100, Path("card.json"))
    os.link("in.csv", "hard")
    for link, target in (("soft", "in.csv"), ("here", "."), ("dangling", "new")):
        os.symlink(target, link)
    assert cli.main(arguments.split()) == 2
    assert "named twice" in capsys.readouterr().err


def full_device():
    return open("/dev/full", "w")


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def test_a_process_whose_reader_has_left_writes_its_files_and_ends_quietly():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    with closed_pipe() as pipe:
        arguments = [sys.executable, "-m", "vggkernels", *RUN, "--json", "out.json"]
        done = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE, text=True, env=environment)
    assert (done.returncode, "Error" in done.stderr) == (0, False)
    assert read_report(Path("out.json")).measurements


@pytest.mark.parametrize("arguments", [RUN, MODEL, [*LADDER, "--plot", "out.png"]])
@pytest.mark.parametrize(("stream", "status"), [(closed_pipe, 0), (full_device, 2)])
def test_streams_that_take_nothing_cost_no_file(arguments, stream, status, monkeypatch):
    with stream() as out, stream() as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        assert cli.main([*arguments, "--json", "out.json", "--csv", "out.csv"]) == status
    assert len(os.listdir()) == 2 + ("--plot" in arguments)


def test_a_terminal_without_unicode_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(terminal := io.BytesIO(), "ascii"))
    assert script("compare", "--table") == 0
    assert rb"(\xb5s)" in terminal.getvalue()


def test_a_full_disk_is_found_before_the_work(monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(command, "measure", pytest.fail)
    assert cli.main([*RUN, "--json", "out.json"]) == 2
    assert (capsys.readouterr().err, os.listdir()) == ("error: cannot write out.json: No space left on device\n", [])


def test_a_file_that_fails_late_costs_neither_the_table_nor_the_other_file(monkeypatch, capsys):
    os.mkdir("gone")
    real = command.measure
    monkeypatch.setattr(command, "measure", lambda *arguments: os.rmdir("gone") or real(*arguments))
    assert cli.main([*RUN, "--json", "gone/out.json", "--csv", "out.csv"]) == 2
    out, err = capsys.readouterr()
    assert ("TFLOP/s" in out, "cannot write gone/out.json" in err, os.listdir()) == (True, True, ["out.csv"])


def test_an_interrupt_in_the_middle_of_a_write_keeps_the_old_file(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("out.json").write_text("old")
    monkeypatch.setattr(Path, "replace", interrupt)
    assert cli.main([*MODEL, "--json", "out.json"]) == 130
    assert (capsys.readouterr().err, os.listdir(), Path("out.json").read_text()) == (
        "interrupted\n",
        ["out.json"],
        "old",
    )


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.pdf", b"%PDF"), ("a.SVG", b"<?xml"), ("a.eps", b"%!PS"), ("a.jpg", b"\xff\xd8"), ("a", b"\x89PNG")],
)
def test_a_plot_has_the_format_of_its_suffix(name, start):
    assert cli.main([*LADDER, "--plot", name]) == 0
    assert Path(name).read_bytes().startswith(start)


def test_an_unknown_suffix_is_refused_before_anything_is_written():
    assert cli.main([*LADDER, "--json", "out.json", "--plot", "out.docx"]) == 2
    assert os.listdir() == []
    with pytest.raises(StudyError, match=r"\.png, \.pdf"):
        require_outputs([(Path("out.docx"), PICTURE)])


def test_a_machines_name_stays_text_in_the_plot_the_terminal_and_the_sheet(capsys):
    import matplotlib

    MACHINE_FILE.write(replace(H100, name="=$x_$ <b>\x1b[2J"), Path("card.json"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert cli.main([*LADDER, "--machine", "card.json", "--plot", "out.svg", "--csv", "out.csv"]) == 0
    assert cli.main([*MODEL, "--machine", "card.json"]) == 0
    shown = r"=$x_$ <b>\x1b[2J"
    assert shown in "".join(ElementTree.parse("out.svg").getroot().itertext())
    assert capsys.readouterr().out.count(shown) == 2
    assert next(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))["machine"].startswith("'=$x_$")


def test_a_name_stays_text_in_markdown():
    assert text.markdown(["a|b"], [["$x_$ ~\n"]]).splitlines()[::2] == [r"| a\|b |", r"| \$x\_\$ \~\\n |"]

"""Users' own layers: from flags, and from CSV files as spreadsheets save them."""

import csv

import pytest

from vggkernels import cli
from vggkernels.planning.problem import Pair
from vggkernels.study import machine
from vggkernels.study.errors import StudyError
from vggkernels.study.layer_file import read_layers
from vggkernels.study.layers import Layer
from vggkernels.study.records import read_report

CLEAN = (
    "name,inputs,outputs,size,filter,stride,batch\nstème,3,64,224,7,2,8\nwide,64,96,17x20,1x7,,\nfc,25088,1000,,,,\n"
)
LAYERS = [
    (Layer("stème", 3, 64, Pair(224, 224), Pair(7, 7), Pair(2, 2), Pair(3, 3)), 8),
    (Layer("wide", 64, 96, Pair(17, 20), Pair(1, 7), padding=Pair(0, 3)), None),
    (Layer("fc", 25088, 1000), None),
]
SAVED = {
    "clean": CLEAN.encode(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";").replace("25088", "25.088").replace(";96", ";96,0")).encode(),
    "title and empty rows": ("My layers,,,\n\n" + CLEAN.replace("\n", ",,\n,,,\n") + "# done\n").encode(),
    "formatted numbers": CLEAN.replace("25088", '"25,088"').replace(",224", ", 224.00 ").encode(),
    "PyTorch's names": CLEAN.replace("inputs,outputs", "In Channels,out_channels").replace("1x7", '"(1, 7)"').encode(),
}


def read(tmp_path, content, notify=pytest.fail):
    (tmp_path / "layers.csv").write_bytes(content)
    return read_layers(tmp_path / "layers.csv", notify)


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_reads_as_the_clean_one(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == LAYERS


def test_an_unknown_column_is_named(tmp_path):
    notes = []
    assert read(tmp_path, b"inputs,outputs,height,width,strid\n8,8,5,6,2\n", notes.append) == [
        (Layer.vgg("line 2", 8, 8, 5, 6), None)
    ]
    assert "'strid'" in notes[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,x,8", r"line 6, column 2 \(inputs\): 'x' is not a whole number"),
        ("a,8,8.5", r"line 6, column 3 \(outputs\): '8.5' is not a whole"),
        ("a,8,1.000", "could be 1 or 1000"),
        ("a,8,", r"column 3 \(outputs\): a layer needs"),
        ("a,0,8", "not between 1 and"),
        ("a,8,8,2x2x2", r"column 4 \(size\): '2x2x2' is neither"),
        ("a,8,8,,3", r"column 4 \(size\): a convolution needs"),
        ("a,8,8,1,2", r"column 5 \(filter\): it spans 2x2"),
        ("a,8,8,9,3,1,-1", r"column 7 \(batch\)"),
        ("a,25,088,8,9,3,1,1", "line 6, column 8: '1' has no header"),
        ('"a,8,8\nb,8,8', "line 6: a quote is left open"),
    ],
)
def test_a_bad_row_is_reported_with_its_line_and_column(tmp_path, row, cause):
    with pytest.raises(StudyError, match=cause):
        read(tmp_path, f"{CLEAN}\n{row}\n".encode())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no header"),
        (b"inputs,outputs\n", "no layers"),
        (b"inputs,outputs,in_channels\n1,2,3\n", "two columns for inputs"),
        (b"PK\x03\x04\x81\x8d\x00\xd8\xd8\x00\x90", "not text|no header"),
    ],
)
def test_a_file_without_layers_is_refused(tmp_path, content, cause):
    with pytest.raises(StudyError, match=cause):
        read(tmp_path, content)


def test_run_takes_a_file_and_flags_and_writes_text_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "it is hidden")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("name,inputs,outputs,size,batch\n=1+1,8,16,6x9,\nConv1,24,5,,3\n")
    own = "--inputs 6 --outputs 4 --size 11 --filter 5x3 --stride 2 --groups 2 --dilation 1x2 --padding valid"
    assert cli.main(f"run {own} --layers in.csv -b 2 --csv out.csv --json out.json".split()) == 0
    assert "Conv1 (24 to 5), batch 3" in capsys.readouterr().out
    report = read_report(tmp_path / "out.json")
    assert [row.contender for row in report.measurements[::2]] == ["ours", "study", "study"]
    assert report.measurements[0].flop == 2 * 2 * 4 * 4 * 4 * 3 * 5 * 3
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["name"], row["batch"]) for row in rows[::2]] == [("layer", "2"), ("'=1+1", "2"), ("Conv1", "3")]
    assert read_layers(tmp_path / "out.csv", print)[0] == (report.measurements[0].shape, 2)


@pytest.mark.parametrize("action", ["run", "model"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--inputs 8", "--outputs: a layer needs"),
        ("--inputs 8 --outputs 9 --size 5 --groups 2", "--groups: 2 does not divide"),
        ("--layers absent.csv", "cannot read absent.csv"),
        ("--layers in.csv --csv ./in.csv", "named twice"),
        ("--layers in.csv --json out.json --csv absent/out.csv", "cannot write"),
    ],
)
def test_a_bad_request_changes_no_file(tmp_path, monkeypatch, capsys, action, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_bytes(SAVED["clean"])
    assert cli.main([action, *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [SAVED["clean"]]

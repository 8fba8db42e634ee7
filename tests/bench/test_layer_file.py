"""Users' own layers: from flags, and from CSV files as spreadsheets save them."""

import csv
from dataclasses import replace

import numpy as np
import pytest

from vggkernels import cli
from vggkernels.bench.errors import StudyError
from vggkernels.bench.inputs import options
from vggkernels.bench.inputs.layer_file import read_layers
from vggkernels.bench.layers import Layer
from vggkernels.bench.measuring import hardware
from vggkernels.bench.records import read_report

CLEAN = (
    "name,inputs,outputs,size,filter,stride,batch\nstème,3,64,224,7,2,8\nwide,64,96,17x20,1x7,,\nfc,25088,1000,,,,\n"
)
LAYERS = [
    Layer("stème", 3, 64, (224, 224), (7, 7), (2, 2), (3, 3), batch=8),
    Layer("wide", 64, 96, (17, 20), (1, 7), padding=(0, 3)),
    Layer("fc", 25088, 1000),
]
MARKDOWN = """# Inputs and outputs

| Name | **Inputs** | Outputs | Size (px) | Filter | Stride | Batch |
|:-----|-----------:|:-------:|---|---|---|---|
| `stème` | 3 | 64 | 224 × 224 | 7×7 | 2 | 8 |
| wide | 64 | 96 | 17, 20 | (1, 7) | | |
| fc | 25,088 | 1000 | – | | | |

These are 3 layers.
"""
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
    "titles in words": CLEAN.replace("inputs,outputs,size,filter", "Input channels,Output channels,Input size,Kernel")
    .replace("name", "Layer")
    .encode(),
    "header behind #": f"# inputs, outputs and so on\n# {CLEAN}".encode(),
    "old header in a comment": (
        "# name,outputs,inputs\n" + CLEAN.replace("\nwide", "\n# outputs,inputs\nwide")
    ).encode(),
    "quote in a comment": CLEAN.replace("\nwide", '\n# wide,"or so\nwide').encode(),
    "code fence": f"```csv\n{CLEAN}```\n".encode(),
    "Markdown": MARKDOWN.encode(),
    "Markdown without outer bars": MARKDOWN.replace("\n|", "\n").replace("|\n", "\n").encode(),
    "Markdown with some outer bars": MARKDOWN.replace("\n| wide", "\nwide").encode(),
    "Markdown with a short rule": MARKDOWN.replace("-----", "-").replace("---", "-").replace("--", "-").encode(),
    "Markdown with hidden rows": MARKDOWN.replace("\n| fc", "\n<!--\n| old | 3 | 8 |\n-->\n| fc").encode(),
    "titles with units": CLEAN.replace("inputs,outputs", "Number of input channels,Output channels (K)")
    .replace("size", "Input resolution [px]")
    .encode(),
    "aligned, with titles in words": CLEAN.replace("inputs,outputs,size", "Input channels,Output channels,Input size")
    .replace(",,,,", ",-,-,-,-")
    .replace("1x7,,", "1 x 7,-,-")
    .replace(",", "  ")
    .encode(),
    "aligned with spaces": CLEAN.replace(",,,,", ",-,-,-,-").replace(",,", ",-,-").replace(",", "   ").encode(),
}


def read(tmp_path, content, notify=pytest.fail):
    (tmp_path / "layers.csv").write_bytes(content)
    return read_layers(tmp_path / "layers.csv", notify)


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_reads_as_the_clean_one(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == LAYERS


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("between_titles", [" ", ",", ", "])
@pytest.mark.parametrize("numbers", ["%.18e", "%g", "%6.1f"])
def test_a_table_from_numpy(tmp_path, delimiter, between_titles, numbers):
    header = between_titles.join(["inputs", "outputs", "size"])
    np.savetxt(tmp_path / "t.txt", [[3, 64, 224], [25088, 10, np.nan]], numbers, delimiter, header=header, footer="end")
    layers = read_layers(tmp_path / "t.txt", pytest.fail)
    assert layers == [Layer.vgg("line 2", 3, 64, 224, 224), Layer("line 3", 25088, 10)]


COMMENTED = ["# old", "#old", "  # old", '"# old"', "// old", "//old", "/* old", "% old", "~~old~~", "#"]


@pytest.mark.parametrize("start", [*COMMENTED, "; old", ";old", ";", "-- old", "--old", "Total"])
def test_a_total_or_a_row_that_is_commented_out_is_skipped_and_named(tmp_path, start):
    notes, row = [], f"{start},3,32,224,7,2\n"
    assert read(tmp_path, f"{row}{CLEAN}{row}".encode(), notes.append) == LAYERS
    assert [note.split(": ")[-1] for note in notes] == ["skipping the comment or total on line 6"]


@pytest.mark.parametrize(
    ("title", "cell"),
    [("notes", "2"), ("Params", "9408"), ("Output size", "5x6"), ("weight", "3"), ("Batch norm", "yes"), ("#", "1")],
)
def test_a_column_of_notes_is_ignored_and_named(tmp_path, title, cell):
    notes, content = [], f"{title},inputs,outputs,height,width\n{cell},8,8,5,6\n"
    assert read(tmp_path, content.encode(), notes.append) == [Layer.vgg("line 2", 8, 8, 5, 6)]
    assert repr(title) in notes[0]


NEAR_MISSES = {
    "stride": "strides strid stirde stride_h S",
    "filter": "filters kernel_sizes kernel_h K fitler",
    "padding": "paddings pading pad_w P",
    "dilation": "dilations dil dialation",
    "groups": "group n_groups",
    "height": "hieght heigth hight",
    "width": "widht",
    "batch": "batches bacth N",
    "size": "sizes szie resolution input_shape",
}


@pytest.mark.parametrize(("field", "title"), [(f, title) for f, all in NEAR_MISSES.items() for title in all.split()])
def test_a_near_miss_of_a_column_is_refused(tmp_path, field, title):
    with pytest.raises(StudyError, match=f"line 1, column 3: '{title}' is not a known column. Name it {field} "):
        read(tmp_path, f"inputs,outputs,{title}\n8,8,2\n".encode())


def from_flags(*words):
    parser = options.Parser()
    options.add_workload_options(parser, batches="1", own_layers=True)
    flags = parser.parse_args(["--inputs", "8", "--outputs", "8", "--size", "9", *words])
    return options.workloads_from(flags, pytest.fail)[0][0]


def from_cells(tmp_path, **cells):
    cells = {"inputs": "8", "outputs": "8", "size": "9"} | cells
    return read(tmp_path, f"{';'.join(cells)}\n{';'.join(cells.values())}\n".encode())[0]


@pytest.mark.parametrize(
    ("text", "pair"),
    [
        *((text, (540, 960)) for text in ("540x960", "540,960", "540, 960", "540 960", "540 × 960", "540*960")),
        *((text, (540, 960)) for text in ("(540, 960)", "(540,960)", "[540 960]", "(540x960)", "540.0,960.0")),
        *((text, (1024, 1024)) for text in ("1024", "1,024", "1.024", "1\u202f024", "1024,00", "1,024E+03", "(1024,)")),
        ("224 224", (224, 224)),
        ("64,128", (64, 128)),
        ("1,7", (1, 7)),
        ("(1,280)", (1, 280)),
        ("1,080x1,920", (1080, 1920)),
    ],
)
def test_a_pair_is_read_as_a_pair(tmp_path, text, pair):
    assert from_cells(tmp_path, size=text).size == pair
    assert from_flags("--size", text).size == from_flags("--size", *text.split(" ")).size == pair


@pytest.mark.parametrize("text", ["1,280", "16 384", "540.960", "224-256", "224..256", "224²", "3,224,224", "7,", "()"])
def test_an_unclear_pair_is_refused_by_name(tmp_path, text):
    with pytest.raises(StudyError, match=r"column 3 \(size\): "):
        from_cells(tmp_path, size=text)
    with pytest.raises(StudyError, match="--size: "):
        from_flags("--size", text)


def test_a_comma_before_zero_is_a_pair_in_a_flag_and_may_be_decimal_in_a_cell(tmp_path):
    assert from_flags("--padding", "3,0").padding == from_cells(tmp_path, padding="3, 0").padding == (3, 0)
    decimal = from_cells(tmp_path, size="9,0", padding="3,0")
    assert (decimal.size, decimal.padding) == ((9, 9), (3, 3))
    assert from_cells(tmp_path, padding="0,0").padding == (0, 0)
    with pytest.raises(StudyError, match="'3,0' could be 3 or 3x0"):
        from_cells(tmp_path, padding="3,0")
    with pytest.raises(StudyError, match="--stride: '0' is not between"):
        from_flags("--stride", "2,0")


def test_a_list_and_a_grouped_number_are_not_taken_for_each_other(tmp_path):
    assert from_flags("--inputs", "25,088").inputs == 25088
    for flag, text in (("--inputs", "64,128"), ("--outputs", "128 256"), ("--batch", "1,024")):
        with pytest.raises(StudyError, match=f"{flag}: .*'{text}'"):
            from_flags(flag, text)
    with pytest.raises(StudyError, match="'64,128' looks like a list"):
        from_cells(tmp_path, batch="64,128")
    with pytest.raises(StudyError, match=r"\(height\): '224 224' is not one side"):
        from_cells(tmp_path, size="", height="224 224", width="224")


def test_an_empty_first_cell_or_a_dash_is_no_comment(tmp_path):
    assert len(read(tmp_path, b"name;inputs;outputs\n;8;4\n--;8;4\n")) == 2


@pytest.mark.parametrize("field", ["inputs", "outputs"])
def test_a_cell_of_channels_may_group_its_digits_but_hold_no_list(tmp_path, field):
    for number in (1280, 4096, 8192, 9216, 10240, 12544, 16384, 18432, 32768, 50176, 100352):
        assert getattr(from_cells(tmp_path, **{field: f"{number:,}"}), field) == number
    for text in ("64,128", "64 128", "128,256", "64,512", "96,192", "100,200", "64,128,256"):
        with pytest.raises(StudyError, match=rf"\({field}\): '{text}' looks like a list"):
            from_cells(tmp_path, **{field: text})


@pytest.mark.parametrize(
    ("content", "pair"),
    [
        ("size,filter,stride\n8,8,540,960,3", "540,960"),
        ("size,stride\n8,8,960,540", "960,540"),
        ("size,name\n8,8,224,224", "224,224"),
        ("size,notes\n8,8,540,960", "540,960"),
        ("size,batch\n8,8,540,960,", "540,960"),
        ("size,filter,stride\n8,8,17,3,1\n8,8,17x17,1,7,", "1,7"),
    ],
)
def test_a_pair_that_spills_into_the_next_column_is_refused(tmp_path, content, pair):
    with pytest.raises(StudyError, match=f"{pair} may be one pair"):
        read(tmp_path, f"inputs,outputs,{content}\n".encode())


def test_large_filters_are_no_spill(tmp_path):
    layers = read(tmp_path, b"inputs,outputs,size,filter,\n3,8,224,32,\n8,8,7,7\n8,8,28x28,28\n")
    assert [layer.filter for layer in layers] == [(32, 32), (7, 7), (28, 28)]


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
        (b"inputs,outputs,size,stride,strides\n8,8,9,1,2\n", "'strides' is not a known column"),
        (b"inputs,outputs,size,,\n8,8,540,960,\n", "column 4: '960' has no header"),
        (b"inputs,outputs\n#REF!,8\n", "'#REF!' is not a whole number"),
        (b"inputs outputs size filter stride\n8 8 9   2\n", "line 2, 4 cells: the header has 5"),
        (b"# inputs outputs\n8 4\n# outputs inputs\n8 4\n", "line 3: a second header"),
        (b"PK\x03\x04\x81\x8d\x00\xd8\xd8\x00\x90", "not text|no header"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, content, cause):
    with pytest.raises(StudyError, match=cause):
        read(tmp_path, content)


def test_run_takes_a_file_and_flags_and_writes_text_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "why_no_gpu", lambda: "it is hidden")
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
    assert read_layers(tmp_path / "out.csv", print)[0] == replace(report.measurements[0].shape, batch=2)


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

"""Machine files, as `perf/calibrate.py` writes them and as people edit them."""

import json
from dataclasses import asdict, replace

import pytest

from vggkernels import cli
from vggkernels.bench.errors import StudyError
from vggkernels.bench.inputs.machine_file import MACHINE_FILE
from vggkernels.planner.machine import H100, MACHINES

# Every later release must read this text. The figures are invented.
MACHINE_FORMAT_1 = """{"format": "vggkernels-machine", "version": 1, "name": "Example", "source": "Invented.",
 "capability": 86, "multiprocessors": 10, "l1_bytes": 131072, "shared_bytes": 101376, "l2_bytes": 2097152,
 "clock_ghz": 1.5, "fp32_tflops": 4, "mma_tflops": 8, "dram_gbs": 200, "l2_gbs": 500, "port_gbs": 60, "line_ns": 0.7,
 "l1_latency_ns": 20, "l2_latency_ns": 150, "dram_latency_ns": 300, "launch_ns": 2000}"""


def test_a_machine_file_keeps_its_kernel_costs(tmp_path):
    card = replace(H100, kernel_costs=replace(H100.costs, tap_ns=1234.0))
    MACHINE_FILE.write(card, tmp_path / "card.json")
    assert MACHINE_FILE.read(tmp_path / "card.json") == card


def test_the_users_own_machine(tmp_path, capsys):
    path = tmp_path / "card.json"
    path.write_text(MACHINE_FORMAT_1, "utf-8-sig")
    assert MACHINE_FILE.read(path).dram_gbs == 200
    assert MACHINE_FILE.read(path).costs == H100.costs
    assert cli.main(["model", "-k", "classifier2", "--machine", str(path)]) == 0
    assert "on 1 of 10 SMs" in capsys.readouterr().out
    path.write_text(MACHINE_FORMAT_1.replace("line_ns", "x"))
    assert cli.main(["model", "--machine", str(path)]) == 2
    assert "missing required field `line_ns`" in capsys.readouterr().err


def read(tmp_path, **changes):
    members = {"format": "vggkernels-machine", "version": 1, **asdict(H100), **changes}
    (tmp_path / "card.json").write_text(json.dumps({name: value for name, value in members.items() if value != ...}))
    return MACHINE_FILE.read(tmp_path / "card.json")


@pytest.mark.parametrize("name", MACHINES)
def test_a_copy_of_a_built_in_machine_opens(tmp_path, name):
    assert read(tmp_path, **asdict(MACHINES[name]), version=1.0, comment="mine") == MACHINES[name]


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("l2_bytes", 40e6, 40_000_000),
        ("multiprocessors", 108.0, 108),
        ("multiprocessors", "108", 108),
        ("dram_gbs", 1555, 1555.0),
        *(("capability", written, 90) for written in (9, 9.0, "9.0", 90, 90.0, "90")),
        ("capability", 8.6, 86),
        ("capability", 10, 100),
        ("capability", 12.1, 121),
    ],
)
def test_a_number_is_read_as_it_was_meant(tmp_path, name, written, meant):
    value = getattr(read(tmp_path, **{name: written}), name)
    assert (value, type(value)) == (meant, type(meant))


NUMBERS = [name for name, value in vars(H100).items() if isinstance(value, int | float)]


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_in_another_unit_or_no_number_is_refused_by_name(tmp_path, name):
    right = getattr(H100, name)
    smaller = right // 1024 if isinstance(right, int) else right / (1e6 if "tflops" in name else 1e3)
    for wrong in (smaller, right * 1000, 0, -right, float("nan"), float("inf"), True, None, "40 MB", "1,5", [right]):
        with pytest.raises(StudyError, match=f"card.json .*{name}"):
            read(tmp_path, **{name: wrong})


COSTS = asdict(H100.costs)


def costs_without(*names):
    return {other: value for other, value in COSTS.items() if other not in names}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"l2_bytes": 40}, "l2_bytes"),
        ({"shared_bytes": 163}, "shared_bytes"),
        ({"multiprocessors": 107.5}, "multiprocessors"),
        ({"capability": 8.65}, "capability"),
        ({"capability": 900}, "capability"),
        ({"kernel_costs": ..., "kernel_cost": COSTS}, "`kernel_cost`: did you mean `kernel_costs`"),
        ({"kernel_costs": costs_without("box_ns", "tap_ns") | {"box_us": 1}}, "required fields `tap_ns`, `box_ns` - "),
        ({"kernel_costs": COSTS | {"tap_ns": float("nan")}}, "tap_ns must be between"),
        ({"kernel_costs": COSTS | {"tap_ns": True}}, "kernel_costs.tap_ns"),
    ],
)
def test_a_bad_member_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(StudyError, match=cause):
        read(tmp_path, **changes)


def test_a_member_that_is_given_twice_is_refused(tmp_path):
    (tmp_path / "card.json").write_text(MACHINE_FORMAT_1.replace('"name"', '"dram_gbs": 900, "name"'))
    with pytest.raises(StudyError, match="`dram_gbs` is given twice"):
        MACHINE_FILE.read(tmp_path / "card.json")

"""`python -m vggkernels run` and perf/compare.py."""

import itertools
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from vggkernels import cli, runtime
from vggkernels.bench import command
from vggkernels.bench.layers import LAYERS, PRECISIONS, Case
from vggkernels.bench.measuring import hardware, measure
from vggkernels.bench.measuring.peers import random_operands
from vggkernels.bench.records import read_report, write_report
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.runtime import timing

COMPARE = Path(__file__).parents[1] / "perf" / "compare.py"
QUICK = ["-k", "Classifier2", "-b", "1"]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "why_no_gpu", lambda: "it is hidden")


@pytest.fixture
def compare(tmp_path):
    """The script's entry point, with a scratch folder for reports/."""
    entry = runpy.run_path(str(COMPARE))["compare"]
    entry.__globals__["REPORTS"] = tmp_path
    return lambda *arguments: command.exit_status(lambda: entry(list(map(str, arguments))))


def break_the_study_kernel(monkeypatch, damage):
    real = runtime.study_kernel
    monkeypatch.setattr(runtime, "study_kernel", lambda *arguments: real(*arguments) * damage)


def test_run_on_the_host(no_gpu, tmp_path, capsys):
    path = tmp_path / "run.json"
    assert cli.main(["run", "-k", "cLaSsIfIeR2, conv2", "-b", "1,2,1", "--seed", "5", "--json", str(path)]) == 0
    out, err = capsys.readouterr()
    assert "No GPU: it is hidden" in err
    assert "tf32, fp16, bf16" in err
    assert "[4/4" in err
    assert "Conv2, batch 2" in out
    assert out.count(" ok\n") == out.count("PyTorch") == 4
    report = read_report(path)
    assert (report.seed, report.environment.gpu, report.failures) == (5, False, [])
    assert [row.case[:2] for row in report.of("study")] == [(k, b) for k in ("Classifier2", "Conv2") for b in (1, 2)]
    assert all(0 < row.error.norm < 1e-5 for row in report.measurements)


def test_the_launch_flags_reach_the_kernel(no_gpu, monkeypatch):
    launches, real = set(), runtime.study_kernel
    monkeypatch.setattr(runtime, "study_kernel", lambda *arguments: launches.add(arguments[-1]) or real(*arguments))
    assert cli.main(["run", *QUICK, "--tn=3", "--ti=5", "--tx=2", "--ty=7", "--block=64", "--grid=4"]) == 0
    assert launches == {StudyLaunch(tn=3, ti=5, tx=2, ty=7, block=64, grid=4)}


@pytest.mark.parametrize("damage", [1.0001, float("nan")])
def test_a_mismatch_is_printed_and_stored_and_fails_the_run(no_gpu, monkeypatch, tmp_path, capsys, damage):
    break_the_study_kernel(monkeypatch, damage)
    assert cli.main(["run", *QUICK, "--json", str(tmp_path / "run.json")]) == 1
    out, err = capsys.readouterr()
    assert "FAIL" in out
    assert "mismatch: Classifier2 batch 1 fp32, study" in err
    assert len(read_report(tmp_path / "run.json").failures) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required"),
        ("walk", "'walk'"),
        ("run -k Conv3", "unknown kernel 'Conv3': choose from Conv1, Conv2"),
        ("run -b 0", "at least 1, not 0"),
        ("run -b -3", "at least 1, not -3"),
        ("run -b 1,,2", "'' is not a whole number"),
        ("run -b 1.5", "'1.5' is not a whole number"),
        ("run -k Conv1 -b 1,1000000", "Conv1 batch 1000000 fp32 NHWC is too large"),
        pytest.param(f"run -b {10**400}", "is too large", id="beyond-float"),
        ("run --precision fp4", "unknown precision 'fp4'"),
        ("run --layout chwn", "unknown layout 'chwn'"),
        ("run --every-plan fp7", "unknown precision 'fp7'"),
        ("run --seed -1", "seed must be"),
        ("run --tn 33", "tn must be"),
        ("run --prec fp16", "unrecognized"),
        ("run --json missing/run.json", "cannot write missing/run.json"),
        ("run --json .", "not a regular file"),
    ],
)
def test_a_bad_request_gets_one_line_before_any_work(monkeypatch, tmp_path, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "measure", pytest.fail)
    assert cli.main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert cause in err
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


def test_every_plan_names_its_package(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    assert cli.main(["run", "--every-plan"]) == 2
    assert "nvidia-cudnn-frontend" in capsys.readouterr().err


def test_the_module_exits_with_the_status():
    result = subprocess.run([sys.executable, "-m", "vggkernels", "run", "-b", "0"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_a_gpu_step_names_the_faster_vendor_and_our_plan(monkeypatch):
    """On host tensors, with a clock that ticks once at each reading and once more in the fused call."""
    ticks = itertools.count(1)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks) * 0.01))
    monkeypatch.setattr(measure, "GraphTimer", timing.wall_timer)
    monkeypatch.setattr(measure, "EAGER_CALLS", 1)
    fused = torch._addmm_activation
    monkeypatch.setattr(torch, "_addmm_activation", lambda *operands: next(ticks) and fused(*operands))
    case = Case(LAYERS["Classifier2"], 1, PRECISIONS["fp32"], None)
    sets = random_operands(case, 1, 0, torch.device("cpu"))
    request = measure.Request([], [], [], 0, torch.device("cpu"), thorough=True)
    ours, vendor = measure._ours_and_vendor(case, sets, request, progress=pytest.fail)
    assert (ours.passed, vendor.kernel, vendor.error.within(1e-5)) == (True, "cuBLAS bare", True)
    assert all([ours.kernel, ours.eager_time, ours.time_without_overlap, vendor.eager_time])


def test_compare_stores_a_report_and_prints_it_again(no_gpu, compare, tmp_path, capsys):
    assert compare(*QUICK) == 0
    assert str(tmp_path) not in (tmp_path / "host.json").read_text()
    capsys.readouterr()
    assert compare("--table", tmp_path / "host.json") == 0
    assert "| Classifier2 | fp32 " in capsys.readouterr().out


def test_a_stored_report_outlives_a_narrower_a_failed_and_a_host_run(no_gpu, compare, tmp_path, monkeypatch, capsys):
    path = tmp_path / "host.json"
    assert compare("-k", "Classifier2") == 0
    stored = read_report(path)

    assert compare(*QUICK) == 2
    assert "--output" in capsys.readouterr().err

    break_the_study_kernel(monkeypatch, 2)
    assert compare("-k", "Classifier2") == 1
    assert read_report(tmp_path / "host.failed.json").failures
    assert read_report(path) == stored

    from_a_gpu = replace(stored, environment=replace(stored.environment, gpu=True))
    write_report(from_a_gpu, path)
    assert compare(*QUICK, "--output", path) == cli.main(["run", *QUICK, "--json", str(path)]) == 2
    assert read_report(path) == from_a_gpu


@pytest.mark.gpu
def test_compare_on_the_gpu(compare, tmp_path):
    path = tmp_path / "card.json"
    assert compare("-k", "Conv2,Classifier2", "-b", 1, "--precision=fp16", "--layout=nhwc", "--output", path) == 0
    report = read_report(path)
    assert [row.contender for row in report.measurements] == ["study", "ours", "vendor"] * 2
    assert [row.kernel.split()[0] for row in report.of("vendor")] == ["cuDNN", "cuBLAS"]
    assert all(row.error.within(1e-2) for row in report.of("vendor"))
    assert all(row.eager_time and row.time_without_overlap for row in report.of("ours"))
    assert report.environment.device == torch.cuda.get_device_name()
    assert all(row.tflops < report.ceilings.fp16_tflops for row in report.measurements)


@pytest.mark.gpu
def test_every_plan_of_the_graph_api_races_too(tmp_path):
    pytest.importorskip("cudnn")
    path = tmp_path / "run.json"
    layer = "--inputs 64 --outputs 64 --size 16 --precision fp16 --every-plan"
    assert cli.main(["run", *layer.split(), "--json", str(path)]) == 0
    (vendor,) = read_report(path).of("vendor")
    assert vendor.time == min(vendor.pytorch_time, vendor.graph_api_time, key=lambda each: each.median_us)
    assert vendor.error.within(1e-2)

"""The ladder, the other suites of trials, the counters and the calibration."""

import csv
import random
import runpy
import statistics
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from vggkernels import cli, runtime
from vggkernels.bench import command
from vggkernels.bench.errors import StudyError
from vggkernels.bench.layers import LAYERS, Layer
from vggkernels.bench.measuring import hardware, peers, trials
from vggkernels.bench.measuring.switches import computing_in
from vggkernels.bench.model.calibration import calibrate, solved
from vggkernels.bench.model.probes import probes, tiled
from vggkernels.bench.records import read_report
from vggkernels.planner.machine import H100, TITAN_V
from vggkernels.planner.study.hopper import HopperPlan, HopperStep
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.planner.study.product import ProductPlan
from vggkernels.planner.study.winograd import WinogradPlan
from vggkernels.runtime import timing
from vggkernels.study import counters
from vggkernels.study.ladder import foundations, ladder, ladder_table, measured_ladders, modelled_ladders
from vggkernels.study.steps import FULL_GRID, MMA_SYNC, SOURCES, WINOGRAD, ZERO_LINE
from vggkernels.study.suites import RIVAL, SUITES

PERF = Path(__file__).parents[2] / "perf"


def script(name, *arguments):
    main = runpy.run_path(str(PERF / f"{name}.py"))["main"]
    return command.exit_status(lambda: main(list(map(str, arguments))))


@pytest.mark.parametrize("name", LAYERS)
def test_each_step_changes_one_thing(name):
    steps = [trial for trial in ladder(LAYERS[name], 1, H100) if trial.kernel]
    assert len(steps) == (19 if LAYERS[name].is_conv else 9)
    products = [vars(trial.kernel) for trial in steps if isinstance(trial.kernel, ProductPlan)]
    assert all(len(after.items() - before.items()) == 1 for before, after in pairwise(products))
    hopper = [trial.kernel.step for trial in steps if isinstance(trial.kernel, HopperPlan)]
    assert hopper == list(HopperStep) * LAYERS[name].is_conv
    assert steps[1].step == FULL_GRID
    assert steps[1].prediction(H100).time_us < steps[0].prediction(H100).time_us / 2


def test_every_step_names_a_source_that_exists():
    assert [trial.step for trial in ladder(LAYERS["Conv1"], 1, H100) if trial.kernel] == list(SOURCES)
    for path, name in SOURCES.values():
        source = PERF.parent / path
        assert name in source.read_text() if name else source.exists(), path


def test_no_step_builds_on_winograd():
    (rungs,) = modelled_ladders(ladder(LAYERS["Conv2"], 1, H100), H100).values()
    assert [foundations(rungs)[step].step for step in (WINOGRAD, MMA_SYNC)] == [ZERO_LINE] * 2


@pytest.mark.parametrize(
    ("layer", "kernels"),
    [
        (Layer.vgg("ragged", 24, 40, 9, 30), {StudyLaunch, ProductPlan, WinogradPlan, HopperPlan}),
        (Layer.vgg("odd outputs", 24, 21, 9, 30), {StudyLaunch, ProductPlan, WinogradPlan}),
        (Layer.vgg("colours", 3, 64, 32, 32), {StudyLaunch}),
        (Layer("strided", 64, 64, (32, 32), (3, 3), (2, 2), (1, 1)), {ProductPlan}),
        (Layer("grouped", 64, 64, (32, 32), (3, 3), padding=(1, 1), groups=4), set()),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_layer_gets_the_steps_that_take_it(layer, kernels):
    offered = {type(trial.kernel) for trial in ladder(layer, 2, H100)}
    assert offered & {StudyLaunch, ProductPlan, WinogradPlan, HopperPlan} == kernels


def test_a_card_gets_the_steps_that_it_can_run():
    def last(card):
        return [str(trial.kernel) for trial in ladder(LAYERS["Conv1"], 1, card) if trial.kernel][-1]

    assert last(TITAN_V).startswith("Winograd")
    assert last(replace(H100, capability=80)).startswith("mma.sync fp16")


def test_the_modelled_ladder_is_labelled_and_drawn(tmp_path, capsys):
    files = ["--plot", str(tmp_path / "ladder.png"), "--csv", str(tmp_path / "ladder.csv")]
    assert cli.main(["ladder", "-k", "conv2", "--machine", "h200", *files]) == 0
    assert "Modelled for the H200; nothing was run" in capsys.readouterr().out
    assert (tmp_path / "ladder.png").read_bytes().startswith(b"\x89PNG")
    assert len((tmp_path / "ladder.csv").read_text().splitlines()) == 20


@pytest.mark.parametrize("suite", SUITES)
def test_each_trial_is_planned_for_the_problem_that_its_call_makes(suite):
    for case in trials.by_case(SUITES[suite](H100)):
        shapes = (*case.shapes[:2], (case.layer.outputs,))
        operands = [torch.empty_strided(shape, case.strides(shape), dtype=case.precision.dtype) for shape in shapes]

        def refuse(problem, _):
            raise LookupError(problem)

        with computing_in(case.precision), runtime.choosing(refuse), pytest.raises(LookupError) as made:
            peers.ours(case).call(*operands)
        assert made.value.args == (case.problem,)


def test_validation_has_forty_trials_and_none_on_the_studys_layers():
    judged = [trial for trial in SUITES["validation"](H100) if trial.step != RIVAL]
    assert len({trial.case for trial in judged}) >= 40
    assert not {replace(trial.case.layer, name="") for trial in judged} & {
        replace(each, name="") for each in LAYERS.values()
    }
    assert all(trial.prediction(H100) for trial in judged)


def test_a_wrong_step_fails_its_check(monkeypatch):
    """On host tensors: PyTorch stands in for the GPU's kernels, and the wall clock for graphs."""

    def stand_in(case, plan):
        scale = 1.01 if plan == ProductPlan(vectors=True) else 1
        return peers.Contender(str(plan), lambda *operands: peers.host_vendor(case.layer).call(*operands) * scale)

    monkeypatch.setattr(peers, "forced", stand_in)
    monkeypatch.setattr(trials, "gpu_timer", timing.wall_timer)
    report = trials.measure_trials(ladder(Layer("small", 64, 32), 2, H100), H100, 0, torch.device("cpu"), print)
    assert [row.step for row in report.failures] == ["vector loads"]
    (rungs,) = measured_ladders(report).values()
    assert [row[-1] for row in ladder_table(rungs)[1:]] == ["ok"] * 4 + ["FAIL"] + ["ok"] * 4
    assert all(rung.vendor_us and rung.prediction for rung in rungs)


def fake_ncu(tmp_path, output, status=0):
    (tmp_path / "output").write_text(output)
    (tmp_path / "ncu").write_text(f"#!/bin/sh\ncat '{tmp_path / 'output'}'\nexit {status}\n")
    (tmp_path / "ncu").chmod(0o755)
    return str(tmp_path / "ncu")


def test_counters_are_stored_by_trial_and_summed_over_a_calls_kernels(tmp_path):
    header = ["ID", "Host Name", "thread Domain:Push/Pop_Range", "Kernel Name", *counters.METRICS]
    header += counters.OPTIONAL_METRICS
    place = '7  "<default domain>:trial[Conv1 / batch 1 / fp16]:none:none" '
    rows = [header, [""] * 4 + ["byte"] * (len(header) - 4)]
    rows += [[0, "secret", place, "pack", "1,000", 10, 0, 1, 2, 3, 100, 0, 40, 10, 8, 1]]
    rows += [[1, "secret", place, "tiled", "3,000", "7,990", 0, 5, 6, 7, 20, 80, 360, 30, 9, 2]]
    with (tmp_path / "raw").open("w") as raw:
        csv.writer(raw, quoting=csv.QUOTE_ALL).writerows(rows)
    stored = counters.collect(fake_ncu(tmp_path, "==PROF== Connected\n" + (tmp_path / "raw").read_text()), "ladder")
    assert b"secret" not in stored
    (tmp_path / "stored.csv").write_bytes(stored)
    counted = counters.read_counters(tmp_path / "stored.csv")
    summed = counters.Counters(4000, 8000, 8006, 8, 10, 0.4, 10, 0.6, 400, 17, 3, ("pack", "tiled"))
    assert counted == {"Conv1 / batch 1 / fp16": summed}
    with pytest.raises(StudyError, match="no column Trial"):
        counters.read_counters(tmp_path / "raw")


@pytest.mark.parametrize(
    ("output", "advice"),
    [("==ERROR== ERR_NVGPUCTRPERM - no permission", "run as root"), ("==ERROR== Unknown chip", "Unknown chip")],
)
def test_a_refusal_by_ncu_says_what_to_do(tmp_path, output, advice):
    with pytest.raises(StudyError, match=advice):
        counters.collect(fake_ncu(tmp_path, output, 1), "ladder")


def test_the_scripts_say_what_they_lack(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "why_no_gpu", lambda: "it is hidden")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert script("counters") == script("trials") == script("calibrate", tmp_path / "card.json") == 2
    missing, *others = capsys.readouterr().err.splitlines()
    assert "install Nsight Compute" in missing
    assert ["needs a GPU, but it is hidden" in line for line in others] == [True, True]


@pytest.mark.gpu
def test_the_ladder_on_the_gpu(tmp_path):
    assert cli.main(["ladder", "-k", "classifier2", "--json", str(tmp_path / "ladder.json")]) == 0
    (rungs,) = measured_ladders(read_report(tmp_path / "ladder.json")).values()
    assert rungs[-1].time_us < rungs[0].time_us


def test_every_cost_has_a_probe_and_older_cards_get_only_their_own(monkeypatch):
    monkeypatch.setattr(tiled, "BACKGROUNDS", 1)
    assert set(probes(H100)) == set(vars(H100.costs))
    kernels = {type(probe.long.kernel) for own in probes(TITAN_V).values() for probe in own}
    assert kernels == {StudyLaunch, ProductPlan}


def test_the_probes_recover_the_costs_of_a_modelled_card(monkeypatch):
    monkeypatch.setattr(tiled, "BACKGROUNDS", 4)
    chance = random.Random(0)
    true = {name: value * chance.uniform(0.85, 1.15) for name, value in vars(H100.costs).items()}
    card = replace(H100, kernel_costs=replace(H100.costs, **true))
    found = solved(H100, probes(H100), cache(lambda trial: trial.prediction(card).time_us * 1e3))
    misses = [abs(value / true[name] - 1) for name, value in vars(found.costs).items() if true[name]]
    assert statistics.median(misses) < 0.01
    assert max(misses) < 0.15


@pytest.mark.gpu
def test_calibration_finds_the_memory_hierarchy(monkeypatch):
    monkeypatch.setattr(tiled, "BACKGROUNDS", 1)
    device = hardware.device()
    card = calibrate(hardware.card(device), device, "")
    assert card.l1_latency_ns < card.l2_latency_ns < card.dram_latency_ns
    assert card.port_gbs < card.dram_gbs < card.l2_gbs

"""The performance model, its command, and vk.explain."""

import csv
import json
import re
from collections import Counter, OrderedDict
from dataclasses import replace
from itertools import product
from statistics import fmean
from types import SimpleNamespace

import fuzzer
import pytest
import torch
from oracle import layer

import vggkernels as vk
from vggkernels import cli, runtime
from vggkernels.bench.layers import LAYERS, Layer, channels_last
from vggkernels.planner import selection
from vggkernels.planner.machine import H100, H200, MACHINES, TITAN_V, resembling
from vggkernels.planner.plans import Pixels
from vggkernels.planner.problem import Pair
from vggkernels.planner.registry import candidates
from vggkernels.planner.sm80.mma import bank_conflicts, mma_plans
from vggkernels.planner.study.cost import estimate_study
from vggkernels.planner.study.launch import StudyLaunch
from vggkernels.planner.study.product import ProductPlan
from vggkernels.runtime import cache, launch


def study(name, machine=H100, batch=1, **tiles):
    return estimate_study(name, StudyLaunch(**tiles), channels_last(LAYERS[name], batch).problem, machine)


def test_the_studys_launch_leaves_31_of_80_multiprocessors_idle():
    modelled = study("Conv1", TITAN_V)
    assert modelled.busy_share == 49 / 80
    assert modelled.bottleneck == "idle SMs, then L1 throughput"
    assert study("Conv1", TITAN_V, block=128).bottleneck == "L1 throughput"
    assert study("Classifier1", block=32).bottleneck == "latency"


def test_a_smaller_grid_does_the_same_work_in_more_rounds():
    assert study("Conv1", grid=7).nanoseconds == pytest.approx(7 * study("Conv1").nanoseconds, rel=0.01)


def conv1_sectors(side, channels, tn, ti):
    """The 32-byte sectors that one block of the Conv1 kernel reads, in order, with its threads in lockstep."""
    for first, dy, dx, run in product(range(0, channels, tn), (-1, 0, 1), (-1, 0, 1), range(0, channels, ti)):
        for output, i in product(range(first, first + tn), range(run, run + ti)):
            yield "weight", output, dy, dx, i // 8
            for y, x in product(range(dy, side + dy), range(dx, side + dx)):
                if 0 <= y < side and 0 <= x < side:
                    yield y, x, i // 8


@pytest.mark.parametrize("capacity", [1_000, 2_500, 6_500, 30_000])
def test_modelled_traffic_is_that_of_a_simulated_cache(capacity):
    """One size for each level of reuse: no reuse, whole sectors, the register tile, and the whole patch."""
    cache, misses = OrderedDict(), 0
    for sector in conv1_sectors(8, 48, tn=8, ti=16):
        misses += cache.pop(sector, True)
        cache[sector] = False
        if len(cache) > capacity // 32:
            cache.popitem(last=False)
    case = channels_last(Layer.vgg("small", 48, 48, 8, 8), 1)
    modelled = estimate_study("Conv1", StudyLaunch(8, 16, block=64), case.problem, replace(H100, l1_bytes=capacity))
    assert modelled.l2.traffic - case.output_bytes == pytest.approx(32 * misses, rel=0.17)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_no_plan_is_modelled_to_beat_the_roofline(precision):
    for case, plans in fuzzer.schedule(precision)[0]:
        problem = fuzzer.problem_of(case, precision)
        for modelled in filter(None, (plan.estimate(problem, H100) for plan in plans)):
            weights = problem.weight.elements * problem.dtype.bytes
            assert weights < modelled.dram.traffic
            assert modelled.dram.traffic <= modelled.l2.traffic
            assert modelled.nanoseconds > max(problem.flop / 1e6, weights / H100.dram_gbs)


def test_taps_inside_the_channel_loop_save_traffic_where_a_pass_outgrows_l1():
    def traffic(name, **switches):
        return ProductPlan(**switches).estimate(channels_last(LAYERS[name], 16).problem, H100).l2.traffic

    assert traffic("Conv2", taps_inside=True) < traffic("Conv2") / 2
    assert traffic("Conv1", taps_inside=True) == traffic("Conv1")


def test_the_studys_loads_conflict_where_rows_share_a_bank():
    def per_input(inputs):
        problem = channels_last(Layer("rows", inputs, 1024), 1).problem
        return estimate_study("Classifier1", StudyLaunch(), problem, H100).nanoseconds / inputs

    assert per_input(1024) > 1.8 * per_input(1032)


@pytest.mark.parametrize(("side", "stride"), [(14, 1), (16, 1), (20, 1), (16, 2)])
def test_modelled_bank_conflicts_are_those_of_ldmatrixs_rows(side, stride):
    layer = Layer("", 64, 64, Pair(side * stride, side * stride), Pair(3, 3), Pair(stride, stride), Pair(1, 1))
    problem = channels_last(layer, 1, "fp16").problem
    plan = next(mma_plans(problem, H100))
    plan = replace(plan, tile=Pixels(1, 8, side), patch=Pixels(1, 7 * stride + 3, (side - 1) * stride + 3))
    banks = [stride * (y * plan.patch.x + x) % 8 for y in range(8) for x in range(side)]
    passes = [max(Counter(banks[first : first + 8]).values()) for first in range(0, len(banks), 8)]
    assert bank_conflicts(plan, problem) == pytest.approx(fmean(passes), rel=0.01)


def test_a_streamed_layer_follows_the_cards_bandwidth():
    problem = channels_last(LAYERS["Classifier1"], 1, "fp16").problem
    slow, fast = (selection.choose(problem, card).estimate(problem, card) for card in (H100, H200))
    assert slow.bottleneck == "DRAM bandwidth"
    assert 1.2 < slow.nanoseconds / fast.nanoseconds < H200.dram_gbs / H100.dram_gbs


@pytest.mark.parametrize("name", ["NVIDIA H20", "NVIDIA H20-3e"])
def test_an_h20_is_modelled_with_its_slow_tensor_cores(name):
    card = resembling(name, 90, 78, H100.shared_bytes, H200.l2_bytes)
    problem = channels_last(LAYERS["Conv2"], 256, "fp16").problem
    flop = 2 * 256 * 14 * 14 * 512 * 512 * 9
    assert 120 < flop / selection.choose(problem, card).nanoseconds(problem, card) / 1e3 <= 148
    assert card.mma_tflops == 148


@pytest.mark.parametrize("known", [H100, H200])
def test_a_measured_card_keeps_its_rates(known):
    card = resembling(f"NVIDIA {known.name} NVL", 90, known.multiprocessors, known.shared_bytes, known.l2_bytes)
    assert (card.mma_tflops, card.dram_gbs, card.wgmma_slowness) == (known.mma_tflops, known.dram_gbs, 1)


@pytest.mark.parametrize("name", MACHINES)
def test_the_command_searches_for_tiles_that_fit(name, tmp_path, capsys):
    outputs = ["--csv", str(tmp_path / "m.csv"), "--json", str(tmp_path / "m.json")]
    assert cli.main(["model", "-k", "conv1", "--machine", name.upper(), "--top", "2", *outputs]) == 0
    assert "Bottleneck: idle SMs" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "m.csv").read_text("utf-8-sig").splitlines()))
    assert len(json.loads((tmp_path / "m.json").read_text())["predictions"]) == len(rows)
    for level in ("l1", "l2"):
        best = [row for row in rows if row["role"] == f"study, best in {level.upper()}"]
        assert float(best[0]["modelled_us"]) <= float(best[1]["modelled_us"]) < float(rows[0]["modelled_us"])
        assert int(best[0][f"{level}_working_set_bytes"]) <= getattr(MACHINES[name], f"{level}_bytes")
    chosen = selection.choose(channels_last(LAYERS["Conv1"], 1, "fp16").problem, MACHINES[name])
    assert next(row["kernel"] for row in rows if row["role"] == "ours") == str(chosen)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--machine a100", "unknown machine 'a100'"), ("--top 0", "at least 1"), (f"-b {10**400}", "at most")],
    ids=["machine", "top", "batch"],
)
def test_a_bad_request_to_the_model(arguments, cause, capsys):
    assert cli.main(["model", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


def test_explain_names_each_calls_kernel(device):
    x, w, b = layer((1, 8, 6, 6), 8, torch.float64, device)

    def network(image, scale):
        return vk.linear(
            vk.conv2d(image, w.requires_grad_(), b, activation="relu", pool=2).flatten(1), w.flatten(1)[:, :32] * scale
        )

    text = vk.explain(network, x, scale=2)
    assert "1. conv2d, float64, 1×8×6×6 → 1×8×2×2, 3×3 filter" in text
    assert "kernel: direct, with ReLU and 2×2 max-pool fused" in text
    assert "2. linear, float64, 1 rows, 32 → 8" in text
    assert ("on the CPU" if device == "cpu" else "computes in float64") in text
    assert "No call" in vk.explain(torch.relu, x)
    with pytest.raises(TypeError, match="must be callable"):
        vk.explain(x)


def test_explain_shows_the_models_choice(monkeypatch):
    """On host tensors, planned for an H100 and never launched."""
    x, w, b = layer((2, 64, 14, 14), 64, torch.float16, layout="nhwc")
    monkeypatch.setattr(launch, "machine_of", lambda _: H100)
    monkeypatch.setattr(cache, "_prepared", {})
    problem = channels_last(Layer.vgg("", 64, 64, 14, 14), 2, "fp16").problem
    for kernel in {plan.kernel for plan in candidates(problem, H100)}:
        monkeypatch.setattr(runtime._C, kernel, lambda *_: SimpleNamespace(start=lambda *_: None), raising=False)
    text = vk.explain(vk.conv2d, x, w, b, padding=1, activation="relu")
    first, second, *_ = selection.ranked(problem, H100)
    assert f"kernel: {first}, with ReLU fused" in text
    assert f"next: {second}" in text
    assert "bottleneck" in text


def test_a_plans_name_comes_with_a_key_and_a_short_kernel_has_no_bottleneck(capsys):
    assert cli.main(["model", "--kernel", "Conv2"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"\n\w+: a style of tile.*\n(alternate|channels|pixels): the two warpgroups", printed)
    assert "No bottleneck: its stages run in turn" in printed

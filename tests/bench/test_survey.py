"""The race on real layers, on the host's kernels where there is no GPU."""

import json
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import vggkernels as vk
from vggkernels.bench import command
from vggkernels.bench.layers import Layer
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.survey import LAYER_LIST, MODES, SURVEY

PERF = Path(__file__).parents[2] / "perf"
GROUPED = Layer("grouped", 8, 16, (9, 11), (3, 3), (2, 1), (1, 1), (1, 2), groups=2, batch=2)
UPSAMPLING = Layer("upsampling", 8, 8, (3, 4, 5), (2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1), 1, (1, 0, 0), batch=1)


@pytest.fixture
def race(tmp_path, monkeypatch, device):
    monkeypatch.setattr(hardware, "require_gpu", lambda _: torch.device(device, 0 if device == "cuda" else None))

    def run(*layers, output="survey.json"):
        listed = {"format": "vggkernels-layer-list", "version": 1, "layers": layers}
        (tmp_path / "mine.json").write_text(json.dumps(listed), "utf-8-sig")
        arguments = ["--layers", str(tmp_path / "mine.json"), "--output", str(tmp_path / output)]
        return command.exit_status(lambda: runpy.run_path(str(PERF / "layers.py"))["main"](arguments))

    return run


def test_every_listed_layer_is_a_convolution():
    layers = LAYER_LIST.read(PERF / "layers.json").layers
    assert len({layer.name for layer in layers}) == len(layers)
    assert {len(layer.size) for layer in layers} == {2, 3}


def test_each_layer_races_in_each_mode(race, tmp_path, capsys):
    assert race(asdict(GROUPED), asdict(UPSAMPLING)) == 0
    races = SURVEY.read(tmp_path / "survey.json").races
    assert [(each.mode, each.layer) for each in races] == [(m, each) for m in MODES for each in (GROUPED, UPSAMPLING)]
    assert [(len(each.kernels), len(each.errors)) for each in races[::2]] == [(1, 1), (1, 1), (3, 2)]
    assert len(json.loads((tmp_path / "survey.json").read_text())["duels"]) == len(races)
    assert "2 of 9×11, 8 → 16, 3×3, stride 2×1, dilation 1×2, 2 groups" in capsys.readouterr().out


def test_a_wrong_result_is_not_stored_as_a_good_one(race, tmp_path, monkeypatch, capsys):
    real = vk.conv2d
    monkeypatch.setattr(vk, "conv2d", lambda *operands, **options: real(*operands, **options) * 1.02)
    assert race(asdict(GROUPED)) == 1
    assert "mismatch: grouped" in capsys.readouterr().err
    assert not (tmp_path / "survey.json").exists()
    assert not any(each.passed for each in SURVEY.read(tmp_path / "survey.failed.json").races)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"groups": 0}, "batch, inputs, outputs and groups must be positive"),
        ({"size": []}, "size has one to three sides"),
        ({"filter": [30, 30]}, "'grouped' is no convolution"),
        ({"groups": 3}, "'grouped' is no convolution"),
        ({"stride": [0, 0]}, "'grouped' is no convolution"),
        ({"stride": "2"}, "Expected `array`, got `str` - at `$.layers[0].stride`"),
        ({"padding": [1, -1]}, ">= 0 - at `$.layers[0].padding[1]`"),
    ],
)
def test_a_bad_layer_is_named(race, change, cause, capsys):
    assert race(asdict(GROUPED) | change) == 2
    assert cause in capsys.readouterr().err


def test_a_listed_layer_spells_out_its_geometry(race, capsys):
    assert race({name: value for name, value in asdict(GROUPED).items() if name not in ("filter", "batch")}) == 2
    assert "missing required fields `batch`, `filter` - at `$.layers[0]`" in capsys.readouterr().err


def test_the_list_is_not_overwritten(race, capsys):
    assert race(asdict(GROUPED), output="mine.json") == 2
    assert "named twice" in capsys.readouterr().err

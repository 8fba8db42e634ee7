"""What the release 20939c8 wrote opens whole, and works."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import torch

from vggkernels import runtime
from vggkernels.bench.inputs.layer_file import read_layers
from vggkernels.bench.inputs.machine_file import find_machine
from vggkernels.bench.measuring.survey import LAYER_LIST, SURVEY
from vggkernels.bench.networks.network import NETWORK, NETWORKS
from vggkernels.bench.records import read_report
from vggkernels.cli import main
from vggkernels.compiler import policy
from vggkernels.study.counters import read_counters

STORED = Path(__file__).parent / "data" / "20939c8"
READERS = {
    "host.json": read_report,
    "gpu.json": read_report,
    "trials.json": read_report,
    "survey.json": SURVEY.read,
    "layer-list.json": LAYER_LIST.read,
    "network.json": NETWORK.read,
    "networks.json": NETWORKS.read,
    "machine.json": lambda path: find_machine(str(path)),
}
loads_programs = pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch reads no program of a later version")


def members(name):
    document = json.loads((STORED / name).read_bytes())
    return {key: value for key, value in document.items() if key not in ("format", "version")}


def assert_holds(read, stored):
    """A later release may add members."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(read[key], value)
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


@pytest.mark.parametrize("name", READERS)
def test_a_json_file_opens_whole(name):
    assert_holds(msgspec.to_builtins(READERS[name](STORED / name)), members(name))


def test_a_report_still_gives_its_speedup():
    report = read_report(STORED / "gpu.json")
    times = {each["contender"]: each["time"]["median_us"] for each in members("gpu.json")["measurements"]}
    assert not report.failures
    assert report.speedup(report.of("ours")[0]) == times["vendor"] / times["ours"]


def test_counters_open():
    counters = read_counters(STORED / "counters.csv").values()
    assert [(each.nanoseconds, each.dram_read) for each in counters] == [(20781504, 13030912), (7525568, 13087232)]


@pytest.mark.parametrize("name", ["host.csv", "predictions.csv"])
def test_a_table_of_results_serves_as_a_layers_file(name):
    layers = {replace(layer, batch=None) for layer in read_layers(STORED / name, lambda _: None)}
    assert layers == {read_report(STORED / "host.json").measurements[0].shape}


def test_the_machine_file_gives_predictions_with_the_stored_columns(tmp_path):
    """Nothing of ours reads predictions, but users' programs do."""
    layer = ["--inputs", "8", "--outputs", "16", "--size", "12x10"]
    outputs = ["--json", str(tmp_path / "new.json"), "--csv", str(tmp_path / "new.csv")]
    assert main(["model", *layer, "--machine", str(STORED / "machine.json"), *outputs]) == 0
    new, stored = json.loads((tmp_path / "new.json").read_bytes()), members("predictions.json")
    assert_holds(new["machine"], stored["machine"])
    assert new["predictions"][0].keys() >= stored["predictions"][0].keys()
    headers = [
        set(next(csv.reader(path.read_text("utf-8-sig").splitlines())))
        for path in (tmp_path / "new.csv", STORED / "predictions.csv")
    ]
    assert headers[0] >= headers[1]


@pytest.fixture
def results():
    return torch.load(STORED / "results.pt")


def test_a_saved_model_is_still_accelerated(results):
    model = torch.load(STORED / "accelerated.pt", weights_only=False)
    with policy.taking_everything(), runtime.recording() as plans:
        output = model(results["input"])
    assert len(plans) >= 2
    torch.testing.assert_close(output, results["accelerated"])


@loads_programs
@pytest.mark.parametrize("name", ["exported.pt2", "decomposed.pt2"])
def test_an_exported_program_runs(results, name):
    with torch.no_grad():
        output = torch.export.load(STORED / name).module()(results["input"])
    torch.testing.assert_close(output, results["exported"])


@loads_programs
def test_an_exported_program_trains(results):
    model = torch.export.load(STORED / "exported.pt2").module()
    model(results["input"]).sum().backward()
    torch.testing.assert_close({name: each.grad for name, each in model.named_parameters()}, results["gradients"])

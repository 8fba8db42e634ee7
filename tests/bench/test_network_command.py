"""`python -m vggkernels network`, and the examples."""

import csv
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from models import conv, package, small_vgg

from vggkernels import cli
from vggkernels.bench.networks import decodes, network
from vggkernels.compiler import policy
from vggkernels.ops import convolution
from vggkernels.study.report.fp8 import decoded_pictures

QUICK = ["--size", "8", "--seconds", "0.01", "--no-compile"]


@pytest.fixture(autouse=True)
def tiny_vgg16(monkeypatch):
    monkeypatch.setattr(package("torchvision").models, "get_model", lambda _: small_vgg())


@pytest.mark.parametrize("extra", [[], ["--backward", "--layout", "nhwc", "--precision", "bf16", "-b", "3"]])
def test_tables_and_files(extra, tmp_path, capsys):
    files = [tmp_path / "network.json", tmp_path / "network.csv"]
    with policy.taking_everything():
        assert cli.main(["network", "VGG16", *QUICK, *extra, "--json", str(files[0]), "--csv", str(files[1])]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in ("bias, ReLU, 2×2 max-pool", "burst", "sustained", "peak memory"))
    document = json.loads(files[0].read_text())
    assert [each["name"] for each in document["contenders"]] == ["eager", "vk.accelerate"]
    assert all(layer["ours_us"] > 0 < layer["pytorch_us"] for layer in document["layers"])
    names = [row["name"] for row in csv.DictReader(files[1].read_text("utf-8-sig").splitlines())]
    assert names == ["eager", "vk.accelerate", "0", "2", "5", "7"]


def test_training_is_checked_with_the_whole_batchs_statistics(monkeypatch, tmp_path, capsys):
    layers = conv(3, 8), torch.nn.BatchNorm2d(8), torch.nn.Dropout(), conv(8, 8)
    monkeypatch.setattr(package("torchvision").models, "get_model", lambda _: torch.nn.Sequential(*layers))
    arguments = ["network", "vgg16", *QUICK, "-b", "4", "--precision", "bf16", "--train", "--json", str(tmp_path / "a")]
    with policy.taking_everything():
        assert cli.main(arguments) == 0
    assert "training" in capsys.readouterr().out
    assert layers[1].num_batches_tracked > 0
    assert layers[0].weight.dtype is torch.float32
    assert all(1e-4 < each.error < 1e-2 for each in network.NETWORK.read(tmp_path / "a").contenders)


def test_lpips_is_checked_by_its_gradient(monkeypatch, tmp_path):
    arguments = ["network", "lpips", *QUICK, "--size", "16", "--backward", "--json", str(tmp_path / "lpips.json")]
    real = convolution.input_gradient
    monkeypatch.setattr(convolution, "input_gradient", lambda *each, **named: real(*each, **named) * 1.01)
    with policy.taking_everything():
        assert cli.main(arguments) == 1
    result = network.NETWORK.read(tmp_path / "lpips.json")
    assert result.contenders[0].error < 1e-4 < result.contenders[-1].error
    assert any("LPIPS distance" in layer.fused for layer in result.layers)


def test_torch_compile_takes_part_only_on_a_gpu(monkeypatch, capsys):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **options: real(model, **{"backend": "eager"} | options))
    assert cli.main(["network", "vgg16", *QUICK[:-1]]) == 0
    assert ("\ntorch.compile " in capsys.readouterr().out) == torch.cuda.is_available()
    result = network.measure(network.Request("vgg16", 1, 8, "tf32", "NCHW", False, True, 0.01, 0), print)
    assert [each.name for each in result.contenders] == ["eager", "torch.compile", "vk.accelerate"]


def test_a_wrong_result_fails(monkeypatch, capsys):
    real = convolution.forward
    monkeypatch.setattr(convolution, "forward", lambda *arguments: (real(*arguments)[0] * 1.01, None, None))
    with policy.taking_everything():
        assert cli.main(["network", "vgg16", *QUICK, "--precision", "fp32"]) == 1
    assert "mismatch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("vgg17", "unknown network 'vgg17'"),
        ("vgg16 -b 0", "--batch must be positive"),
        ("vgg16 --seconds nan", "--seconds must be positive"),
        ("vgg16 --size 1", "cannot take 1 images of size 1"),
        ("vgg16 --precision fp4", "--precision"),
        ("vgg16 --shape 3x0", "--shape"),
        ("no_such_module:net", "cannot make a model from 'no_such_module:net': ModuleNotFoundError"),
        ("torch.nn:Conv2d", "TypeError"),
        ("builtins:dict", "gives a dict"),
        ("vgg16 --shape 4,8,8", "cannot take 1 images of size 4×8×8"),
        ("vgg16 --json /", "cannot write"),
    ],
)
def test_bad_requests(arguments, cause, capsys):
    assert cli.main(["network", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["build", "MODEL"])
def test_a_users_own_model(name, monkeypatch, tmp_path, capsys):
    layers = "nn.Conv3d(4, 8, 1), nn.GroupNorm(2, 8), nn.AvgPool3d(2)"
    (tmp_path / "Own.py").write_text(f"from torch import nn\nbuild = lambda: nn.Sequential({layers})\nMODEL = build()")
    monkeypatch.syspath_prepend(tmp_path)
    with policy.taking_everything():
        assert cli.main(["network", f"Own:{name}", *QUICK, "--shape", "4x2x6x6", "--layout", "NHWC"]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in (f"Own:{name}, batch 1, 4×2×6×6", "GroupNorm", "avg_pool3d"))


def test_without_torchvision(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    assert cli.main(["network", "vgg16"]) == 2
    assert "needs a torchvision" in capsys.readouterr().err


def test_the_example_lowers_its_loss(monkeypatch, tmp_path, capsys):
    output = tmp_path / "recovered.png"
    monkeypatch.setattr(sys, "argv", ["perceptual.py", "--size", "16", "--steps", "20", "--output", str(output)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "perceptual.py"))
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 2
    assert output.read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore:vk.accelerate has left every layer")
def test_the_example_decodes_a_latent(monkeypatch, tmp_path, capsys):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    pytest.importorskip("diffusers").AutoencoderKL(**blocks, block_out_channels=(32, 32)).save_pretrained(tmp_path)
    output = tmp_path / "decoded.png"
    monkeypatch.setattr(sys, "argv", ["decode.py", "--model", str(tmp_path), "--size", "16", "--output", str(output)])
    with torch.enable_grad(), policy.taking_everything():
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "decode.py"))
    assert float(re.search(r"differ by (\S+)", capsys.readouterr().out)[1]) < 2
    assert output.read_bytes().startswith(b"\x89PNG")


def test_fp8_is_for_the_accelerated_model_and_for_inference(monkeypatch, tmp_path, capsys):
    layers = conv(3, 32), torch.nn.GroupNorm(4, 32), torch.nn.SiLU(), conv(32, 32), conv(32, 3)
    monkeypatch.setattr(package("torchvision").models, "get_model", lambda _: torch.nn.Sequential(*layers))
    arguments = ["network", "vgg16", *QUICK, "--precision", "fp8"]
    with policy.taking_everything():
        assert cli.main([*arguments, "--json", str(tmp_path / "a")]) == 0
    eager, ours = network.NETWORK.read(tmp_path / "a").contenders
    assert 3 * eager.error < ours.error < 0.1
    assert cli.main([*arguments, "--train"]) == 2
    assert "fp8 is for inference" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("precision", "eager", "ours", "agrees"),
    [
        ("bf16", 0.047, 0.1, False),
        ("fp8", 0.047, 0.31, True),
        ("fp8", 0.047, 0.4, False),
        ("fp8", 0.01, 0.1, True),
        ("fp8", 0.01, 0.31, False),
        ("fp8", 0.047, None, False),
    ],
)
def test_fp8_may_err_more_on_a_network_that_magnifies_errors(precision, eager, ours, agrees):
    request = network.Request("vgg16", 1, 8, precision, "NCHW", False, False, 1, 0)
    contenders = [network.Contender("", 1, 1, 1, None, error) for error in (eager, ours)]
    assert network.Result(request, None, contenders, []).agrees == agrees


def test_decodes_give_each_pictures_quality():
    package("skimage")
    autoencoder = package("diffusers").AutoencoderKL(block_out_channels=(32,), norm_num_groups=4).eval()
    with policy.taking_everything():
        decoders, pictures = decodes.measure(autoencoder, 8, torch.device("cpu"))
    eager, plain, narrow = (each.decibels for each in decoders)
    assert all(min(eager[name], plain[name]) > narrow[name] > 25 for name in decodes.PICTURES)
    figure = decoded_pictures(decodes.Decodes("", None, decoders), pictures)
    assert f"FP8: {narrow['cat']} dB" in [axes.get_title() for axes in figure.axes]

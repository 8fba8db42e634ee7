"""An accelerated model trains as the plain one does, in the ways in which people train."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import UNet, accelerated, assert_same, conv, heard, images, loss_curve, outputs_and_gradients
from stock import MARGIN, joined, relative_error
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import vggkernels as vk
from vggkernels.bench.networks import learning
from vggkernels.compiler import policy

WIDTH = 8


@pytest.fixture(autouse=True)
def everything():
    with policy.taking_everything():
        yield


class Lora(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base, self.down = layer.requires_grad_(False), conv(layer.in_channels, 2, bias=False)
        self.up = nn.Conv2d(2, layer.out_channels, 1, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 0.5


def network(wrap=lambda layer: layer, activation=nn.ReLU):
    torch.manual_seed(0)
    first = wrap(conv(3, WIDTH)), nn.GroupNorm(2, WIDTH), nn.SiLU()
    return nn.Sequential(
        *first, wrap(conv(WIDTH, WIDTH, bias=False)), nn.BatchNorm2d(WIDTH), activation(), wrap(conv(WIDTH, 2))
    )


WRAPS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "weight_norm's hook": nn.utils.weight_norm,
    "spectral_norm's hook": nn.utils.spectral_norm,
    "LoRA": Lora,
    "frozen parts": lambda layer: layer.requires_grad_(layer.bias is None),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("name", WRAPS)
def test_wrapped_layers(device, name):
    model, fast = (network(WRAPS[name]).to(device, torch.float64) for _ in range(2))
    batches = [images(2, 3, 6, 6, device=device) for _ in range(2)]
    with heard() as (steps, _):
        ours = loss_curve(vk.accelerate(fast), batches, 3)
    assert len(steps) >= 5 * 3
    assert_same(ours, loss_curve(model, batches, 3))
    assert_same(fast.state_dict(), model.state_dict())


def test_a_scaler_with_accumulation_clipping_and_an_average(device):
    """The first scale overflows float16, so that step is skipped."""
    batches = [images(4, 3, 8, 8, device=device, dtype=torch.float32) for _ in range(8)]

    def train(model, dtype):
        optimiser, scaler = (
            torch.optim.SGD(model.parameters(), lr=0.1),
            torch.amp.GradScaler(device, 2.0**40, backoff_factor=2.0**-30),
        )
        average, start = (
            AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True),
            joined(model.parameters()),
        )
        for index, batch in enumerate(batches):
            with torch.autocast(device, torch.float16, enabled=dtype is torch.float16):
                loss = F.mse_loss(model(batch).float(), batch[:, :2])
            scaler.scale(loss * (1 if dtype is torch.float16 or index > 1 else torch.inf)).backward()
            if index % 2:
                scaler.unscale_(optimiser)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimiser)
                scaler.update()
                optimiser.zero_grad()
                average.update_parameters(model)
        assert scaler.get_scale() == 2.0**10
        with torch.no_grad():
            return joined(average.parameters()) - start, average.eval()(batches[0])

    model = network(activation=nn.SiLU).to(device)  # one flipped ReLU would outweigh all rounding
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact, eager = (train(copy.deepcopy(model), dtype) for dtype in (torch.float32, torch.float16))
        with heard() as (steps, _):
            ours = train(accelerated(model), torch.float16)
    assert len(steps) > 5 * len(batches)
    for got, theirs, want in zip(ours, eager, exact, strict=True):
        assert relative_error(got, want) <= MARGIN * relative_error(theirs, want)


def test_gradients_repeat_bit_for_bit(device, precision, dtype):
    side = 48 if device == "cuda" else 8
    fast = accelerated(nn.Sequential(UNet(side), nn.GroupNorm(1, 2), nn.MaxPool2d(3, 2)).to(device, dtype))
    x = images(3, 3, side, side, device=device, dtype=dtype, grad=True)
    first, *later = (joined(outputs_and_gradients(fast, [x])[1]) for _ in range(4))
    assert first.isfinite().all()
    assert all(torch.equal(first, each) for each in later)


@pytest.mark.parametrize("name", learning.NETWORKS)
def test_it_learns_as_another_seed_would(device, name):
    pytest.importorskip("sklearn")
    with heard() as (steps, _):
        curves = learning.curves(name, learning.Scale(8, WIDTH, 32, 80), torch.device(device))
    assert steps
    assert curves.agrees, curves
    first, *_, last = learning.smoothed(curves.accelerated)
    assert last < 0.9 * first


@pytest.mark.hopper
@pytest.mark.parametrize("autocast", [False, True])
def test_training_on_hopper(autocast):
    model = UNet(32).cuda()
    batches = [images(8, 3, 64, 64, device="cuda", dtype=torch.float32) for _ in range(4)]
    curves = []
    with heard() as (steps, _):
        for module in (accelerated(model), model):
            module.forward = torch.autocast("cuda", torch.bfloat16, enabled=autocast)(module.forward)
            module.register_forward_hook(lambda _, inputs, output: output.float())
            curves.append(loss_curve(module, batches, steps=40))
    assert steps
    assert curves[0][-1] < curves[0][0] / 5
    torch.testing.assert_close(*curves, rtol=0.05, atol=0)

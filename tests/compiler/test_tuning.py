"""`vk.accelerate(model, tune=True)`. Most races here are rigged, so that each side is seen to win."""

import copy
import io
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from models import UNet, accelerated, check, conv, heard, images, outputs_and_gradients, small_vgg
from stock import errors_beside_pytorchs, joined
from torch import nn
from torch.utils.checkpoint import checkpoint

import vggkernels as vk
from vggkernels import runtime
from vggkernels.compiler import backend, policy
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.planner.machine import H100
from vggkernels.planner.plans import DirectPlan
from vggkernels.runtime import timing, tuning, winners

FAST, SLOW = 1.0, 1e6  # µs


@dataclass(frozen=True)
class Rival(DirectPlan):
    def __str__(self):
        return "rival"


class Blocks(nn.Module):
    """Its layers leave moments, add residuals, write into a shared buffer and absorb an upsampling."""

    def __init__(self, width):
        super().__init__()
        self.head, self.tail = conv(3, width), conv(2 * width, width)
        self.body = nn.Sequential(nn.GroupNorm(2, width), nn.SiLU(), conv(width, width), nn.GroupNorm(2, width))
        self.mix, self.up = nn.Conv2d(width, width, 1), conv(width, width)

    def forward(self, image):
        x = self.head(image)
        y = self.tail(torch.cat([self.mix(F.silu(self.body(x))) + x, x], dim=1))
        return self.up(F.interpolate(y, scale_factor=2))


@pytest.fixture(autouse=True)
def no_saved_results(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def rigged(monkeypatch):
    """Every contender runs once, and is given the time of `rigged.time(name)`."""
    rig = SimpleNamespace(races=0, time=lambda name: FAST if name == "rival" else SLOW)

    def race(timers):
        rig.races += 1
        assert all(timer() > 0 for timer in timers.values())
        return {name: timing.Timing(rig.time(name), None, 1) for name in timers}

    monkeypatch.setattr(timing, "race", race)
    return rig


@pytest.fixture
def on_the_host(rigged, monkeypatch):
    """The host stands in for an H100 that has two plans."""
    monkeypatch.setattr(timing, "queued_timer", timing.wall_timer)
    monkeypatch.setattr(tuning, "_rivals", lambda *_: [Rival()])
    monkeypatch.setattr(policy, "machine_for", lambda _: H100)
    return rigged


def plans_of(model, x):
    with runtime.recording() as plans, policy.taking_everything():
        outputs_and_gradients(model, [x])
    return plans


@pytest.mark.parametrize("build", [small_vgg, UNet, lambda: Blocks(4)])
def test_the_winners_run_and_timing_changes_no_result(on_the_host, build):
    model, x = build().double(), images(2, 3, 8, 8, grad=True)
    fast = accelerated(model, tune=True)
    check(model, x, fast=fast)
    torch.testing.assert_close(fast.state_dict(), model.state_dict())
    plans = plans_of(fast, x)
    assert Rival() in plans
    assert DirectPlan() not in plans


def test_without_tune_nothing_is_timed_and_no_winner_is_used(on_the_host):
    model, x = small_vgg().double(), images(2, 3, 8, 8)
    before = plans_of(accelerated(model), x)
    assert not on_the_host.races
    assert plans_of(accelerated(model, tune=True), x) != before
    assert plans_of(accelerated(model), x) == before


def test_a_gain_within_the_noise_keeps_the_models_choice(on_the_host):
    on_the_host.time = lambda name: 100 if name == "rival" else 101
    assert Rival() not in plans_of(accelerated(small_vgg().double(), tune=True), images(2, 3, 8, 8))
    assert on_the_host.races


def test_a_saved_model_tunes_from_the_saved_results(on_the_host):
    fast, x, file = accelerated(small_vgg().double(), tune=True), images(2, 3, 8, 8), io.BytesIO()
    plans, races = plans_of(fast, x), on_the_host.races
    torch.save(fast, file)
    winners._known.clear()
    assert plans_of(torch.load(io.BytesIO(file.getvalue()), weights_only=False), x) == plans
    assert on_the_host.races == races


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("ours_wins", [True, False])
@pytest.mark.filterwarnings("ignore:vk.accelerate has left")
def test_the_faster_side_gets_the_layers(on_the_host, ours_wins, mode):
    on_the_host.time = lambda name: SLOW if (name == "PyTorch") == ours_wins else FAST
    model, x = Blocks(16), torch.randn(2, 3, 8, 8)
    fast, state = accelerated(model, tune=True), torch.get_rng_state()
    with mode(), heard() as (steps, left):
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=1e-2)
    assert torch.equal(torch.get_rng_state(), state)
    assert (sum(isinstance(step, LayerStep) for step in steps), len(left)) == ((5, 0) if ours_wins else (0, 5))
    assert all("estimated from timings" in each.why for each in left)


def test_a_checkpoint_does_not_see_the_timed_calls(on_the_host):
    on_the_host.time = lambda name: SLOW if name == "PyTorch" else FAST
    model, x = nn.Sequential(conv(16, 16), nn.SiLU(), conv(16, 16)), torch.randn(2, 16, 8, 8, requires_grad=True)
    got, want = (
        torch.autograd.grad(checkpoint(each, x, use_reentrant=False).sum(), x)
        for each in (accelerated(model, tune=True), model)
    )
    assert on_the_host.races
    torch.testing.assert_close(got, want, rtol=0, atol=1e-2)


def test_a_progress_bar_shows_only_tuning(on_the_host, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "QUIET_SECONDS", 0)
    for tune in (False, True):
        plans_of(accelerated(small_vgg().double(), tune=tune), images(2, 3, 8, 8))
        assert ("vk.accelerate is tuning" in capsys.readouterr().err) == tune


def test_the_backend_tunes_too(on_the_host):
    fast = torch.compile(small_vgg().double(), backend=backend.backend, options={"tune": True})
    assert Rival() in plans_of(fast, images(2, 3, 8, 8))


def test_tune_is_true_or_false():
    with pytest.raises(TypeError, match="tune must be True or False"):
        vk.accelerate(small_vgg(), tune="yes")


def assert_as_close_as_pytorch(fast, model, draws, precision):
    [output], [gradient] = errors_beside_pytorchs(fast, model, draws, precision, lambda results: [joined(results)])
    assert output.within(0), output
    assert gradient.within(0), gradient


@pytest.mark.hopper
@pytest.mark.parametrize(("batch", "side"), [(2, 14), (8, 112)])
@policy.taking_everything()
def test_any_plan_may_win(rigged, precision, dtype, batch, side):
    chance = random.Random(0)
    rigged.time = lambda _: chance.uniform(FAST, SLOW)
    model = Blocks(128).to("cuda", dtype)
    draws = [[images(batch, 3, side, side, device="cuda", dtype=dtype, grad=True)]]
    fast = accelerated(model, tune=True)
    assert set(plans_of(fast, *draws[0])) - set(plans_of(accelerated(model), *draws[0]))
    assert_as_close_as_pytorch(fast, model, draws, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16"], indirect=True)
def test_a_real_race_is_saved(precision, dtype, tmp_path):
    model, x = Blocks(128).to("cuda", dtype), images(8, 3, 112, 112, device="cuda", dtype=dtype, grad=True)
    fast = accelerated(model, tune=True)
    assert_as_close_as_pytorch(fast, model, [[x]], precision)
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.json")}
    assert any(b"PyTorch" in path.read_bytes() for path in saved)
    winners._known.clear()
    assert torch.equal(copy.deepcopy(fast)(x), fast(x))
    assert saved == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.json")}


@pytest.mark.gpu
def test_a_card_without_hoppers_kernels_is_tuned_too():
    program = """
import copy, torch, vggkernels as vk
from torch import nn
layers = [each for n in (3, 128) for each in (nn.Conv2d(n, 128, 3), nn.GroupNorm(32, 128), nn.SiLU())]
model, x = nn.Sequential(*layers).cuda().half(), torch.randn(2, 3, 256, 256).cuda().half()
fast, exact = vk.accelerate(copy.deepcopy(model), tune=True), copy.deepcopy(model).double()(x.double())
assert (fast(x) - exact).norm() < 3 * (model(x) - exact).norm()
print(vk.explain(fast, x))
"""
    environment = os.environ | {"VGGKERNELS_HOPPER": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "GroupNorm" in done.stdout
    assert "kernel: tiled" not in done.stdout

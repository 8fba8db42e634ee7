"""`vk.explain` and `vk.plans` leave no trace."""

import copy
import functools
import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import vggkernels as vk
from vggkernels.compiler import policy

SCRIPT = SimpleNamespace(model=None)


class Restless(nn.Module):
    """Changes all that it can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1))
        self.register_buffer("average", torch.zeros(()))
        self.calls, self.history, self.generator = 0, [], torch.Generator()

    def forward(self, x, fail=False):
        y = self.spectral(self.layers(x))
        self.meddle(y, fail)
        return y

    @torch.compiler.disable
    def meddle(self, y, fail):
        self.average = self.average + y.detach().mean()
        self.layers[1].weight.data.clamp_(-0.01, 0.01)
        self.layers[1].bias.requires_grad_(False)
        self.calls += 1
        self.history.append((random.random(), np.random.rand(), torch.rand(1, generator=self.generator)))
        self.cache = torch.rand(1)
        self.zero_grad()
        self.eval()
        if fail:
            raise KeyError("on purpose")


class Trainer:
    def __init__(self, model):
        self.parts = {"model": model}

    def predict(self, *inputs, **keywords):
        return self.parts["model"](*inputs, **keywords)


def run_the_scripts_model(*inputs, **keywords):
    return SCRIPT.model(*inputs, **keywords)


WAYS_TO_HOLD = {
    "module": lambda model: model,
    "accelerated": vk.accelerate,
    "forward": lambda model: model.forward,
    "closure": lambda model: lambda *inputs, **keywords: model(*inputs, **keywords),
    "decorated": lambda model: torch.no_grad()(lambda *inputs, **keywords: model(*inputs, **keywords)),
    "accelerated function": lambda model: vk.accelerate(Trainer(model).predict),
    "method": lambda model: Trainer(model).predict,
    "partial": lambda model: functools.partial(Trainer.predict, Trainer(model)),
    "global": lambda _: lambda *inputs, **keywords: run_the_scripts_model(*inputs, **keywords),
}


def state(model, x):
    """The tensors, then the plain values."""
    generators = [torch.get_rng_state(), model.generator.get_state()]
    generators += [torch.cuda.get_rng_state(x.device)] if x.is_cuda else []
    tensors = [x, *model.state_dict().values(), *(each.grad for each in model.parameters()), *generators]
    identities = [(id(each), each.requires_grad, each.data_ptr()) for each in (*model.parameters(), *model.buffers())]
    modes = [each.training for each in model.modules()]
    draws = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:]
    return copy.deepcopy(tensors), (identities, modes, draws, model.calls, len(model.history), hasattr(model, "cache"))


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("way", WAYS_TO_HOLD)
def test_explain_leaves_model_inputs_and_generators_as_they_were(device, way, fail, monkeypatch):
    model, x = Restless().to(device), torch.randn(2, 3, 5, 5, device=device)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    if way == "global":
        monkeypatch.setattr(SCRIPT, "model", model)
    function, (tensors, values) = WAYS_TO_HOLD[way](model), state(model, x)
    with pytest.raises(KeyError, match="on purpose") if fail else nullcontext(), policy.taking_everything():
        vk.explain(function, x, fail=fail)
    torch.testing.assert_close(state(model, x)[0], tensors, rtol=0, atol=0)
    assert state(model, x)[1] == values


def test_a_lazy_model_stays_lazy(device):
    last = nn.Conv2d(4, 2, 1)
    model, twin = (nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), last).to(device) for _ in range(2))
    x = torch.randn(2, 5, 6, 6, device=device)
    vk.explain(model, x[:, :3])
    assert repr(model) == repr(twin)
    assert model[0].has_uninitialized_params()
    outputs = []
    for each in (model, twin):
        torch.manual_seed(1)
        outputs.append(each(x))
    torch.testing.assert_close(*outputs)


def test_a_backward_pass_that_is_still_to_come_is_not_disturbed():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 3, 5, 5)
    loss = model(x).pow(3).sum()
    want = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    vk.explain(lambda image: model(image.mul_(2)), x)
    torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight), want, rtol=0, atol=0)


def test_odd_inputs_are_put_back():
    with torch.inference_mode():
        frozen = torch.ones(3)
    base, array = torch.tensor([1.0, torch.nan]), np.ones(2)
    batch = {"frozen": frozen, "expanded": base.expand(3, 2), "array": array, "sparse": torch.eye(2).to_sparse()}

    @torch.inference_mode()
    def function(batch):
        batch.pop("frozen").zero_().unsqueeze_(0)
        batch["expanded"][0].zero_()
        batch["array"] += 1

    vk.explain(function, batch)
    assert list(batch) == ["frozen", "expanded", "array", "sparse"]
    assert (frozen.tolist(), base[0], array.tolist()) == ([1, 1, 1], 1, [1, 1])


def test_what_a_function_reports_to_its_caller_is_kept():
    model, outputs = nn.Linear(2, 2), []
    vk.explain(lambda x: outputs.append(model(x)), torch.ones(1, 2))
    assert torch.equal(outputs[0], model(torch.ones(1, 2)))


def test_plans_leaves_its_operands_and_the_generator_as_they_were(device):
    shapes = {"input": (2, 8, 6, 6), "weight": (8, 8, 1, 1), "bias": (8,), "scale": (8,), "residual": (2, 8, 6, 6)}
    tensors = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    for name in ("weight", "scale"):
        tensors[name].requires_grad_().register_hook(lambda _: pytest.fail("a hook ran"))

    def facts():
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
        operands = [(each.tolist(), each.grad, each.requires_grad, each._version) for each in tensors.values()]
        return operands, [each.tolist() for each in generators]

    before = facts()
    assert vk.plans(vk.conv2d, **tensors, activation="relu", flip=True)["forward"].candidates
    assert facts() == before

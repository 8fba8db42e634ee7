"""What is taken on an H100, decided from its machine file. No graph is run."""

import operator
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import Written, accelerated, check, conv, images, package
from torch import nn

import vggkernels as vk
from vggkernels import _torch
from vggkernels.compiler import capture, facts, policy
from vggkernels.compiler.calls import name_nodes, operation
from vggkernels.compiler.folding import fold
from vggkernels.compiler.rewriting import rewrite
from vggkernels.planner.machine import H100


class Captured(Exception):
    pass


@pytest.fixture(autouse=True)
def on_an_h100(monkeypatch):
    monkeypatch.setattr(policy, "machine_for", lambda _: H100)


def decided(model, *shape, layout=torch.contiguous_format, dtype=torch.float16, training=False):
    def backend(module, _):
        facts.record(module.graph)
        name_nodes(module.graph, "")
        raise Captured(rewrite(module, lambda launch: lambda *inputs: launch(*inputs)))

    torch.compiler.reset()
    model, x = (
        model.train(training).to(dtype, memory_format=layout),
        torch.empty(shape, dtype=dtype, memory_format=layout),
    )
    with torch.set_grad_enabled(training), pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as failure:
        torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(x)
    return failure.value.inner_exception.args[0]


def calls(rewritten, name):
    return sum(getattr(node.target, "__name__", "") == name for node in rewritten.module.graph.nodes)


def classifier(name):
    return package("torchvision").models.get_model(name)


@pytest.mark.parametrize("training", [False, True])
def test_all_of_vggs_features_are_one_region(training):
    rewritten = decided(classifier("vgg11").features, 16, 3, 224, 224, training=training)
    assert (rewritten.left, calls(rewritten, "<lambda>")) == ([], 1)


def test_a_resnet_is_taken_whole():
    assert not decided(classifier("resnet18"), 16, 3, 224, 224, layout=torch.channels_last).left


def test_a_dense_block_is_one_region_with_a_fold_for_each_kind_of_batch_norm():
    block = package("torchvision").models.densenet._DenseBlock(6, 64, 4, 32, 0)
    rewritten = decided(block, 32, 64, 56, 56, layout=torch.channels_last)
    assert (calls(rewritten, "<lambda>"), calls(rewritten, fold.__name__)) == (1, 2)


def test_a_lone_small_layer_is_not_worth_its_host_time():
    [left] = decided(nn.Sequential(conv(16, 16, bias=False)), 1, 16, 8, 8, training=True).left
    assert "so small" in left.why


def test_an_autoencoders_blocks_are_one_region():
    def block():
        return nn.GroupNorm(32, 128), nn.SiLU(), conv(128, 128)

    rewritten = decided(nn.Sequential(conv(3, 128), *block(), *block()), 1, 3, 256, 256)
    assert (rewritten.left, calls(rewritten, "<lambda>"), calls(rewritten, "group_norm")) == ([], 1, 0)


def test_float64_is_left():
    [left] = decided(nn.Sequential(conv(64, 64)), 8, 64, 56, 56, dtype=torch.float64).left
    assert "direct kernel" in left.why


def test_a_large_nchw_output_is_left_without_its_residual():
    """Our store adds a residual at full speed only in channels_last."""

    def additions(layout):
        model = Written(lambda m, x: m.convs[0](x) + x, 128)
        nodes = decided(model, 8, 128, 128, 128, layout=layout).module.graph.nodes
        return sum(node.target is operator.add for node in nodes)

    assert (additions(torch.contiguous_format), additions(torch.channels_last)) == (1, 0)


def test_a_model_of_which_nothing_is_taken_runs_as_plain_python(monkeypatch):
    model = nn.Sequential(nn.Sequential(conv(4, 4), conv(4, 4)), nn.ReLU()).double()
    x = torch.rand(1, 4, 4, 4, dtype=torch.float64)
    with pytest.warns(UserWarning, match="direct kernel"):
        want = vk.accelerate(model)(x)
    monkeypatch.setattr(capture.Capture, "_run", None)
    assert torch.equal(model(x), want)
    assert torch.equal(want, F.relu(model[0][1](model[0][0](x))))
    assert _torch.CALL not in vars(model[0][0])


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.ModuleList([conv(4, 4), nn.Linear(6, 4), nn.GroupNorm(2, 4)]) for _ in range(4))

    def forward(self, x, time):
        time = time.sin()
        for layer, project, norm in self.blocks:
            x = norm(layer(x) + project(F.silu(time))[:, :, None, None])
        return x


def test_the_projections_of_a_time_embedding_run_as_one(monkeypatch):
    def objections(graph, matches, effects):
        return {match: "it is small" for match in matches if operation(match.nodes[0]) == "linear"}

    monkeypatch.setattr(policy, "objections", objections)
    model, inputs = Timed().double(), (images(3, 4, 5, 5), images(3, 6, grad=True))
    fast = accelerated(model)
    assert len(check(model, *inputs, fast=fast)) == 8
    with policy.taking_everything(), torch.profiler.profile() as profile:
        fast(*inputs)
    assert [sum(event.name == name for event in profile.events()) for name in ("aten::linear", "aten::silu")] == [1, 1]


@pytest.mark.parametrize(("side", "by_cudnn"), [(24, False), (384, True)])
def test_on_other_cards_cudnn_gets_only_layers_that_repay_its_call(side, by_cudnn, monkeypatch):
    monkeypatch.setattr(policy, "machine_for", lambda _: replace(H100, capability=89))
    width = 128 if by_cudnn else 64
    model = nn.Sequential(*(each for _ in range(2) for each in (conv(width, width), nn.SiLU())))
    rewritten = decided(model, 6, width, side, side, layout=torch.channels_last)
    assert (rewritten.left, rewritten.cudnn_flop > 0) == ([], by_cudnn)

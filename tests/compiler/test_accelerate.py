"""`vk.accelerate` changes nothing but the speed."""

import copy
import inspect
import io
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models import (
    WIDTH,
    Perceptual,
    UNet,
    Upscaler,
    Written,
    accelerated,
    assert_same,
    check,
    conv,
    heard,
    images,
    small_vgg,
    with_statistics,
)
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import vggkernels as vk
from vggkernels.compiler import backend, policy
from vggkernels.compiler.layer_step import LayerStep


@pytest.fixture
def everything():
    with policy.taking_everything():
        yield


@pytest.fixture
def pair(device, everything):
    model = small_vgg().to(device, torch.float64)
    return model, accelerated(model), images(2, 3, 6, 6, device=device, grad=True)


def test_the_module_stays_what_it_was(pair):
    model, fast, x = pair
    assert vk.accelerate(fast) is fast
    assert check(model, x, fast=fast)
    assert [(name, type(each)) for name, each in fast.named_modules()] == [
        (name, type(each)) for name, each in model.named_modules()
    ]
    assert list(fast.state_dict()) == list(model.state_dict())
    assert repr(fast) == repr(model)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"compiler" not in file.getvalue()  # no private name
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate, pair):
    model, fast, x = pair
    fast(x)
    twin = duplicate(fast)
    nn.init.zeros_(fast[0].weight)
    assert check(model, x, fast=twin)


def test_a_data_parallel_replica_uses_its_own_layers(pair):
    _, fast, x = pair
    replica = fast._replicate_for_data_parallel()
    replica[-1] = nn.Identity()
    assert (replica(x).shape[1], fast(x).shape[1]) == (16, 8)


def test_new_weights_and_modes_count_at_once(device):
    model = with_statistics(UNet()).to(device, torch.float64).eval()
    fast, x = accelerated(model), images(2, 3, 4, 4, device=device)
    for training in (False, True, False):
        check(model.train(training), x, fast=fast.train(training))
        for mine, theirs in zip(fast.state_dict().values(), model.state_dict().values(), strict=True):
            mine.data.copy_(theirs.data.mul_(1.1) if theirs.is_floating_point() else theirs)


def test_hooks_run_even_if_added_after_the_first_call(pair):
    *models, x = pair
    results = []
    for model in models:
        model(x)
        seen = {}
        handles = [
            model[2].register_forward_hook(lambda _, inputs, output, seen=seen: seen.update(conv=output.clone())),
            model[4].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,)),
            model[5].register_forward_hook(lambda _, inputs, output, seen=seen: seen.update(pooled=inputs[0])),
            model.register_forward_hook(lambda _, inputs, output: output + 1),
        ]
        hooked = model(x)
        assert seen["pooled"].is_contiguous()
        for handle in handles:
            handle.remove()
        results.append((hooked, seen, model(x)))
    assert_same(*results)


def test_backward_hooks(pair):
    *models, x = pair
    seen = [], []
    for model, gradients in zip(models, seen, strict=True):
        model[7].register_full_backward_hook(lambda _, inputs, outputs, into=gradients: into.extend(inputs))
        model[0].weight.register_hook(gradients.append)
        model(x).square().sum().backward()
    assert len(seen[0]) == 2
    assert_same(*seen)


@pytest.mark.parametrize("layer", [1, 3, 4])
def test_the_gradient_at_a_hooked_activation_counts_every_path(layer, pair):
    """As Grad-CAM takes it."""
    *models, x = pair
    results = []
    for model in models:
        seen = {}
        model[layer].register_forward_hook(lambda _, inputs, output, seen=seen: seen.update(tap=output))
        loss = model(x).square().sum() + seen["tap"].sin().sum()
        results.append(torch.autograd.grad(loss, [seen["tap"], x], retain_graph=True))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        results[-1] += torch.autograd.grad(slope.square().sum(), model[0].weight)
    assert_same(*results)


def test_backward_runs_twice_only_on_a_retained_graph(pair):
    _, fast, x = pair
    loss = fast(x).sum()
    assert torch.equal(*(torch.autograd.grad(loss, x, retain_graph=retain)[0] for retain in (True, False)))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("build", [UNet, Upscaler, lambda: Perceptual(small_vgg(), (4, 7), F.mse_loss)])
def test_gradient_penalty(build, device, everything):
    model = with_statistics(build()).to(device, torch.float64).eval().requires_grad_()
    inputs = [images(1, 3, 4, 8, device=device, grad=True) for _ in inspect.signature(model.forward).parameters]

    def penalty(module):
        (slope,) = torch.autograd.grad(module(*inputs).square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*inputs, *module.parameters()])

    assert_same(penalty(accelerated(model)), penalty(model))


@pytest.mark.parametrize("build", [UNet, Upscaler])
def test_autocast(build, device, everything):
    model, x = with_statistics(build()).to(device).eval(), images(2, 3, 8, 8, device=device, dtype=torch.float32)

    def step(module, image):
        with torch.autocast(device, torch.bfloat16):
            output = module(image)
        gradients = torch.autograd.grad(output.float().square().sum(), list(module.parameters()))
        return output, torch.cat([gradient.flatten() for gradient in gradients])

    exact = step(copy.deepcopy(model).double(), x.double())
    with heard() as (_, left):
        got = step(accelerated(model), x)
    assert not left
    for ours, theirs, want in zip(got, step(model, x), exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - want).norm() <= 2 * (theirs - want).norm()


def test_cudas_autocast_interpolates_in_float32(device, everything):
    first, second, third = (conv(8, 8).to(device) for _ in range(3))

    def pyramid(x):
        coarse = torch.nn.functional.interpolate(first(x[..., ::2, ::2]), scale_factor=2, mode="bilinear")
        fine = second(x) + coarse
        return fine, third(fine), torch.nn.functional.l1_loss(third(x), coarse)

    x = images(2, 8, 8, 8, device=device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16), heard() as (steps, _):
        torch.testing.assert_close(vk.accelerate(pyramid)(x), pyramid(x), rtol=0.02, atol=0.01)
    assert sum("bias" in step.parts for step in steps) == 4


def test_tiny_gradients_survive(device, everything):
    model = Perceptual(small_vgg(), (4, 7)).to(device)
    image, target = (images(1, 3, 8, 8, device=device, dtype=torch.float32, grad=grad) for grad in (True, False))
    fast = accelerated(model)
    large, tiny = (torch.autograd.grad(fast(image, target) * factor, image)[0] for factor in (1, 2**-40))
    assert large.any()
    assert torch.equal(tiny * 2**40, large)


def test_new_sizes_do_not_each_cost_a_capture(pair):
    model, fast, x = pair
    before = counters["stats"]["unique_graphs"]
    for height, width in ((6, 6), (8, 10), (9, 7), (12, 5), (8, 10), (15, 11)):
        assert len(check(model, images(2, 3, height, width, device=x.device, grad=True), fast=fast)) == 4
    assert counters["stats"]["unique_graphs"] - before == 2


def test_other_ways_to_run_a_model_still_work(pair):
    model, fast, x = pair
    want = model(x)
    with torch.inference_mode(), heard() as (steps, _):
        assert_same(fast(x), want)
    assert steps
    assert_same(
        torch.autograd.grad(checkpoint(fast, x, use_reentrant=False).sum(), x), torch.autograd.grad(want.sum(), x)
    )
    assert_same(torch.func.jvp(fast, (x,), (x,)), torch.func.jvp(model, (x,), (x,)))
    assert_same(torch.compile(fast, backend="eager", fullgraph=True)(x), want)
    assert_same(torch.export.export(fast, (x,)).module()(x), want)
    assert_same(fast(x[0]), want[0])
    assert fast(x[:0]).shape == (0, *want.shape[1:])
    with pytest.raises(RuntimeError, match="channels"):
        fast(x[:, :2])
    assert check(model, x, fast=fast)


def test_the_backend_by_name(pair):
    model, _, x = pair
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    module, name = project.split('\nvggkernels = "')[1].split('"')[0].split(":")
    assert getattr(import_module(module), name) is backend.backend
    if "vggkernels" not in torch.compiler.list_backends(()):  # a checkout that is only on the path has no entry point
        torch._dynamo.register_backend(backend.backend, "vggkernels")
    assert len(check(model, x, fast=torch.compile(model, backend="vggkernels", fullgraph=True))) == 4
    with pytest.raises(Exception, match="options are 'inductor', 'tune' and 'precision'"):
        torch.compile(model, backend="vggkernels", options={"fast": True})(x)


def test_inductor_compiles_the_rest(device):
    model = nn.Sequential(small_vgg(), nn.Softsign(), small_vgg()[2:]).to(device, torch.float64).requires_grad_(False)
    before = counters["aot_autograd"]["total"]
    assert len(check(model, images(1, 3, 8, 8, device=device), fast=accelerated(model, inductor=True))) == 7
    assert counters["aot_autograd"]["total"] > before


def test_on_the_cpu_every_layer_stays_with_pytorch():
    model, x = small_vgg(), torch.rand(1, 3, 8, 8)
    fast = accelerated(model)
    with pytest.warns(UserWarning, match="every layer to PyTorch: it runs on the CPU") as warned:
        assert all(torch.equal(fast(x), model(x)) for _ in range(3))
    assert len(warned) == 1
    for explained in (fast, model):
        text = vk.explain(explained, x)
        assert "Left with PyTorch: it runs on the CPU" in text
        assert "\n   0, 2, 5, 7" in text
    assert vars(model).keys() == vars(small_vgg()).keys()


def test_explain_lists_what_was_fused_and_what_was_left(everything):
    model = nn.Sequential(small_vgg(), nn.Softmax(1), nn.Flatten(0, 1), conv(8, 2)).eval()
    text = vk.explain(vk.accelerate(model), torch.rand(1, 3, 8, 8))
    assert text.startswith(
        "Our kernels ran 4 of 5 captured layers, with 97% of their arithmetic.\nGraphs (1): the whole"
    )
    assert "softmax 4 µs" in text
    assert "2. 0.2 + bias + ReLU + 2×2 max-pool: conv2d, TF32, 1×8×8×8 → 1×8×4×4" in text
    assert "Left with PyTorch: its input has no batch" in text
    assert text.rstrip().endswith("\n   3")
    assert "backward" not in text


def test_explain_says_where_graphs_end_and_follows_training(everything):
    model = Written(lambda m, x: m.b(x) if m.a(x).sum() > 0 else -m.b(x)).train()
    text = vk.explain(model, images(1, WIDTH, 4, 4))
    assert "Graphs (2): a, b" in text
    assert "the whole model runs as Python, because Dynamo cannot capture it" in text
    assert text.count("backward: weight gradient of conv2d") == 1


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("training", [False, True])
def test_signals_and_volumes(rank, training, device):
    convolution, transposed, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "BatchNorm"))
    layers = [convolution(2, 4, 3, padding=1), norm(4), nn.LeakyReLU(), transposed(4, 4, 2, 2, groups=2), nn.Tanh()]
    model = nn.Sequential(*layers, nn.ELU(), convolution(4, 3, 1)).to(device, torch.float64).train(training)
    steps = check(model, images(2, 2, *[3] * rank, device=device, grad=True))
    steps = [step for step in steps if isinstance(step, LayerStep)]
    assert [step.layer.rank for step in steps] == [rank] * 3
    assert [step.epilogue.channels_last for step in steps] == [True, True, False]


@pytest.mark.parametrize(("model", "options"), [(3, {}), (nn.ReLU, {}), (nn.ReLU(), {"inductor": "yes"})])
def test_bad_arguments(model, options):
    with pytest.raises(TypeError, match=next(iter(options), "model")):
        vk.accelerate(model, **options)

"""Short programs that must show their user the same with and without `vk.accelerate`."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import WIDTH, Written, assert_same, conv, images
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import vggkernels as vk
from vggkernels import runtime
from vggkernels.compiler import policy

PROGRAMS = []
program = PROGRAMS.append


def image(side=6, grad=False):
    return images(2, WIDTH, side, side, device=torch.get_default_device(), grad=grad)


def block(*middle):
    return nn.Sequential(conv(WIDTH, WIDTH), *middle, nn.SiLU(), conv(WIDTH, WIDTH)).double()


def holding(body, **parts):
    model = Written(body)
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def state(model):
    return [each.grad for each in model.parameters()], list(model.buffers())


def raised(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__, str(error)
    return None


@program
def leaf_residuals_accumulate_apart(accelerate):
    offsets = {name: nn.Parameter(image()) for name in "pq"}
    model = accelerate(holding(lambda m, x: (m.a(x) + m.p) + (m.b(x) + m.q), **offsets))
    for _ in range(3):
        model(image()).backward(image())
    return state(model)


@program
def what_pytorch_does_not_save_may_change(accelerate):
    def body(m, x):
        with torch.no_grad():
            teacher = m.c(x[1])
        return ((F.silu(m.a(x[0]) + x[2]) - teacher) ** 2).mean()

    model, inputs = accelerate(Written(body)), [image() for _ in range(3)]
    loss = model(inputs)
    for each in (*inputs[1:], model.c.weight):
        each.detach().zero_()
    loss.backward()
    return state(model)


@program
def heads_go_back_apart_and_an_unused_one_gets_none(accelerate):
    def body(m, x):
        features = m.a(x).relu()
        return m.norms[0](m.b(features)), m.c(features), m.other(m.d(features))

    model = accelerate(holding(body, other=nn.BatchNorm2d(WIDTH).double().eval()))
    first, second, _ = model(image())
    alone = torch.autograd.grad(second.sum(), model.c.weight)
    first.square().sum().backward()
    return alone, state(model)


@program
def a_batch_of_gradients(accelerate):
    model = accelerate(block())
    return torch.autograd.functional.jacobian(lambda x: model(x).sum((0, 2, 3)), image(), vectorize=True).contiguous()


@program
def a_checkpointed_block_at_two_sizes(accelerate):
    inner = block(nn.BatchNorm2d(WIDTH), nn.Dropout(0.2))
    inner[0].bias = None  # its gradient would be nothing but rounding
    model = accelerate(holding(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=inner).train())
    sum(model(image(side)).square().sum() for side in (32, 8, 32)).backward()
    return state(model)


@program
def reentrant_checkpointing(accelerate):
    model = accelerate(holding(lambda m, x: checkpoint(m.inner, x, use_reentrant=True), inner=block(nn.Dropout())))
    model.train()(image(grad=True)).square().sum().backward()
    return state(model)


@program
def a_recomputation_follows_its_forward_pass(accelerate):
    model = accelerate(block())
    with vk.disabled():
        checkpoint(model, image(), use_reentrant=False).sum().backward()
        outside = checkpoint(model, image(), use_reentrant=False).sum()
    outside.backward()
    inside = checkpoint(model, image(), use_reentrant=False).sum()
    with vk.disabled():
        inside.backward()
    return state(model)


@program
def a_failed_concatenation_is_caught(accelerate):
    def body(m, x):
        coarse = F.interpolate(m.a(F.max_pool2d(x, 2)), scale_factor=2)
        try:
            return torch.cat([coarse, x], 1)
        except RuntimeError:
            return torch.cat([F.pad(coarse, (0, 1, 0, 1)), x], 1)

    model = accelerate(Written(body))
    return [model(image(side)) for side in (6, 7, 8, 7)]


@program
def an_error_after_an_edit_in_place_is_caught_once(accelerate):
    def body(m, x):
        y = m.norms[0](m.a(x[0]))
        try:
            return y, torch.linalg.cholesky(x[1])
        except RuntimeError:
            return y, x[1]

    model = accelerate(Written(body).train())
    return [model([image(), sign * torch.eye(2)]) for sign in (1, -1)], state(model)


@program
def an_error_leaves_the_modes_as_they_were(accelerate):
    def body(m, x):
        y = m.norms[0](m.a(x[0]))
        with torch.no_grad(), torch.autocast(y.device.type):
            return y, torch.linalg.cholesky(x[1])

    seen = []
    for training in (False, True):
        model = accelerate(Written(body).train(training))
        seen += [raised(lambda: model([image(), sign * torch.eye(2)])) for sign in (1, -1)]  # noqa: B023
        seen += [torch.is_grad_enabled(), torch.is_autocast_enabled(image().device.type), state(model)]
    return seen, torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()


@program
def a_wrong_channel_count_gets_pytorchs_error(accelerate):
    model = accelerate(block())
    return raised(lambda: model(image()[:, :2])), model(image())


@program
def each_generator_keeps_its_stream(accelerate):
    model = accelerate(holding(lambda m, x: m.inner(x) * np.random.rand() + random.random(), inner=block(nn.Dropout())))
    return model.train()(image()), np.random.rand(), random.random(), torch.rand(())


@program
def a_lazy_model_draws_its_weights_as_usual(accelerate):
    model = accelerate(nn.Sequential(nn.LazyConv2d(3, 1), nn.ReLU(), nn.LazyConv2d(3, 1)).double())
    return model(image()), model(image()), torch.rand(())


@program
def a_shallow_copy_has_its_own_layers(accelerate):
    model = accelerate(block())
    twin = copy.copy(model)
    twin._modules = dict(block()._modules)
    return model(image()), twin(image()), copy.deepcopy(twin)(image())


@program
def a_forward_replaced_on_its_class(accelerate):
    class Inner(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    class Outer(Inner):
        def forward(self, x):
            return self[0](x)

    model = accelerate(Outer(Inner(block())))
    seen = [model(image())]
    Inner.forward = lambda self, x: self[0](x) * 2
    seen.append(model(image()))
    Outer.forward = lambda self, x: self[0](x) + 1
    seen.append(model(image()))
    model[0][0][1].forward = torch.tanh
    return seen, model(image())


@program
def a_global_hook_and_a_flop_count(accelerate):
    model, called = accelerate(block()), []
    model(image())
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(type(module).__name__)):
        model(image())
    with FlopCounterMode(display=False) as counter:
        model(image())
    return called, counter.get_total_flops()


@program
def deleting_a_model_frees_it(accelerate):
    model = accelerate(block())
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        with torch.no_grad():
            model(image())
        del model
        return weight() is None
    finally:
        gc.enable()


@program
def scripting_and_tracing(accelerate):
    model, x = accelerate(block()), image()
    return model(x), torch.jit.script(model)(x), torch.jit.trace(model, x)(x), torch.fx.symbolic_trace(model)(x)


@program
def hugging_face_accelerate_prepares_and_unwraps(accelerate):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, device_placement=False)
    model = accelerate(block())
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(2):
        accelerator.backward(prepared(image()).square().mean())
        optimizer.step()
    return accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)(image()), state(model)


def assert_alike(got, want):
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (got, want)), strict=True):
        if torch.is_tensor(theirs):
            assert (ours.requires_grad, ours.is_contiguous()) == (theirs.requires_grad, theirs.is_contiguous())
            assert_same(ours.double(), theirs.double())
        else:
            assert ours == theirs


@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
def test_the_user_sees_the_same(run, device):
    def seen(accelerate):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        torch.set_default_device(None if device == "cpu" else device)
        try:
            return run(accelerate)
        finally:
            torch.set_default_device(None)

    want = seen(lambda model: model)
    with policy.taking_everything(), runtime.recording() as plans:
        assert_alike(seen(vk.accelerate), want)
    assert plans


def test_a_folded_scale_keeps_float16s_range(device):
    model = nn.Sequential(conv(8, 8), nn.BatchNorm2d(8)).to(device).eval().requires_grad_(False)
    model[1].weight.mul_(1e-6)
    x = images(2, 8, 6, 6, device=device, dtype=torch.float32, grad=True)
    (want,) = torch.autograd.grad(model(x).sum() * 8192, x)
    with policy.taking_everything():
        (got,) = torch.autograd.grad(vk.accelerate(model.half())(x.half()).sum(dtype=torch.float32) * 8192, x)
    assert (got - want).norm() < 0.05 * want.norm()  # a gain of 1e-6 has four bits in float16

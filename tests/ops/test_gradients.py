"""Gradients of every function through every epilogue, to the second order."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from oracle import LAYOUTS, assert_same, following
from reference import (
    SMALL,
    Call,
    channels_last,
    check_both_ways,
    gradients,
    leaves,
    normals,
    small_integers,
    with_epilogues,
)

import vggkernels as vk
from vggkernels import runtime
from vggkernels.planner.problem import Form

LINEAR, CONV = SMALL[0], SMALL[2]
VGG = Call("conv2d", (2, 8, 6, 8), (12, 8, 3, 3), {"padding": 1, "activation": "relu", "pool": 2})
TINY = Call("conv2d", (1, 2, 3, 4), (2, 2, 2, 2), {"padding": (1, 0)})


def positional(call, tensors):
    return lambda *values: call.ours(dict(zip(tensors, values, strict=True))), list(leaves(tensors).values())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", with_epilogues(SMALL), ids=str)
def test_exact_through_every_epilogue(device, call, layout):
    for dtype in (torch.float16, torch.float32):
        check_both_ways(call, call.tensors(dtype, device, layout))


@pytest.mark.parametrize("call", [*SMALL, *with_epilogues([TINY])], ids=str)
def test_gradcheck_and_gradgradcheck(device, call):
    function, values = positional(call, call.tensors(device=device, make=normals))
    assert torch.autograd.gradcheck(function, values, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("call", with_epilogues([VGG.changed(activation=None, pool=None)]), ids=str)
def test_gradient_penalty(device, call):
    def penalty(run, tensors):
        outputs = run(tensors)
        (slope,) = torch.autograd.grad([each.square().sum() for each in outputs], tensors["input"], create_graph=True)
        return gradients(slope.square().sum(), tensors, None)

    tensors = leaves(call.tensors(device=device))
    torch.testing.assert_close(penalty(call.ours, tensors), penalty(call.theirs, tensors))


@pytest.mark.parametrize("keep", ["before", "after"])
@pytest.mark.parametrize("used", [0, 1])
def test_one_of_two_outputs_is_used(device, keep, used):
    call = VGG.changed(keep=keep)
    tensors = leaves(call.tensors(device=device))
    got, want = (gradients(run(tensors)[used].sum(), tensors, None) for run in (call.ours, call.theirs))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("call", with_epilogues([CONV]), ids=str)
@pytest.mark.parametrize("element", [torch.float16, torch.bfloat16])
def test_float32_outputs_of_16_bit_operands(device, call, element):
    call = call.changed(out_dtype=torch.float32)
    tensors = call.tensors(element, device)
    assert {each.dtype for each in call.ours(tensors)} == {torch.float32}
    check_both_ways(call, tensors)


def test_float32_vectors_beside_16_bit_operands(device):
    call = CONV.changed(("scale", "slope"), activation="prelu")
    for wide in (("bias",), ("scale",), ("bias", "scale", "slope")):
        tensors = call.tensors(torch.float16, device)
        check_both_ways(call, tensors | {name: tensors[name].float() for name in wide})


def test_scalars_and_residuals_broadcast(device):
    call = CONV.changed(("scale", "slope", "residual"), activation="prelu")
    tensors = call.tensors(device=device)
    cuts = {"scale": tensors["scale"][0], "slope": tensors["slope"][:1], "residual": tensors["residual"][0, :, :1]}
    check_both_ways(call, tensors | cuts)


@pytest.mark.parametrize("call", SMALL[1:], ids=str)
def test_unbatched_and_flipped(device, call):
    call = call.changed(("residual",), activation="relu", keep="before", flip=True)
    tensors = call.tensors(device=device)
    check_both_ways(call, tensors | {name: tensors[name][0] for name in ("input", "residual")})


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5), (2, 0, 5)])
def test_linear_with_any_leading_dimensions(device, shape):
    call = Call("linear", shape, (4, 5), {"activation": "relu", "keep": "before", "beta": 2}, ("bias", "residual"))
    tensors = call.tensors(device=device)
    check_both_ways(call, tensors)
    check_both_ways(call, tensors | {"bias": tensors["residual"].flip(-1)})
    check_both_ways(Call("linear", shape, (5,)), {"input": tensors["input"], "weight": tensors["weight"][0]})


def forms_run(action):
    forms = []
    with runtime.observing(
        lambda plan, problem, _: forms.append("pointwise" if "pointwise" in plan.kernel else problem.form)
    ):
        action()
    return forms


def test_only_the_gradients_asked_for_are_computed():
    call = VGG.changed(activation=None, pool=None)
    work = {"input": Form.transposed, "weight": Form.weight_gradient, "bias": "pointwise"}
    for name, form in work.items():
        frozen, thawed = leaves(call.tensors(), [name]), leaves(call.tensors())
        for tensors in (frozen, thawed) if name != "weight" else (frozen,):
            (output,) = call.ours(tensors)
            assert forms_run(partial(torch.autograd.grad, output, tensors[name], output)) == [form]
    (output,) = call.ours(thawed)
    assert Form.transposed not in forms_run(partial(output.backward, output, inputs=[thawed["weight"]]))


def test_any_subset_of_operands_can_ask(device):
    call = VGG.changed(("scale", "residual"))
    tensors = call.tensors(torch.float32, device)
    for wanted in itertools.combinations(tensors, 2):
        check_both_ways(call, tensors, wanted)


def test_a_frozen_layer_saves_only_its_weight_and_a_mask():
    saved, tensors = [], leaves(VGG.tensors(), ["input"])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        VGG.ours(tensors)
    weight, mask = saved
    assert weight is tensors["weight"]
    assert mask.nbytes == 2 * 6 * 8 * 12 // 4


def test_backward_runs_twice_and_then_frees_what_it_saved(device):
    tensors = leaves(VGG.tensors(torch.float32, device, make=normals))
    outputs = VGG.ours(tensors)
    first = gradients(outputs, tensors, outputs, retain_graph=True)
    torch.testing.assert_close(gradients(outputs, tensors, outputs), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        gradients(outputs, tensors, outputs)


def test_the_output_may_change_in_place_but_a_saved_operand_may_not():
    tensors = leaves(VGG.tensors())
    want = gradients(VGG.theirs(tensors)[0].mul(3).sum(), tensors, None)
    torch.testing.assert_close(gradients(VGG.ours(tensors)[0].mul_(3).sum(), tensors, None), want)
    (output,) = VGG.ours(tensors)
    tensors["weight"].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("size", [(6, 8), (7, 5)])
def test_ties_and_nan_in_a_pooling_window_go_as_in_pytorch(device, activation, size):
    call = Call("conv2d", (4, 8, *size), (8, 8, 1, 1), {"activation": activation, "pool": 2}, ("residual",))
    tensors = call.tensors(torch.float32, device)
    values = torch.tensor([-1, 0, 1, 1, math.nan, math.inf, -math.inf], device=device)
    tensors["residual"] = values[torch.randint(len(values), tensors["residual"].shape)]
    check_both_ways(call, tensors | {"weight": 0 * tensors["weight"]}, ["residual"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_have_their_operands_layout(device, layout):
    tensors = leaves(VGG.tensors(torch.float16, device, layout))
    outputs = VGG.ours(tensors)
    for upstream in (outputs[0].contiguous(), channels_last(outputs[0])):
        for name, gradient in gradients(outputs, tensors, upstream, retain_graph=True).items():
            assert gradient.stride() == tensors[name].stride()


def test_lazily_negated_and_zero_gradients():
    tensors = VGG.tensors()
    values = small_integers((2, 12, 3, 4))
    for upstream in (
        torch.complex(values, values).conj().imag,
        torch._efficientzerotensor(values.shape, dtype=values.dtype),
    ):
        check_both_ways(VGG, tensors, upstream=[upstream])


def test_backward_keeps_the_forward_calls_precision():
    tensors, rounded = leaves(CONV.tensors(torch.float32), ["input", "weight"]), []
    with following("tf32"):
        outputs = CONV.ours(tensors)
    with following("fp32"), runtime.observing(lambda _, problem, __: rounded.append(problem.tf32)):
        gradients(outputs, tensors, outputs)
    assert rounded == [True, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    function, values = positional(VGG, tensors := VGG.tensors())
    torch.utils.checkpoint.checkpoint(function, *values, use_reentrant=reentrant)[0].sum().backward()
    exact = leaves(tensors)
    for value, want in zip(values, gradients(VGG.theirs(exact)[0].sum(), exact, None).values(), strict=True):
        assert_same(value.grad, want)


@pytest.mark.parametrize("call", [LINEAR.changed(activation="silu"), VGG, SMALL[4]], ids=str)
def test_torch_func(call):
    tensors = call.tensors(make=normals)

    def results(run):
        def loss(weight, input):
            return run(tensors | {"weight": weight, "input": input})[0].square().sum()

        weight, input = tensors["weight"], tensors["input"]
        return [
            torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(weight, input),  # a gradient for each example
            torch.func.vmap(loss, (0, None))(torch.stack([weight, -weight]), input),
            torch.func.jvp(torch.func.grad(loss), (weight, input), (weight.cos(), input.sin())),
        ]

    torch.testing.assert_close(results(call.ours), results(call.theirs))


def test_a_short_training_run_follows_pytorch(device):
    def train(conv, linear):
        torch.manual_seed(1)
        shapes = [(8, 3, 3, 3), (8,), (4, 128), (4,)]
        parameters = [torch.nn.Parameter(normals(shape).to(device) / 8) for shape in shapes]
        images, labels = normals((6, 3, 8, 8)).to(device), torch.arange(6, device=device) % 4
        optimizer, losses = torch.optim.SGD(parameters, lr=0.05, momentum=0.9), []
        for _ in range(10):
            optimizer.zero_grad()
            loss = F.cross_entropy(linear(conv(images, *parameters[:2]).flatten(1), *parameters[2:]), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    got = train(partial(vk.conv2d, padding=1, activation="relu", pool=2), vk.linear)
    assert got == pytest.approx(train(lambda *each: F.max_pool2d(F.conv2d(*each, padding=1).relu(), 2), F.linear))
    assert got[-1] < got[0] / 2

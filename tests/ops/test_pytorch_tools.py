"""Autocast, torch.compile, torch.export, tracing and the dispatcher."""

import io

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, assert_same
from reference import SMALL, Call, as_tuple, gradients, in_float64, leaves, with_epilogues
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import vggkernels as vk

VGG = Call("conv2d", (2, 8, 6, 8), (12, 8, 3, 3), {"padding": 1, "activation": "relu", "pool": 2})
FUSED = [
    VGG.changed(("scale", "residual"), keep="after", alpha=0.5, beta=2),
    VGG.changed(("slope",), activation="prelu", padding="same", flip=True),
    Call("linear", (2, 3, 5), (6, 5), {"activation": "leaky_relu", "slope": 0.25}),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def function_of(call):
    function, options = getattr(vk, call.name), call.options
    return lambda tensors: as_tuple(function(**tensors, **options))


def results(run, tensors):
    outputs = run(tensors)
    return outputs, gradients(outputs, tensors, [torch.full_like(each, 2) for each in outputs])


def assert_as_eager(run, eager, tensors):
    torch.testing.assert_close(results(run, tensors), results(eager, tensors), rtol=0, atol=0, check_stride=True)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


class Network(torch.nn.Module):
    """A strided layer, a transposed one and a linear one."""

    def __init__(self):
        super().__init__()
        shapes = [(8, 3, 3, 3), (8,), (8, 4, 2, 2), (5, 4)]
        self.weights = torch.nn.ParameterList(torch.randint(-1, 2, shape).float() for shape in shapes)

    def forward(self, image):
        down, bias, up, last = self.weights
        hidden = vk.conv2d(image, down, bias, 2, 1, activation="relu", pool=2)
        return vk.linear(vk.conv_transpose2d(hidden + 1, up, stride=2).sum((2, 3)), last)


def image(*shape, device="cpu"):
    return torch.randint(-1, 2, shape, device=device).float()


def assert_trains_as(model, network, input):
    got, want = (each(input) for each in (model, network))
    assert_same(got, want)
    found = (torch.autograd.grad(out.sum(), list(each.parameters())) for out, each in ((got, model), (want, network)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("call", [*SMALL, *FUSED], ids=str)
def test_autocast(device, call, low):
    tensors = leaves(call.tensors(torch.float32, device))
    with torch.autocast(device, low):
        outputs, found = results(call.ours, tensors)
        with torch.no_grad():
            assert call.ours(tensors)[0].dtype == low
        assert call.ours(in_float64(tensors))[0].dtype == torch.float64
        assert call.ours(tensors, out_dtype=torch.float32)[0].dtype == torch.float32
    assert {each.dtype for each in outputs} == {low}
    assert {each.dtype for each in found.values()} == {torch.float32}
    want = results(call.theirs, in_float64(tensors))
    torch.testing.assert_close((outputs, found), want, check_dtype=False, rtol=2**-8, atol=0)


def test_autocast_of_another_device_changes_nothing():
    torch.set_autocast_enabled("cuda", True)
    try:
        assert VGG.ours(VGG.tensors(torch.float32))[0].dtype == torch.float32
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("call", [*SMALL, *FUSED], ids=str)
def test_compiled_values_gradients_and_strides(device, call):
    eager = function_of(call)
    compiled = torch.compile(eager, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_as_eager(compiled, eager, leaves(call.tensors(torch.float32, device, "nhwc")))


def test_new_sizes_need_no_new_compilation(device):
    network = Network().to(device)
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_as(compiled, network, image(2, 3, 16, 20, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((5, 3, 13, 30), (4, 3, 18, 11)):
            assert_trains_as(compiled, network, image(*shape, device=device))


def test_inductor(device):
    network = Network().to(device)
    with torch.compiler.config.patch(force_disable_caches=True):
        compiled = torch.compile(network, fullgraph=True, dynamic=True)
        input = image(2, 3, 16, 20, device=device).contiguous(memory_format=torch.channels_last)
        assert_trains_as(compiled, network, input)


def test_compiled_autocast_and_inference_mode(device):
    eager, tensors = function_of(VGG), leaves(VGG.tensors(torch.float32, device))
    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        assert_as_eager(compiled, eager, tensors)
        with torch.inference_mode():
            torch.testing.assert_close(compiled(tensors), eager(tensors), rtol=0, atol=0)


def test_torch_func_inside_a_compiled_graph():
    tensors = VGG.tensors()

    def gradient_of_each_image(images):
        def loss(weight, image):
            return vk.conv2d(image, weight, **VGG.options).sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(tensors["weight"], images)

    compiled = torch.compile(gradient_of_each_image, fullgraph=True, backend="aot_eager")
    assert_same(compiled(tensors["input"]), gradient_of_each_image(tensors["input"]))


def test_a_plan_is_forced_inside_a_compiled_graph():
    tensors, plan = VGG.tensors(), vk.Plan(kernel="direct", split_k=1)
    compiled = torch.compile(function_of(VGG.changed(plan=plan)), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tensors), VGG.theirs(tensors))
    compiled = torch.compile(lambda each: vk.conv2d(**each, plan=vk.Plan(split_k=3)), fullgraph=True, backend="eager")
    with pytest.raises(ValueError, match="split_k=3"):
        compiled(tensors)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_trained(device, strict):
    network, file = Network().to(device), io.BytesIO()
    free = {"image": dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)}
    with torch.no_grad():
        program = torch.export.export(
            network, (image(2, 3, 16, 20, device=device),), dynamic_shapes=free, strict=strict
        )
    torch.export.save(program, file)
    file.seek(0)
    input = image(4, 3, 13, 30, device=device)
    assert_trains_as(torch.export.load(file).module(), network, input)
    with torch.no_grad():
        assert_same(program.run_decompositions().module()(input), network(input))


@pytest.mark.filterwarnings("ignore")
def test_tracers_record_the_call():
    network, first, second = Network(), image(2, 3, 16, 20), image(2, 3, 16, 20)
    network(first)  # a cached plan must not hide the call
    for traced in (torch.jit.trace(network, first), torch.fx.symbolic_trace(network), make_fx(network)(first)):
        assert_same(traced(second), network(second))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", [*SMALL, *with_epilogues([SMALL[2]])], ids=str)
def test_meta_tensors_get_the_real_shapes_and_strides(call, layout):
    real, meta = (results(call.ours, leaves(call.tensors(torch.float16, each, layout))) for each in ("cpu", "meta"))
    for got, want in zip((*meta[0], *meta[1].values()), (*real[0], *real[1].values()), strict=True):
        assert (got.shape, got.stride(), got.dtype) == (want.shape, want.stride(), want.dtype)


def test_opcheck(device):
    tensors = leaves(FUSED[0].tensors(torch.float32, device, "nhwc"))
    with Recorder() as recorder:
        results(function_of(FUSED[0]), tensors)
    calls = {operator: arguments for operator, arguments in recorder.calls if operator.namespace == "vggkernels"}
    assert len(calls) == 4
    calls[torch.ops.vggkernels._bias_gradient.default] = (tensors["residual"], torch.float32)
    for operator, arguments in calls.items():
        torch.library.opcheck(operator, tuple(each.detach() if torch.is_tensor(each) else each for each in arguments))
    operands = [tensors.get(name) for name in ("input", "weight", "bias", "scale", "residual", "slope")]
    options = (2, False, [1], [1], [1], [0], None, 1, "relu", 2, "after", 0.5, 2.0, None, False, None, None)
    torch.library.opcheck(torch.ops.vggkernels.layer.default, (*operands, *options))


@pytest.mark.parametrize("call", [*SMALL, *FUSED], ids=str)
def test_pytorch_runs_no_convolution_or_product_for_us(device, call):
    tensors = leaves(call.tensors(torch.float32, device))
    with Recorder() as recorder:
        found = gradients(sum(each.square().sum() for each in call.ours(tensors)), tensors, None, create_graph=True)
        gradients(found["input"].square().sum(), tensors, None)
    names = {operator.name() for operator, _ in recorder.calls}
    assert "vggkernels::_weight_gradient" in names
    assert not [name for name in names if "conv" in name or name.endswith(("mm", "mv", "dot"))]


def test_a_tensor_subclass_keeps_its_class():
    class Tagged(torch.Tensor):
        pass

    input, weight = image(1, 3, 5, 5), image(4, 3, 3, 3).requires_grad_()
    output = vk.conv2d(input.as_subclass(Tagged), weight, activation="relu")
    assert type(output) is Tagged
    want = F.conv2d(input, weight).relu()
    assert_same(*(torch.autograd.grad(each.sum(), weight)[0].as_subclass(torch.Tensor) for each in (output, want)))

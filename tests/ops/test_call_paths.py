"""Every way to run a call reads its keywords, their defaults and its integers alike."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import check, images
from reference import SMALL, Call, as_tuple, gradients, in_float64, leaves, signs, without_cudnn
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import vggkernels as vk


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return operator(*arguments, **keywords or {})


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(tensors)


def under_a_dispatch_mode(function, tensors):
    with Passing():
        return function(tensors)


def compiled(function, tensors, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend="aot_eager")(tensors)


def exported(function, tensors):
    return torch.export.export(Calling(function), (tensors,))


def traced(function, tensors):
    return torch.fx.symbolic_trace(Calling(lambda given: function({name: given[name] for name in tensors})))(tensors)


# Each takes a function of a dictionary of tensors, and that dictionary.
EAGER_PATHS = {
    "gradients": lambda function, tensors: function(tensors),
    "dispatch mode": under_a_dispatch_mode,
    "torch.func": lambda function, tensors: torch.func.vjp(function, tensors)[0],
    "torch.fx": traced,
    "plain": lambda function, tensors: function(leaves(tensors, ())),
}
CAPTURED_PATHS = {
    "compiled": compiled,
    "exported": lambda function, tensors: exported(function, tensors).module()(tensors),
    "decomposed": lambda function, tensors: exported(function, tensors).run_decompositions().module()(tensors),
}
PATHS = EAGER_PATHS | CAPTURED_PATHS
WITHOUT_GRADIENTS = ("plain", "decomposed")

# Keywords and extra tensors. Each keyword comes with and without those that have a default for it.
KEYWORDS = [
    ({}, ()),
    ({"activation": None, "pool": None, "slope": None, "keep": None, "flip": False, "plan": None}, ()),
    ({"activation": "relu"}, ()),
    ({"activation": "silu"}, ()),
    ({"activation": "leaky_relu"}, ()),
    ({"activation": "leaky_relu", "pool": 2}, ()),
    ({"activation": "leaky_relu", "plan": None}, ()),
    ({"activation": "leaky_relu", "slope": None, "keep": "before"}, ()),
    ({"activation": "leaky_relu", "keep": "after"}, ()),
    ({"activation": "leaky_relu", "slope": 0}, ()),
    ({"activation": "leaky_relu", "slope": 0.25}, ()),
    ({"activation": "prelu"}, ("slope",)),
    ({"pool": 2}, ()),
    ({"flip": True}, ()),
    ({"alpha": 2}, ()),
    ({"beta": 3}, ()),
    ({}, ("scale",)),
    ({}, ("residual",)),
    ({"alpha": 0.5}, ("scale", "residual")),
    ({"beta": -2.0}, ("residual",)),
    ({"out_dtype": torch.float32, "plan": vk.Plan(kernel="direct")}, ()),
]
LINEAR, CONV2D, TRANSPOSED = SMALL[0], SMALL[2], SMALL[5]
FAST = [Call("conv2d", (2, 64, 8, 8), (64, 64, 3, 3), {"padding": 1}), Call("linear", (2, 9, 128), (64, 128))]


def with_keywords(layer):
    def fits(options):
        return ("pool" not in options or layer.name.endswith("2d")) and not (
            options.get("flip") and layer.name == "linear"
        )

    return [layer.changed(extras, **options) for options, extras in KEYWORDS if fits(options)]


def assert_follows_the_formula(path, calls, device, dtype=torch.float32, spelled=None, run=None):
    """The calls share one function, so that a compiler starts once. `spelled` stands in for their options."""
    operands = [call.tensors(dtype, device, make=signs) for call in calls]
    tensors = {f"{name}{at}": each for at, given in enumerate(operands) for name, each in leaves(given).items()}
    names = [list(given) for given in operands]
    ours = [
        (getattr(vk, call.name), options)
        for call, options in zip(calls, spelled or [call.options for call in calls], strict=True)
    ]

    def operands_of(tensors, at):
        return {name: tensors[f"{name}{at}"] for name in names[at]}

    def function(tensors):
        return [as_tuple(layer(**operands_of(tensors, at), **options)) for at, (layer, options) in enumerate(ours)]

    exact = in_float64(tensors)
    got = (run or PATHS[path])(function, tensors)
    for at, call in enumerate(calls):
        with without_cudnn():
            want = call.theirs(operands_of(exact, at))
        assert_near(got[at], want, call)
    if path not in WITHOUT_GRADIENTS:
        with without_cudnn():
            want = [call.theirs(operands_of(exact, at)) for at, call in enumerate(calls)]
            wanted = gradients(sum(each.sum() for outputs in want for each in outputs), exact, None)
        found = gradients(sum(each.sum() for outputs in got for each in outputs), tensors, None)
        for name in wanted:  # TF32 rounds a gradient that has been multiplied by 0.01 to 11 bits
            assert (found[name] - wanted[name]).norm() <= 1e-3 * wanted[name].norm() + 1e-4, name


def assert_near(got, want, call):
    """Sums of signs are exact, so only the last rounding is left."""
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-3, atol=1e-6, msg=lambda text: f"{call}\n{text}")


@pytest.mark.parametrize("path", EAGER_PATHS)
@pytest.mark.parametrize("layer", SMALL, ids=lambda call: call.name)
def test_keywords_and_defaults(device, layer, path):
    assert_follows_the_formula(path, with_keywords(layer), device)


@pytest.mark.parametrize("path", CAPTURED_PATHS)
@pytest.mark.parametrize("layer", [LINEAR, CONV2D], ids=lambda call: call.name)
def test_keywords_and_defaults_in_a_graph(device, layer, path):
    assert_follows_the_formula(path, with_keywords(layer), device)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", FAST, ids=lambda call: call.name)
def test_keywords_and_defaults_of_the_fast_kernels(layer, dtype):
    if dtype is torch.bfloat16:
        layer = Call(layer.name, layer.input, layer.weight, layer.options | {"out_dtype": torch.float32})
    assert_follows_the_formula("plain", with_keywords(layer), "cuda", dtype)


def test_leaky_relu_leaks_by_default(device):
    ones = torch.ones(1, 1, 1, 1, device=device)
    assert vk.conv2d(-ones, ones, activation="leaky_relu").item() == pytest.approx(-0.01)
    assert vk.linear(-ones[0], ones[0, 0], activation="leaky_relu").item() == pytest.approx(-0.01)


GROUPED = Call(
    "conv_transpose2d",
    (2, 4, 3, 3),
    (4, 3, 3, 2),
    {"stride": 2, "padding": 1, "dilation": 2, "output_padding": 1, "groups": 2, "pool": 2},
)
NUMBERS = CONV2D.changed(("residual",), activation="leaky_relu", slope=0.25, alpha=2.0, beta=-0.5)
ONE_INTEGER = {"np.int64": np.int64, "np.uint8": np.uint8, "0-d array": np.array, "0-d tensor": torch.tensor}
PAIRS = {
    "array": lambda side: np.array([side, side]),
    "array of one": lambda side: np.array([side], dtype=np.int32),
    "tuple of np.int64": lambda side: (np.int64(side), side),
    "list of tensors": lambda side: [torch.tensor(side), torch.tensor([side])],
    "torch.Size": lambda side: torch.Size([side, side]),
}
ONE_NUMBER = [np.float32, np.float64, torch.tensor]


def spellings():
    """The calls, and their options written in other types."""
    integers = [{name: spell(side) for name, side in GROUPED.options.items()} for spell in ONE_INTEGER.values()]
    integers += [
        {name: side if name == "groups" else spell(side) for name, side in GROUPED.options.items()}
        for spell in PAIRS.values()
    ]
    numbers = [
        NUMBERS.options | {name: spell(NUMBERS.options[name]) for name in ("slope", "alpha", "beta")}
        for spell in ONE_NUMBER
    ]
    return [GROUPED] * len(integers) + [NUMBERS] * len(numbers), integers + numbers


@pytest.mark.parametrize("path", PATHS)
def test_numpy_and_tensors_as_options(path):
    calls, spelled = spellings()
    # Dynamo takes these for data, and breaks its graph where their values are read.
    run = functools.partial(compiled, fullgraph=False) if path == "compiled" else None
    assert_follows_the_formula(path, calls, "cpu", spelled=spelled, run=run)


def test_an_array_that_changes_is_read_again():
    x, w, stride = torch.ones(1, 1, 6, 6), torch.ones(1, 1, 1, 1), np.array([1, 2])
    assert vk.conv2d(x, w, stride=stride).shape[2:] == (6, 3)
    stride += 1
    assert vk.conv2d(x, w, stride=stride).shape[2:] == (3, 2)


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
@pytest.mark.parametrize(
    "options", [{"stride": np.int64(2)}, {"groups": np.int32(1)}, {"alpha": np.float64(2)}], ids=str
)
def test_one_numpy_option_in_a_compiled_call(options):
    call = CONV2D.changed(**{name: value.item() for name, value in options.items()})
    run = functools.partial(compiled, fullgraph=False)
    assert_follows_the_formula("compiled", [call], "cpu", spelled=[call.options | options], run=run)


MODULES = {
    "stride": lambda: nn.Conv2d(4, 4, 3, stride=np.int64(2)),
    "padding": lambda: nn.Conv2d(4, 4, 3, padding=np.array([1, 2])),
    "groups": lambda: nn.Conv2d(4, 4, 3, groups=np.int64(2)),
    "output_padding": lambda: nn.ConvTranspose2d(4, 4, 3, stride=2, output_padding=(np.int64(1), 0)),
    "slope": lambda: nn.LeakyReLU(np.float64(0.25)),
    "eps": lambda: nn.BatchNorm2d(4, eps=np.float64(0.25)).eval(),
    "pool": lambda: nn.MaxPool2d(np.int64(2)),
}


@pytest.mark.parametrize("option", MODULES)
def test_an_accelerated_module_with_a_numpy_option(option):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), MODULES[option](), nn.ReLU())
    check(model.double(), images(2, 4, 8, 8, device="cpu", grad=True))


NOT_INTEGERS = [1.0, True, np.float64(1), np.True_, torch.tensor(1.0), (1.0, 1), (True, True), np.ones(2), None]


@pytest.mark.parametrize("name", ["stride", "padding", "dilation", "groups", "output_padding"])
@pytest.mark.parametrize("path", ["plain", "gradients", "dispatch mode", "torch.fx"])
def test_what_only_equals_an_integer_is_refused_although_its_plan_is_cached(path, name):
    tensors, options = leaves(TRANSPOSED.tensors()), {"stride": 2}
    for value in (1, 1 if name == "groups" else (1, 1)):
        PATHS[path](lambda each, value=value: vk.conv_transpose2d(**each, **options | {name: value}), tensors)
    for value in [*NOT_INTEGERS, torch.tensor([1, 1]), np.ones((1, 2), int), range(1, 2)]:
        with pytest.raises(TypeError):
            F.conv_transpose2d(**tensors, **options | {name: value})
        with pytest.raises(TypeError, match=f"{name} takes integers"):
            PATHS[path](lambda each, value=value: vk.conv_transpose2d(**each, **options | {name: value}), tensors)


@pytest.mark.parametrize("path", [*EAGER_PATHS, "exported"])
@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"activation": "prelu"}, ValueError, "slope must be a tensor"),
        ({"activation": "relu", "slope": 0.5}, ValueError, "slope is a number for"),
        ({"pool": 2.0}, TypeError, "pool takes integers"),
        ({"pool": (2, 1)}, (ValueError, RuntimeError), "pool"),
        ({"padding": ""}, ValueError, "padding must be 'same'"),
        ({"alpha": torch.ones((), requires_grad=True)}, TypeError, "cannot have a gradient"),
    ],
)
def test_every_path_refuses_alike(path, options, kind, message):
    tensors = leaves(CONV2D.tensors())
    PATHS["plain"](lambda each: vk.conv2d(**each, pool=2), tensors)
    with pytest.raises(kind, match=message):
        PATHS[path](lambda each: vk.conv2d(**each, **options), tensors)

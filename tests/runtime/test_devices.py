"""A call touches only its tensors' device, and keeps a current context that belongs to it."""

import ctypes
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from oracle import assert_same, float64, layer
from torch._subclasses import FakeTensorMode

import vggkernels as vk
from vggkernels import runtime


def test_only_the_inputs_card_is_asked_whether_our_kernels_run(monkeypatch):
    """As in one rank of a job on eight cards."""
    with FakeTensorMode():
        x = torch.empty(1, device="meta")
        x.fake_device = torch.device("cuda", 5)
    asked = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(runtime, "why_unusable", lambda device: asked.append(device) or "it is too old")
    with pytest.warns(UserWarning, match="it is too old"):
        vk.accelerate(lambda *inputs, **keywords: None)(3, torch.ones(1), nested={"images": [x]})
    assert set(asked) == {torch.device("cuda", 5)}


CONTEXTS_AFTER_WORK = """
import sys, torch, vggkernels as vk
device = torch.device(sys.argv[1])
if device.type == "cuda":
    torch.cuda.set_device(device)
else:
    torch.cuda.init()
model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.ReLU()).to(device)
x = torch.randn(2, 16, 8, 8, device=device)
with torch.set_grad_enabled(device.type == "cuda"):
    outputs = [vk.conv2d(x, model[0].weight), vk.accelerate(model)(x)]
if device.type == "cuda":
    sum(each.sum() for each in outputs).backward()
    vk.explain(model, x)  # it always starts Dynamo, which may itself open the current device
vk.plans(vk.conv2d, x, model[0].weight)
print([index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)])
"""


def contexts_after_work_on(device):
    output = subprocess.check_output([sys.executable, "-c", CONTEXTS_AFTER_WORK, device], text=True, timeout=300)
    return output.splitlines()[-1]


@pytest.mark.gpu
def test_work_on_the_host_opens_no_context():
    assert contexts_after_work_on("cpu") == "[]"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_on_the_second_gpu_opens_no_context_on_the_first():
    assert contexts_after_work_on("cuda:1") == "[1]"


def driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def handle_from(name, *arguments):
    """For the driver's functions that write a handle to their first argument."""
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


@contextmanager
def in_a_green_context():
    """It has half of the card's multiprocessors, and a stream of its own that is current."""
    sm_resource, default_stream, non_blocking = 1, 1, 1  # values of the driver's enumerations
    whole, resource, rest = ((ctypes.c_uint64 * 128)() for _ in range(3))  # each is larger than a CUdevResource
    index, groups = torch.cuda.current_device(), ctypes.c_uint(1)
    half = torch.cuda.get_device_properties(index).multi_processor_count // 16 * 8  # they are dealt out in eights
    driver("cuDeviceGetDevResource", index, whole, sm_resource)
    driver("cuDevSmResourceSplitByCount", resource, ctypes.byref(groups), whole, rest, 0, half)
    green = handle_from(
        "cuGreenCtxCreate", handle_from("cuDevResourceGenerateDesc", resource, 1), index, default_stream
    )
    stream = handle_from("cuGreenCtxStreamCreate", green, non_blocking, 0)
    before, context = handle_from("cuCtxGetCurrent"), handle_from("cuCtxFromGreenCtx", green)
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
            driver("cuCtxSetCurrent", context)
            yield context.value
    finally:
        driver("cuStreamSynchronize", stream)
        driver("cuCtxSetCurrent", before)  # PyTorch's allocator remembers the stream, so neither is destroyed


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 64, 15, 13), (5, 264)], ids=str)
def test_a_green_context_stays_current(shape):
    function = vk.conv2d if len(shape) == 4 else vk.linear
    planned_before, new = (layer(shape, outputs, torch.float16, "cuda", "nhwc") for outputs in (64, 88))
    function(*planned_before)
    results = []
    with in_a_green_context() as context:
        for operands in (planned_before, new):
            results.append(function(*operands))
            assert handle_from("cuCtxGetCurrent").value == context
    results.append(function(*new))
    for got, operands in zip(results, (planned_before, new, new), strict=True):
        assert_same(got, float64(*operands))

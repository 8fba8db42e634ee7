"""Where our kernels cannot run on a GPU, every way into the package names the cause and the remedy."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import vggkernels as vk
from vggkernels import runtime
from vggkernels.bench.measuring import hardware
from vggkernels.compiler import policy
from vggkernels.compiler.backend import backend
from vggkernels.planner.machine import H100
from vggkernels.runtime import extension

GPU = torch.device("cuda", 0)
CARD = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, L2_cache_size=H100.l2_bytes)
FAULTS = {
    "no kernels": ({"has_cuda": False}, "built without nvcc.*one of its wheels.*CUDA_HOME"),
    "old driver": ({"driver": 12080}, r"CUDA 13\.1.*driver is too old.*CUDA 12\.8: update the driver.*with CUDA 12"),
    "new PTX": (
        {"driver": 13000, "built_for": 0, "ptx_too_new": True},
        r"PTX for the H100, from CUDA 13\.1.*too new.*CUDA 13\.0: update the driver.*9\.0 in TORCH_CUDA_ARCH_LIST",
    ),
    "no code": ({"built_for": 0}, r"without code for the H100.*9\.0 in TORCH_CUDA_ARCH_LIST"),
}


@pytest.fixture
def pretend(monkeypatch):
    """Makes PyTorch and the extension describe an H100 that has the given faults."""

    def forget():
        for function in (runtime.machine_of, runtime.why_unusable):
            function.cache_clear()

    def pretend(has_cuda=True, driver=13010, built_for=90, ptx_too_new=False):
        answers = SimpleNamespace(
            cuda_versions=lambda: (13010, driver),
            describe_card=lambda _: (built_for, H100.shared_bytes, ptx_too_new, 1536, 24, [132, 132, 120]),
        )
        monkeypatch.setattr(extension, "_C", answers)
        monkeypatch.setattr(extension, "HAS_CUDA", has_cuda)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: CARD)

    forget()
    yield pretend
    forget()


@pytest.fixture(params=FAULTS)
def cause(request, pretend):
    faults, message = FAULTS[request.param]
    pretend(**faults)
    return message


def on_gpu(*shape):
    with FakeTensorMode():
        tensor = torch.empty(shape, device="meta")
    tensor.fake_device = GPU
    return tensor


def test_a_launch_raises_it(cause):
    with pytest.raises(RuntimeError, match=cause):
        runtime.machine_of(GPU)


def test_accelerate_warns_of_it(cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.warns(UserWarning, match=f"left every layer to PyTorch.*{cause}"):
        vk.accelerate(lambda x: None)(on_gpu(1))


def test_the_backend_warns_of_it(cause):
    with pytest.warns(UserWarning, match=cause):
        backend(torch.fx.symbolic_trace(torch.nn.ReLU()), [on_gpu(1)])


def test_the_commands_name_it(cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: GPU.index)
    with pytest.raises(hardware.StudyError, match=cause):
        hardware.require_gpu("timing")


@pytest.mark.gpu
def test_explain_names_it_and_the_model_still_runs(cause):
    model, x = torch.nn.Conv2d(64, 64, 3).to(GPU).eval(), torch.randn(2, 64, 32, 32, device=GPU)
    want = model(x)
    with pytest.warns(UserWarning, match=cause):
        explanation = vk.explain(model, x)
    assert f"Left with PyTorch: {runtime.why_unusable(GPU)}" in explanation
    with pytest.warns(UserWarning, match=cause):
        assert torch.equal(vk.accelerate(model)(x), want)


def test_machine_code_runs_under_an_older_driver_of_the_same_major_version(pretend):
    pretend(driver=13000)
    assert policy.unfit(GPU) is None


def test_a_build_without_the_hopper_kernels_is_of_use_too(pretend):
    pretend(built_for=80)
    assert (policy.unfit(GPU), runtime.machine_of(GPU).hopper) == (None, False)


def test_the_driver_says_how_many_blocks_fit(pretend):
    pretend()
    machine = runtime.machine_of(GPU)
    assert machine.concurrent_blocks(3) == 120
    assert (machine.resident_blocks(256, 16), machine.resident_blocks(32, 16)) == (6, 24)


OLD_DRIVER = "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"
READ_VERSIONS = f"""
import importlib.util
spec = importlib.util.spec_from_file_location("_C", {runtime._C.__file__!r})
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
print(*module.cuda_versions())
"""


@pytest.mark.skipif(not runtime.HAS_CUDA, reason="needs a build with nvcc")
def test_the_extension_reads_the_version_of_a_driver_that_it_cannot_use(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=OLD_DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    toolkit, driver = map(int, subprocess.check_output([sys.executable, "-c", READ_VERSIONS], env=environment).split())
    assert toolkit > driver == 11080

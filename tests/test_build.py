"""The build's options: a wheel without nvcc, and the list of cards."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROGRAM = """
import torch, vggkernels as vk
from vggkernels import runtime
x, w = torch.randint(-3, 4, (2, 5, 6, 7)).float(), torch.randint(-3, 4, (4, 5, 3, 3)).float()
want = torch.nn.functional.conv2d(x, w)
exact = [torch.equal(vk.conv2d(x.to(dtype), w.to(dtype)), want.to(dtype)) for dtype in (torch.half, torch.bfloat16)]
print(vk.__file__, runtime.HAS_CUDA, all(exact))
"""


def test_wheel_without_nvcc_says_so_and_runs_the_host_kernels(tmp_path):
    source, site = tmp_path / "a checkout", tmp_path / "site"
    for folder in ("csrc", "vggkernels"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)

    def python(*arguments, **environment):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    install = ["-m", "pip", "install", "-v", "--no-deps", "--no-build-isolation", "--target", site, source]
    assert "nvcc was not found" in python(*install, CUDA_HOME=str(tmp_path))
    assert f"{site / 'vggkernels' / '__init__.py'} False True" in python("-c", PROGRAM, PYTHONPATH=str(site))
    assert "built without nvcc" in python("-m", "vggkernels", "run", "-k", "classifier2", PYTHONPATH=str(site))


@pytest.fixture
def units(monkeypatch):
    """What setup.py would compile for a value of TORCH_CUDA_ARCH_LIST."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    setup = runpy.run_path(str(ROOT / "setup.py"))
    return lambda wanted: monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wanted) or setup["units"]("nvcc")


def test_the_architecture_list_is_honoured(units):
    assert all(
        f"code={target}" in units("")["sm80_mma_kernel"][1] for target in ("sm_75", "sm_80", "sm_90", "compute_90")
    )
    assert units("8.6")["study_layers"][1] == "-gencode=arch=compute_86,code=sm_86"
    assert ["sm90_tiled" in units(wanted) for wanted in ("", "8.6 8.9+PTX", "Hopper", "9.0a")] == [
        True,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(("wanted", "cause"), [("6.1", "need sm_70"), ("eight", "Unknown CUDA arch")])
def test_a_card_that_cannot_be_built_for_is_named(units, wanted, cause):
    with pytest.raises(SystemExit, match=f"TORCH_CUDA_ARCH_LIST={wanted}.*{cause}"):
        units(wanted)

"""A wheel built without nvcc, run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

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

"""Builds tests/simulator, which runs the block kernels' own source on the CPU."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
import pytest

ROOT = Path(__file__).parents[2]
TWINS = Path(__file__).parent
SOURCES = {
    "mma": ["sm80/mma/*.cu", "sm80/pack.cu"],
    "gather": ["sm80/gather/*.cu", "sm80/pack.cu"],
    "ladder": ["study/product.cu", "study/hopper.cu"],
}


def build(folder, family="mma"):
    """The kernels of one family. nvcc only finds the CUDA headers here: the host's compiler does the work."""
    if not shutil.which("nvcc"):
        pytest.skip("needs the CUDA headers that come with nvcc")
    includes = [f"-I{path}" for path in (TWINS, ROOT / "csrc", pybind11.get_include(), sysconfig.get_path("include"))]
    flags = ["-x", "c++", "-std=c++20", "-O1", "-include", "threads.h", "-Xcompiler=-fPIC,-fno-strict-aliasing,-w"]
    flags += ["-Xcompiler=-fvisibility=hidden", "-U_FORTIFY_SOURCE"]

    def compiled(source):
        subprocess.run(["nvcc", *flags, *includes, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)
        return folder / f"{source.stem}.o"

    sources = [path for pattern in SOURCES[family] for path in (ROOT / "csrc").glob(pattern)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, [TWINS / f"{family}.cpp", *sources]))
    library = folder / f"simulated_{family}.so"
    subprocess.run(["c++", "-shared", *objects, "-o", library], check=True)
    spec = importlib.util.spec_from_file_location(library.stem, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

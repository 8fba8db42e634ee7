"""Builds tests/simt, which runs the mma.sync and matrix-product kernels' own source on the CPU."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[1]
SIMT = ROOT / "tests" / "simt"
SOURCES = [SIMT / "module.cpp", ROOT / "csrc/portable/mma_kernel.cu", ROOT / "csrc/portable/product.cu"]


def build(folder):
    """nvcc only finds the CUDA headers here: the host's compiler does the work."""
    includes = [f"-I{path}" for path in (SIMT, ROOT / "csrc", pybind11.get_include(), sysconfig.get_path("include"))]
    flags = ["-x", "c++", "-std=c++20", "-O1", "-include", "simt.h", "-Xcompiler=-fPIC,-fno-strict-aliasing,-w"]
    objects = [folder / f"{source.stem}.o" for source in SOURCES]
    compilers = [
        subprocess.Popen(["nvcc", *flags, *includes, "-c", source, "-o", target])
        for source, target in zip(SOURCES, objects, strict=True)
    ]
    assert [compiler.wait() for compiler in compilers] == [0] * len(SOURCES)
    subprocess.run(["c++", "-shared", *objects, "-o", folder / "simulated_kernels.so"], check=True)
    spec = importlib.util.spec_from_file_location("simulated_kernels", folder / "simulated_kernels.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

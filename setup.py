"""Build the extension: PyTorch's BuildExtension for the bindings, and a ninja file of our own for the kernels.

CUDAExtension refuses a CPU-only torch and gives every file the same flags. The kernels need neither torch's
libraries nor its CUDA version, and the Hopper files need a target of their own.

TORCH_CUDA_ARCH_LIST names the cards to build for.
VGGKERNELS_DEBUG=1 makes a barrier that never completes trap instead of hang.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, _get_cuda_arch_flags, include_paths

ROOT = Path(__file__).resolve().parent
KERNELS = ROOT / "build" / "kernels"  # a fixed place, so that a rebuild compiles only what changed
CSRC = Path("../../csrc")  # as seen from there


def sources(folder: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT / "csrc")) for path in (ROOT / "csrc" / folder).rglob("*.cu"))


def object_name(source: str) -> str:
    return source.removesuffix(".cu").replace("/", "_")


TILED = "sm90/tiled_kernel.cu"  # compiled once for each kind of math
ANYWHERE = ["study/layers.cu", *sources("simt")]  # on the host too
ANY_GPU = [*sources("sm80"), "study/product.cu", "study/microbench.cu", "runtime/card.cu", "common/kernel_graph.cu"]
HOPPER = [name for name in sources("sm90") if name != TILED] + ["study/hopper.cu"]
MATHS = ["Float16", "Bfloat16", "Tf32", "Split"]

HOST_FLAGS = ["-O3", "-fPIC", "-fvisibility=hidden", "-fopenmp-simd"]
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"  # 8.0's machine code also runs on 8.6 to 8.9, and the PTX on newer cards
OLDEST_ARCHITECTURE = 70
HOPPER_TARGET = "-gencode=arch=compute_90a,code=sm_90a"


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=str(Path(home, "bin"))) if home else shutil.which("nvcc")


def toolkit_libraries(nvcc: str) -> list[str]:
    """Ask nvcc where it lives: the one on PATH may be a wrapper."""
    plan = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True, check=True).stderr
    named = re.findall(r'"?-L([^"\s]+)', plan)
    tops = [f"{top}/{lib}" for top in re.findall(r"^#\$ TOP=(.*)$", plan, re.MULTILINE) for lib in ("lib64", "lib")]
    return [folder for folder in named + tops if Path(folder, "libcudart_static.a").exists()]


def portable_targets(nvcc: str) -> list[str]:
    """nvcc's flags for TORCH_CUDA_ARCH_LIST, as PyTorch reads it."""
    wanted = os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
    try:
        targets: list[str] = _get_cuda_arch_flags()
    except (ValueError, IndexError) as error:
        sys.exit(f"vggkernels: TORCH_CUDA_ARCH_LIST={wanted}: {error}")
    known = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split()
    for number in sorted(set(re.findall(r"compute_(\d+)", " ".join(targets))), key=int):
        if int(number) < OLDEST_ARCHITECTURE:
            sys.exit(f"vggkernels: TORCH_CUDA_ARCH_LIST={wanted} asks for sm_{number}, but the kernels need sm_70")
        if f"compute_{number}" not in known:
            hint = "CUDA 12" if int(number) < 75 else "a newer toolkit"
            sys.exit(f"vggkernels: TORCH_CUDA_ARCH_LIST={wanted} asks for sm_{number}, which needs {hint}")
    return targets


def command_line(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


def compile_command(nvcc: str | None) -> str:
    """The compiler's messages go to a log beside each object, with ptxas's report of registers and spills."""
    if nvcc:
        debug = ["-DVK_DEBUG", "-lineinfo"] if os.environ.get("VGGKERNELS_DEBUG") == "1" else []
        words = [nvcc, "-O3", "-Xptxas=-v", "-Xcompiler=" + ",".join(HOST_FLAGS), *debug]
    else:
        headers = [f"-isystem{path}" for path in include_paths()]
        words = [*shlex.split(os.environ.get("CXX", "c++")), "-x", "c++", *HOST_FLAGS, *headers]
    command = command_line(*words, "-std=c++20", f"-I{CSRC}", "-I.")
    return f"{command} $flags -MD -MF $out.d -c $in -o $out 2> $out.log || (cat $out.log; false)"


def units(nvcc: str | None) -> dict[str, tuple[str, str]]:
    """Each object's source and flags."""
    if not nvcc:
        return {object_name(name): (name, "") for name in ANYWHERE}
    targets = " ".join(portable_targets(nvcc))
    portable = {object_name(name): (name, targets) for name in ANY_GPU + ANYWHERE}
    # Only the tests run these on the host, and optimising them for it would take a minute.
    portable |= {key: (name, f"{targets} -Xcompiler=-O1") for key, (name, _) in portable.items() if "depthwise" in key}
    if "compute_90" not in targets:
        return portable
    tiled = {f"sm90_tiled_{math}": (TILED, f"{HOPPER_TARGET} -DVK_MATH=k{math}") for math in MATHS}
    return portable | tiled | {object_name(name): (name, HOPPER_TARGET) for name in HOPPER}


def build_kernels(nvcc: str | None, objects: dict[str, tuple[str, str]]) -> list[str]:
    KERNELS.mkdir(parents=True, exist_ok=True)
    lines = [
        "rule generate",
        f"  command = {command_line(sys.executable)} $in $out",
        "  generator = 1",  # a build environment of pip's has a new interpreter path each time
        "rule compile",
        f"  command = {compile_command(nvcc)}",
        "  description = Compiling $out",
        "  depfile = $out.d",
        "  deps = gcc",
        f"build wgmma.cuh: generate {CSRC}/sm90/generate_wgmma.py",
    ]
    for name, (source, flags) in objects.items():
        lines += [f"build {name}.o: compile {CSRC / source} || wgmma.cuh", f"  flags = {flags}"]
    (KERNELS / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", KERNELS, "-j", jobs], check=True)
    return [str(KERNELS / f"{name}.o") for name in objects]


class BuildWithKernels(BuildExtension):
    def finalize_options(self) -> None:
        self.build_temp = str(ROOT / "build" / "bindings")
        super().finalize_options()

    def build_extension(self, extension: Extension) -> None:
        nvcc = find_nvcc()
        if not nvcc:
            print("vggkernels: nvcc was not found, so only the host kernels are built", file=sys.stderr)
        objects = units(nvcc)
        extension.extra_objects = build_kernels(nvcc, objects)
        extension.define_macros = [("VK_CUDA", str(int(bool(nvcc)))), ("VK_HOPPER", str(int("sm90_tiled" in objects)))]
        # No torch library is linked, so one binary loads under every torch version.
        extension.libraries = ["cudart_static", "dl", "rt"] if nvcc else []
        extension.library_dirs = toolkit_libraries(nvcc) if nvcc else []
        self.force = True  # ninja knows what changed; setuptools would look at module.cpp alone
        super().build_extension(extension)


setup(
    ext_modules=[
        CppExtension(
            "vggkernels._C",
            ["csrc/runtime/module.cpp"],
            include_dirs=[str(ROOT / "csrc"), pybind11.get_include()],
            extra_compile_args=["-std=c++20", "-O2", "-g0", "-fvisibility=hidden"],
            extra_link_args=["-pthread", "-Wl,--exclude-libs,ALL"],
        )
    ],
    cmdclass={"build_ext": BuildWithKernels},
)

"""Build the extension: PyTorch's BuildExtension for the bindings, and a ninja file of our own for the kernels.

CUDAExtension refuses a CPU-only torch and gives every file the same flags. The kernels need neither torch's
libraries nor its CUDA version, and the Hopper files need a target of their own.

CUDA_HOME, CUDA_PATH, CC, MAX_JOBS and TORCH_CUDA_ARCH_LIST mean what they mean for PyTorch's own extensions.
VGGKERNELS_DEBUG=1 makes a barrier that never completes trap instead of hang.
"""

import itertools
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

USUAL_CUDA_HOME = Path("/usr/local/cuda")
LEAST_TOOLKIT = (12, 5)  # for cudaGetDriverEntryPointByVersion
LEAST_TOOLKIT_FOR = {90: (12, 8), 100: (12, 8), 103: (12, 9), 110: (13, 0), 120: (12, 8), 121: (12, 9)}

BYTES_PER_JOB = 2 * 2**30  # the largest file's compilers, with room to spare
MEMORY_REPORT = Path("/proc/meminfo")
CONTAINER_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]


def find_nvcc() -> str | None:
    """In PyTorch's order. Its own CUDA_HOME is None under a CPU-only torch."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=Path(home, "bin").absolute())
    return shutil.which("nvcc") or shutil.which("nvcc", path=USUAL_CUDA_HOME / "bin")


def host_compiler_flags() -> list[str]:
    """nvcc takes one program, so of a CC such as `ccache gcc -pthread` it gets `gcc`."""
    words = shlex.split(os.environ.get("CC", ""))
    programs = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    return ["-ccbin", programs[-1]] if programs else []


def ask(nvcc: str, *options: str) -> str:
    command = [nvcc, *host_compiler_flags(), *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"vggkernels: `{shlex.join(command)}` failed:\n{done.stdout}")
    return done.stdout


def toolkit_libraries(nvcc: str) -> list[str]:
    """Ask nvcc where it lives: the one on PATH may be a wrapper."""
    plan = ask(nvcc, "--dryrun", "-c", "any.cu")
    named = re.findall(r'"?-L([^"\s]+)', plan)
    tops = [f"{top}/{lib}" for top in re.findall(r"^#\$ TOP=(.*)$", plan, re.MULTILINE) for lib in ("lib64", "lib")]
    return [folder for folder in named + tops if Path(folder, "libcudart_static.a").exists()]


def require_toolkit(nvcc: str, architectures: list[int], setting: str) -> None:
    """The error names the least toolkit for the whole list, so that one upgrade is enough."""
    major, minor = map(int, re.findall(r"release (\d+)\.(\d+)", ask(nvcc, "--version"))[0])
    least = max(LEAST_TOOLKIT_FOR.get(number, LEAST_TOOLKIT) for number in architectures)
    found = f"{nvcc} is CUDA {major}.{minor}. Point CUDA_HOME at another toolkit"
    if (major, minor) < least:
        sys.exit(f"vggkernels: {setting} needs CUDA {least[0]}.{least[1]} or later, but {found}")
    known = [int(number) for number in re.findall(r"compute_(\d+)", ask(nvcc, "--list-gpu-arch"))]
    for number in architectures:
        if number not in known:
            needed = "CUDA 12" if number < min(known) else "a newer toolkit"
            sys.exit(f"vggkernels: {setting} asks for sm_{number}, which needs {needed}, but {found}")


def portable_targets(nvcc: str) -> list[str]:
    """nvcc's flags for TORCH_CUDA_ARCH_LIST, as PyTorch reads it."""
    wanted = os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
    setting = f"TORCH_CUDA_ARCH_LIST={wanted}"
    try:
        targets: list[str] = _get_cuda_arch_flags()
    except (ValueError, IndexError) as error:
        sys.exit(f"vggkernels: {setting}: {error}")
    architectures = sorted({int(number) for number in re.findall(r"compute_(\d+)", " ".join(targets))})
    if architectures[0] < OLDEST_ARCHITECTURE:
        sys.exit(f"vggkernels: {setting} asks for sm_{architectures[0]}, but the kernels need sm_70")
    require_toolkit(nvcc, architectures, setting)
    return targets


def job_count() -> int:
    """MAX_JOBS, or else one job for each core that this process may use, as far as memory allows."""
    if (given := os.environ.get("MAX_JOBS", "")).isdigit():
        return int(given)
    available = 1024 * int(re.findall(r"MemAvailable:\s+(\d+)", MEMORY_REPORT.read_text())[0])
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    memory = min([available, *(int(limit) for limit in limits if limit.isdigit())])
    return max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_PER_JOB))


def command_line(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


def compile_command(nvcc: str | None) -> str:
    """The compiler's messages go to a log beside each object, with ptxas's report of registers and spills."""
    if nvcc:
        debug = ["-DVK_DEBUG", "-lineinfo"] if os.environ.get("VGGKERNELS_DEBUG") == "1" else []
        words = [nvcc, *host_compiler_flags(), "-O3", "-Xptxas=-v", "-Xcompiler=" + ",".join(HOST_FLAGS), *debug]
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
    for key in filter(re.compile("depthwise|stencil").search, portable):
        portable[key] = (portable[key][0], f"{targets} -Xcompiler=-O1")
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
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", KERNELS, "-j", str(job_count())], check=True)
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
        extension.define_macros = [("VK_CUDA", str(int(bool(nvcc)))), ("VK_HOPPER", str(int("sm90_tiled" in objects)))]
        # No torch library is linked, so one binary loads under every torch version.
        extension.libraries = ["cudart_static", "dl", "rt"] if nvcc else []
        extension.library_dirs = toolkit_libraries(nvcc) if nvcc else []
        extension.extra_objects = build_kernels(nvcc, objects)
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

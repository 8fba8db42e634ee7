"""What the compiler made of the kernels. These read the built extension, and need no GPU."""

import os
import re
import shutil
import subprocess
from importlib.metadata import files
from typing import NamedTuple

import pytest
import torch

from vggkernels import runtime

pytestmark = pytest.mark.skipif(not runtime.HAS_CUDA, reason="needs a build with nvcc")

OVERLAPPED_LAUNCH = re.compile(r"launch<(?!kKernel)(\w+)\b[^;{]*?Start::kOverlapped>|run_walk<(\w+)<")
FIRST_OVERLAPPING_ARCHITECTURE = 90
WAIT = "ACQBULK"  # griddepcontrol.wait
# Prefetches are not among these: they only fill L2, where all loads and stores meet.
GLOBAL_ACCESS = re.compile(r"LDG|STG|LDGSTS|LD|ST|ATOMG?|REDG?|UTMA(LDG|STG|REDG)|UBLK(CP|RED)|TEX|TLD4?|SU(LD|ST)")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+((@\S+ )?(\w+)([^;]*));")
INSTRUCTION_BYTES = 16

EARLY_KERNELS = r"""
#define WAIT asm volatile("griddepcontrol.wait;" ::: "memory")
extern "C" __global__ void loads_first(volatile float* data) { float x = data[0]; WAIT; data[1] = x; }
extern "C" __global__ void stores_first(volatile float* data) { data[0] = 1; WAIT; data[1] = 2; }
extern "C" __global__ void may_not_wait(volatile float* data, int n) { for (int i = 0; i < n; ++i) WAIT; data[0] = 1; }
extern "C" __global__ void never_waits(volatile float* data) { data[0] = 1; }
extern "C" __global__ void sound(volatile float* data, int n) { if (n > threadIdx.x) { WAIT; data[1] = data[0]; } }
"""

FAULTY_KERNEL = r"""
extern "C" __global__ void faulty(const float* __restrict__ in, float* out, int n) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  float table[256];
  for (int i = 0; i < 256; ++i) table[i] = in[i];
  float d[4] = {};
  for (int i = 0; i < n; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0, %1, %2, %3}, %4, %4, 1, 1, 1;"
                 "wgmma.commit_group.sync.aligned;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(0ull));
    d[0] += table[i];
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  *out = d[0];
}
"""


def tool(name):
    return next(file.locate() for file in files(f"nvidia-cuda-{name}") if file.name == name)


class Kernel(NamedTuple):
    signature: str
    architecture: int
    code: str

    @property
    def name(self):
        """As in the source, without namespaces and template arguments."""
        return re.search(r"(\w+)([<(]|$)", self.signature)[1]


def disassemble(binary):
    """Every kernel, once for each architecture."""
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    text = subprocess.check_output([tool("cuobjdump"), "--dump-sass", binary], text=True, env=environment)
    kernels = []
    for image in text.split("code for sm_")[1:]:
        architecture = int(re.match(r"\d+", image)[0])
        for section in image.split("Function : ")[1:]:
            symbol, code = section.split("\n", 1)
            kernels.append(Kernel(torch._C._demangle(symbol), architecture, code))
    return kernels


def compiled(source, folder):
    (folder / "test.cu").write_text(source)
    subprocess.run(["nvcc", "-cubin", "-gencode=arch=compute_90a,code=sm_90a", "test.cu"], cwd=folder, check=True)
    return disassemble(folder / "test.cubin")


def names_that_may_overlap(sources):
    texts = (path.read_text() for path in sources.rglob("*") if path.suffix in (".cu", ".cuh", ".h"))
    return {name or walker for text in texts for name, walker in OVERLAPPED_LAUNCH.findall(text)}


def spills(code):
    return re.search(r"\b(STL|LDL)\b", code) is not None


def serializes_wgmma(code):
    """Our wgmmas go in groups of two to four, and only the last of a group reports its end."""
    wgmmas = re.findall(r"[HIQ]GMMA[^;]*;", code)
    return 2 * sum("gsb0" in instruction for instruction in wgmmas) > len(wgmmas)


def moves_descriptors(code):
    """Whether a descriptor comes from a thread's own registers inside a group of wgmmas."""
    steps = "".join(
        "r" if "R2UR" in text else "e" if "gsb0" in text else "w" for text in re.findall(r"R2UR|[HIQ]GMMA[^;]*", code)
    )
    return "wr" in steps


def accesses_before_wait(code):
    """The accesses to global memory that a thread can reach, by any branches, without having waited."""
    program = {int(match[1], 16): match.groups()[1:] for match in INSTRUCTION.finditer(code)}
    assert program
    pending, found = [0], []
    while pending:
        address = pending.pop()
        if address not in program:
            continue
        text, guard, opcode, operands = program.pop(address)
        if GLOBAL_ACCESS.fullmatch(opcode):
            found.append(f"{address:#x}: {text.strip()}")
        if opcode in ("BRA", "CALL"):
            pending.append(int(re.findall(r"0x[0-9a-f]+", operands)[-1], 16))
        elif opcode == "BRX":  # its table of targets is not in the listing
            pending += program
        conditional = guard or (opcode == "BRA" and "," in operands)
        if conditional or opcode not in (WAIT, "BRA", "EXIT", "RET"):
            pending.append(address + INSTRUCTION_BYTES)
    return found


def loads_read_only(code):
    return re.search(r"\bLDG\S*\.CONSTANT", code) is not None


@pytest.fixture(scope="module")
def kernels():
    return disassemble(runtime._C.__file__)


@pytest.fixture(scope="module")
def overlapped(kernels, pytestconfig):
    """The kernels that wait for their predecessor, and those that would have to."""
    names = names_that_may_overlap(pytestconfig.rootpath / "csrc")
    recent = [each for each in kernels if each.architecture >= FIRST_OVERLAPPING_ARCHITECTURE]
    assert names
    assert names <= {each.name for each in recent}
    return [each for each in recent if each.name in names or WAIT in each.code]


def test_no_kernel_spills(kernels):
    assert len(kernels) > 20
    assert [each.signature for each in kernels if spills(each.code)] == []


def test_tiled_kernels_pipeline_their_wgmmas(kernels):
    tiled = [each for each in kernels if "HGMMA" in each.code]
    assert len(tiled) >= 4
    assert [each.signature for each in tiled if serializes_wgmma(each.code)] == []


def test_narrow_operands_are_multiplied_as_they_are(kernels):
    assert sum("QGMMA" in each.code and "IGMMA" in each.code for each in kernels) == 3 * runtime.HAS_HOPPER


def test_the_tiled_main_loop_stays_on_the_uniform_datapath(kernels):
    """One loop that the compiler takes for divergent, anywhere before it, costs a small layer a tenth of its speed."""
    tiled = [each for each in kernels if each.name == "tiled"]
    assert tiled
    assert [each.signature for each in tiled if moves_descriptors(each.code)] == []


def test_overlapped_kernels_wait_before_they_touch_global_memory(overlapped):
    assert {each.signature: early[0] for each in overlapped if (early := accesses_before_wait(each.code))} == {}


def test_overlapped_kernels_have_no_read_only_load(overlapped):
    """A compiler may move one above the wait, and so may the driver that compiles the PTX for a newer card."""
    assert [each.signature for each in overlapped if loads_read_only(each.code)] == []


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_checks_catch_a_faulty_kernel(tmp_path):
    [faulty] = compiled(FAULTY_KERNEL, tmp_path)
    assert [check(faulty.code) for check in (spills, serializes_wgmma, loads_read_only)] == [True] * 3


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_checks_catch_each_way_round_the_wait(tmp_path):
    caught = {each.name for each in compiled(EARLY_KERNELS, tmp_path) if accesses_before_wait(each.code)}
    assert caught == {"loads_first", "stores_first", "may_not_wait", "never_waits"}

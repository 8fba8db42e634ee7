"""What the compiler made of the kernels. These read the built extension, and need no GPU."""

import os
import re
import shutil
import subprocess
from importlib.metadata import files

import pytest

from vggkernels import runtime

pytestmark = pytest.mark.skipif(not runtime.HAS_CUDA, reason="needs a build with nvcc")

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


def disassemble(binary):
    """[(name, SASS)] for every kernel and architecture."""
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    text = subprocess.check_output([tool("cuobjdump"), "--dump-sass", binary], text=True, env=environment)
    return [tuple(section.split("\n", 1)) for section in text.split("Function : ")[1:]]


def spills(code):
    return re.search(r"\b(STL|LDL)\b", code) is not None


def serializes_wgmma(code):
    """Our wgmmas go in groups of two or four, and only the last of a group reports its end."""
    wgmmas = re.findall(r"HGMMA[^;]*;", code)
    return 2 * sum("gsb0" in instruction for instruction in wgmmas) > len(wgmmas)


def overlaps_launch(code):
    return "ACQBULK" in code


def loads_read_only(code):
    return re.search(r"\bLDG\S*\.CONSTANT", code) is not None


@pytest.fixture(scope="module")
def kernels():
    return disassemble(runtime._C.__file__)


def test_no_kernel_spills(kernels):
    assert len(kernels) > 20
    assert [name for name, code in kernels if spills(code)] == []


def test_tiled_kernels_pipeline_their_wgmmas(kernels):
    tiled = [(name, code) for name, code in kernels if "HGMMA" in code]
    assert len(tiled) >= 4
    assert [name for name, code in tiled if serializes_wgmma(code)] == []


def test_hopper_kernels_wait_for_their_predecessor_and_have_no_read_only_load(kernels):
    hopper = [(name, code) for name, code in kernels if "hopper" in name]
    assert hopper
    assert [name for name, code in hopper if loads_read_only(code) or not overlaps_launch(code)] == []


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_checks_catch_a_faulty_kernel(tmp_path):
    (tmp_path / "faulty.cu").write_text(FAULTY_KERNEL)
    subprocess.run(["nvcc", "-cubin", "-gencode=arch=compute_90a,code=sm_90a", "faulty.cu"], cwd=tmp_path, check=True)
    [(_, code)] = disassemble(tmp_path / "faulty.cubin")
    assert [check(code) for check in (spills, serializes_wgmma, overlaps_launch, loads_read_only)] == [True] * 4

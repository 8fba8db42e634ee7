"""The source package, a build without nvcc, and what the build makes of its environment."""

import importlib.util
import os
import re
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

FAKE_NVCC = """#!/bin/sh
case "$*" in
  *--version) echo "Cuda compilation tools, release {release}, V{release}.0" ;;
  *--list-gpu-arch) printf 'compute_%s\\n' {architectures} ;;
esac
"""
BUILD_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CC", "MAX_JOBS", "TORCH_CUDA_ARCH_LIST")
GIB = 2**30

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run(folder, *command, **environment):
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The names of the project's files, and its source package, unpacked."""
    folder = tmp_path_factory.mktemp("package")
    copy = folder / "copy"
    for name in ("csrc", "docs", "examples", "perf", "reports", "tests", "vggkernels"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns(".*", "*.so", "__pycache__"))
    for name in ("CHANGELOG.md", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, copy)
    files = files_in(copy)
    run(copy, sys.executable, "-c", "from setuptools.build_meta import build_sdist; build_sdist('..')")
    [archive] = folder.glob("*.tar.gz")
    run(folder, "tar", "--extract", "--file", archive)
    return files, (folder / archive.name.removesuffix(".tar.gz")).rename(folder / "a checkout")


def test_the_source_package_has_all_that_the_build_and_the_tests_read(packed):
    files, source = packed
    assert Path("tests/conftest.py") in files
    assert files - files_in(source) == set()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_without_nvcc_says_so_and_runs_the_host_kernels(packed, tmp_path):
    (_, source), site = packed, tmp_path / "site"
    for command in (["init"], ["add", "."], ["commit", "--message", "The source package"]):
        run(source, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command)
    (scratch := tmp_path / "pip builds here").mkdir()

    def python(*arguments, **environment):
        return run(tmp_path, sys.executable, *arguments, **environment)

    install = ["-m", "pip", "install", "-v", "--no-deps", "--no-build-isolation", "--target", site]
    assert "nvcc was not found" in python(*install, f"git+{source.as_uri()}", CUDA_HOME=tmp_path, TMPDIR=scratch)
    assert f"{site / 'vggkernels' / '__init__.py'} False True" in python("-c", PROGRAM, PYTHONPATH=site)
    assert "built without nvcc" in python("-m", "vggkernels", "run", "-k", "classifier2", PYTHONPATH=site)


@pytest.fixture
def setup(monkeypatch):
    """setup.py as a module, with none of its variables set."""
    for name in BUILD_VARIABLES:
        monkeypatch.setenv(name, "")
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    spec = importlib.util.spec_from_file_location("setup", ROOT / "setup.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def fake_toolkit(home, release="13.0", architectures="75 80 90"):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(FAKE_NVCC.format(release=release, architectures=architectures))
    nvcc.chmod(0o755)
    return str(nvcc)


def test_nvcc_is_looked_for_in_pytorchs_order(setup, monkeypatch, tmp_path):
    monkeypatch.setattr(setup, "USUAL_CUDA_HOME", tmp_path / "usual")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert setup.find_nvcc() is None
    assert fake_toolkit(tmp_path / "usual") == setup.find_nvcc()
    for name, inside in (("PATH", "bin"), ("CUDA_PATH", ""), ("CUDA_HOME", "")):
        monkeypatch.setenv(name, str(tmp_path / name / inside))
        assert fake_toolkit(tmp_path / name) == setup.find_nvcc()


@needs_nvcc
@pytest.mark.parametrize("cc", ["{}", "ccache {} -pthread"])
def test_nvcc_compiles_the_host_code_with_cc(setup, monkeypatch, tmp_path, cc):
    compiler = tmp_path / "my-gcc"
    compiler.write_text('#!/bin/sh\nexec gcc -DFROM_CC "$@"\n')
    compiler.chmod(0o755)
    (tmp_path / "test.cu").write_text("static_assert(FROM_CC);\n")
    monkeypatch.setenv("CC", cc.format(compiler))
    monkeypatch.setattr(setup, "KERNELS", tmp_path / "build" / "kernels")
    (tmp_path / "csrc").symlink_to(ROOT / "csrc")
    [built] = setup.build_kernels("nvcc", {"test": (str(tmp_path / "test.cu"), "")})
    assert Path(built).exists()


@needs_nvcc
def test_a_cc_that_nvcc_cannot_run_is_named(setup, monkeypatch):
    monkeypatch.setenv("CC", "no-such-gcc")
    with pytest.raises(SystemExit, match=r"(?s)-ccbin no-such-gcc.*failed.*No such file"):
        setup.toolkit_libraries("nvcc")


@pytest.mark.parametrize(
    ("available", "container", "max_jobs", "jobs"),
    [(100, "max", "", 16), (9, "max", "", 4), (100, 6 * GIB, "", 3), (1, "max", "", 1), (1, GIB, "20", 20)],
)
def test_the_build_uses_the_cores_that_memory_allows(
    setup, monkeypatch, tmp_path, available, container, max_jobs, jobs
):
    (tmp_path / "meminfo").write_text(f"MemTotal: {2**30} kB\nMemAvailable:  {available * GIB // 1024} kB\n")
    (tmp_path / "memory.max").write_text(f"{container}\n")
    monkeypatch.setattr(setup, "MEMORY_REPORT", tmp_path / "meminfo")
    monkeypatch.setattr(setup, "CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    assert setup.job_count() == jobs


@pytest.mark.parametrize(
    ("release", "wanted", "cause"),
    [
        ("11.8", "8.0", r"needs CUDA 12\.5 or later"),
        ("11.8", "", r"needs CUDA 12\.8 or later"),
        ("12.6", "9.0a", r"needs CUDA 12\.8 or later"),
        ("12.8", "9.0;12.1", r"needs CUDA 12\.9 or later"),
        ("13.0", "7.0", "sm_70, which needs CUDA 12"),
        ("13.0", "12.0", "sm_120, which needs a newer toolkit"),
    ],
)
def test_the_least_toolkit_is_named(setup, monkeypatch, tmp_path, release, wanted, cause):
    nvcc = fake_toolkit(tmp_path, release)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wanted)
    with pytest.raises(SystemExit, match=f"{cause}, but {re.escape(nvcc)} is CUDA {release}"):
        setup.units(nvcc)


@pytest.mark.parametrize(("release", "wanted"), [("12.5", "8.0"), ("12.8", ""), ("12.10", "9.0")])
def test_the_least_toolkit_is_enough(setup, monkeypatch, tmp_path, release, wanted):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wanted)
    assert "sm80_mma_kernel" in setup.units(fake_toolkit(tmp_path, release))


@pytest.fixture
def units(setup, monkeypatch):
    """What setup.py would compile for a value of TORCH_CUDA_ARCH_LIST."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    return lambda wanted: monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wanted) or setup.units("nvcc")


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

"""The commands' memory check under a process's and a container's limits, and allocations that fail."""

import resource

import pytest
import torch
from models import package

from vggkernels import cli
from vggkernels.bench.measuring import hardware, measure, memory

GB = 10**9
UNLIMITED_V1 = 2**63 - 4096
# The lines of /proc/self/cgroup, the mount's root and type, and the files below it. Each leaves 0.4 GB.
CONTAINERS = {
    "v2": ("0::/", "/", "cgroup2", {"memory.max": GB // 2, "memory.stat": f"anon {GB // 10}\nfile {GB}"}),
    "v2, limited further out": (
        "0::/jobs/7/step",
        "/",
        "cgroup2",
        {"jobs/memory.max": 4 * GB // 10, "jobs/7/memory.max": 9 * GB, "jobs/7/step/memory.max": "max"},
    ),
    "v1": (
        "5:cpu,cpuacct:/other\n4:memory:/jobs/7\n0::/",
        "/",
        "cgroup",
        {
            "memory.limit_in_bytes": UNLIMITED_V1,
            "other/memory.limit_in_bytes": 1,
            "jobs/7/memory.limit_in_bytes": GB // 2,
            "jobs/7/memory.stat": f"rss 5\ntotal_rss {GB // 10}",
        },
    ),
    "v1, nested in a container's own mount": (
        "4:memory:/docker/abc/inner",
        "/docker/abc",
        "cgroup",
        {"memory.limit_in_bytes": 9 * GB, "inner/memory.limit_in_bytes": 4 * GB // 10},
    ),
}


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    monkeypatch.setattr(hardware, "why_no_gpu", lambda: "it is hidden")


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def enter(groups, root, system, files):
        mount = f"30 25 0:26 {root} {tmp_path}/fs rw,nosuid shared:4 - {system} cgroup rw\n"
        for name, content in {"../cgroup": groups, "../mountinfo": mount, **files}.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{content}\n")

    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    (tmp_path / "fs").mkdir()
    return enter


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limit_is_seen(contain, name, capsys):
    contain(*CONTAINERS[name])
    assert cli.main(["run", "-k", "conv1", "-b", "16"]) == 2
    assert capsys.readouterr().err.endswith("and 0.3 GB can be used under the container's limit\n")


def test_a_network_is_held_to_it_too(contain, monkeypatch, capsys):
    monkeypatch.setattr(package("torchvision").models, "get_model", lambda _: torch.nn.Conv2d(3, 64, 3))
    contain(*CONTAINERS["v2"])
    assert cli.main(["network", "vgg16", "-b", "16"]) == 2
    assert "vgg16 at batch 16 and size 224 is too large: it needs about 0.6 GB" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "flag", "used"), [(resource.RLIMIT_AS, "-v", 5), (resource.RLIMIT_DATA, "-d", 2)])
def test_a_ulimit_is_seen_less_what_is_in_use(contain, tmp_path, monkeypatch, kind, flag, used):
    (tmp_path / "status").write_text(f"VmPeak:\t9 kB\nVmSize:\t{5 * 2**20} kB\nVmData:\t{2 * 2**20} kB\n")
    limits = {kind: (used + 1) * 2**30}
    monkeypatch.setattr(resource, "getrlimit", lambda asked: (limits.get(asked, resource.RLIM_INFINITY), -1))
    assert memory.host_room() == (0.75 * 2**30, f"ulimit {flag}")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_an_allocation_that_fails_all_the_same_gets_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr(measure, "random_operands", lambda *_: allocate())
    assert cli.main(["run", "-k", "classifier2"]) == 2
    assert capsys.readouterr().err.endswith(
        "error: Classifier2 batch 1 fp32 is too large: the host ran out of memory\n"
    )


def test_another_error_is_not_blamed_on_memory():
    with pytest.raises(RuntimeError, match="size"), memory.allocating("a case"):
        torch.ones(2) + torch.ones(3)

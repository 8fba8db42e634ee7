"""The machine at hand: whether it has a usable GPU, what it is, and whether a case fits its memory."""

from __future__ import annotations

import math
import os
import platform
import subprocess
from pathlib import Path

import torch

import vggkernels as vk
from vggkernels import runtime
from vggkernels.bench.errors import StudyError
from vggkernels.bench.layers import Case
from vggkernels.bench.measuring.checking import SLICE_ELEMENTS, image_elements
from vggkernels.bench.measuring.memory import require_room
from vggkernels.bench.records import Environment
from vggkernels.planner.machine import Machine
from vggkernels.runtime.timing import sets_for_cold_cache

MOST_GRAPHS = 4  # ours with and without overlapped launch, and the vendor's two calls
CHECKOUT = Path(vk.__file__).resolve().parents[1]
MEASURED_SOURCES = ("vggkernels", "csrc", "setup.py")


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return runtime.why_unusable(torch.device("cuda", torch.cuda.current_device()))
    if not runtime.HAS_CUDA:
        return "vggkernels was built without nvcc"
    return "PyTorch sees no CUDA device" if torch.version.cuda else "this PyTorch is built without CUDA"


def device() -> torch.device:
    return torch.device("cpu") if why_no_gpu() else torch.device("cuda", torch.cuda.current_device())


def require_gpu(purpose: str) -> torch.device:
    if reason := why_no_gpu():
        raise StudyError(f"{purpose} needs a GPU, but {reason}")
    return device()


def card(device: torch.device) -> Machine:
    found = runtime.machine_of(device)
    assert found, "the host has no model"
    return found


def environment(device: torch.device) -> Environment:
    versions = {"torch": str(torch.__version__), "vggkernels": vk.__version__}
    if device.type == "cpu":
        name = f"{platform.machine()} host, {torch.get_num_threads()} threads"
        return Environment(device=name, gpu=False, driver=None, cuda=None, cudnn=None, commit=commit(), **versions)
    major, rest = divmod(torch.backends.cudnn.version() or 0, 10_000)
    return Environment(
        device=torch.cuda.get_device_name(device),
        gpu=True,
        driver=_driver_version(),
        cuda=torch.version.cuda,
        cudnn=f"{major}.{rest // 100}.{rest % 100}",
        commit=commit(),
        **versions,
    )


def _driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):  # some containers mount the driver without its tools
        return None


def operand_sets(traffic_bytes: int, device: torch.device) -> int:
    if device.type == "cpu":
        return 1
    return sets_for_cold_cache(traffic_bytes, torch.cuda.get_device_properties(device).L2_cache_size)


def bytes_needed(case: Case, device: torch.device) -> int:
    """An estimate of the most memory that checking and timing the case take at once."""
    sets = operand_sets(case.traffic_bytes, device)
    outputs = MOST_GRAPHS * (sets + 1) if device.type == "cuda" else 3
    vendor_workspace = 2 * case.traffic_bytes
    # float64 weights, one slice unfolded over the filter's taps, and a few slice-sized temporaries
    unfolded = (math.prod(case.layer.filter) + 5) * max(SLICE_ELEMENTS, image_elements(case.layer))
    reference = 8 * (math.prod(case.layer.weight_shape) + unfolded)
    copies = 1 + 4 * case.precision.narrow  # two vendors have theirs in 16 bits
    return copies * sets * case.operand_bytes + outputs * case.output_bytes + vendor_workspace + reference


def require_memory(case: Case, device: torch.device) -> None:
    require_room(case, bytes_needed(case, device), device)


def commit() -> str | None:
    """From VGGKERNELS_COMMIT, or else from the package's own checkout, with "-dirty" if its sources are edited."""
    if given := os.environ.get("VGGKERNELS_COMMIT", "").strip():
        return given
    try:
        if 'name = "vggkernels"' not in _git("show", "HEAD:pyproject.toml").splitlines():
            return None  # the package was copied to the top of another project
        edited = _git("status", "--porcelain", "--", *MEASURED_SOURCES)
        return _git("rev-parse", "--short", "HEAD") + "-dirty" * bool(edited)
    except (OSError, subprocess.CalledProcessError):
        return None


def _git(*arguments: str) -> str:
    """With its folder named, git does not search upwards, where it might find a project that installed this one."""
    git = ["git", "--no-optional-locks", "--git-dir=.git", "--work-tree=.", *arguments]
    return subprocess.check_output(git, cwd=CHECKOUT, stderr=subprocess.DEVNULL, errors="replace").strip()

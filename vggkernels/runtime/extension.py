"""The extension, and the cards that it has code for. Nothing outside this folder imports it."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from typing import NamedTuple

import torch

from vggkernels.planner.machine import HOPPER, Machine, resembling

try:
    import vggkernels._C as _C
except ModuleNotFoundError as error:
    raise ImportError("vggkernels' extension is not built here: run `pip install -e .` in this checkout") from error

HAS_CUDA = _C.HAS_CUDA
HAS_HOPPER = _C.HAS_HOPPER
HOST = _C.HOST
BEFORE_HOPPER = 89  # what VGGKERNELS_HOPPER=0 makes of a Hopper card

NO_GPU_KERNELS = (
    "vggkernels was built without nvcc and has no GPU kernels: install one of its wheels, "
    "or build it again with CUDA_HOME set to a CUDA toolkit and with pip's --no-cache-dir"
)

__all__ = ["_C"]


class CudaVersion(NamedTuple):
    major: int
    minor: int

    @classmethod
    def decoded(cls, number: int) -> CudaVersion:
        """CUDA writes 12.8 as 12080."""
        return cls(number // 1000, number % 1000 // 10)

    def __str__(self) -> str:
        return f"CUDA {self.major}.{self.minor}"


@functools.cache
def machine_of(device: torch.device) -> Machine | None:
    """None for the host. A card counts as no newer than the code that this build has for it."""
    if device.type == "cpu":
        return None
    if not HAS_CUDA:
        raise RuntimeError(NO_GPU_KERNELS)
    card = torch.cuda.get_device_properties(device)
    toolkit, driver = map(CudaVersion.decoded, _C.cuda_versions())
    if driver.major < toolkit.major:  # machine code runs under any driver of its toolkit's major version
        raise RuntimeError(
            f"vggkernels was built with {toolkit}, but the NVIDIA driver is too old and supports only {driver}: "
            f"update the driver, or build vggkernels from source with CUDA {driver.major}"
        )
    built, shared_bytes, ptx_too_new, threads, blocks, clusters = _C.describe_card(device.index)
    rebuild = f"build vggkernels from source with {card.major}.{card.minor} in TORCH_CUDA_ARCH_LIST"
    if ptx_too_new:
        raise RuntimeError(
            f"vggkernels has only PTX for the {card.name}, from {toolkit}, which is too new for an NVIDIA driver "
            f"that supports {driver}: update the driver, or {rebuild}"
        )
    if not built:
        raise RuntimeError(f"vggkernels was built without code for the {card.name}: {rebuild}")
    capability = 10 * card.major + card.minor if built >= HOPPER else built
    if capability == HOPPER and os.environ.get("VGGKERNELS_HOPPER") == "0":
        capability = BEFORE_HOPPER
    machine = resembling(card.name, capability, card.multi_processor_count, shared_bytes, card.L2_cache_size)
    return replace(machine, most_threads=threads, most_blocks=blocks, cluster_blocks=tuple(clusters))


@functools.cache
def why_unusable(device: torch.device) -> str | None:
    """What keeps all of our kernels off this GPU, and the remedy."""
    try:
        machine_of(device)
    except RuntimeError as error:
        return str(error)
    return None


def index_of(device: torch.device) -> int:
    """How the extension names a device."""
    return HOST if device.type == "cpu" else device.index

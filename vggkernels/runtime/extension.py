"""The extension, and the cards that it has code for. Nothing outside this folder imports it."""

from __future__ import annotations

import functools

import torch

from vggkernels.planner.machine import HOPPER, Machine, resembling

try:
    import vggkernels._C as _C
except ModuleNotFoundError as error:
    raise ImportError("vggkernels' extension is not built here: run `pip install -e .` in this checkout") from error

HAS_CUDA = _C.HAS_CUDA
HOST = _C.HOST

__all__ = ["_C"]


@functools.cache
def machine_of(device: torch.device) -> Machine | None:
    """None for the host. A card counts as no newer than the code that this build has for it."""
    if device.type == "cpu":
        return None
    if not HAS_CUDA:
        raise RuntimeError(f"input is on {device}, but vggkernels was built without nvcc and has no GPU kernels")
    card = torch.cuda.get_device_properties(device)
    built, shared_bytes = _C.describe_card(device.index)
    if not built:
        raise RuntimeError(
            f"vggkernels was built without code for the {card.name}: "
            f"install it again with {card.major}.{card.minor} in TORCH_CUDA_ARCH_LIST"
        )
    capability = 10 * card.major + card.minor if built >= HOPPER else built
    return resembling(card.name, capability, card.multi_processor_count, shared_bytes, card.L2_cache_size)


def index_of(device: torch.device) -> int:
    """How the extension names a device."""
    return HOST if device.type == "cpu" else device.index

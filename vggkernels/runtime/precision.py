"""Whether float32 may be computed in TF32: only where PyTorch's own layer on a GPU could be."""

from __future__ import annotations

import os

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vggkernels._torch import cudnn_enabled, dispatch_modes, fp32_precision

_BUILT_WITHOUT_CUDNN = torch.version.cuda is not None and not torch.backends.cudnn.is_available()
# The dictionary behind `os.environ`, whose own `get` would add a microsecond to every call.
_ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]
_GUARDED_RANKS = {"guarded_linear_tf32": 0, "guarded_convolution_tf32": 2}


def allows_tf32(rank: int) -> bool:
    """What the settings say now. `rank` is that of the image, or 0 for a linear layer."""
    # Without cuDNN, PyTorch's convolutions are cuBLAS's matrix products. Both libraries obey the variable.
    flag = "conv" if rank and cudnn_enabled() and not _BUILT_WITHOUT_CUDNN else "matmul"
    return fp32_precision("cuda", flag) == "tf32" and _ENVIRONMENT.get(b"NVIDIA_TF32_OVERRIDE") != b"0"


def tf32_of_call(rank: int, dtype: torch.dtype) -> bool | None:
    """`Layer.tf32` for a call that is made now. A graph that is being traced leaves it open."""
    if dtype is not torch.float32:
        return False
    return None if dispatch_modes() and get_proxy_mode() else allows_tf32(rank)


def __getattr__(name: str) -> bool | None:
    """`allows_tf32` as attributes of this module, for code that Dynamo traces.

    Dynamo has no guard on these settings, but it guards a module's attribute by reading it again on every call. So a
    compiled graph holds one precision for both passes, and another is compiled when the settings change. An exported
    program has no guards, and leaves the precision open.
    """
    if name not in _GUARDED_RANKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return None if torch.compiler.is_exporting() else allows_tf32(_GUARDED_RANKS[name])

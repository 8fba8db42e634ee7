"""Convolution and linear layers on our own kernels. Only the names in `__all__` are public."""

from vggkernels.choices import plans
from vggkernels.compiler.accelerate import _accelerated_copy, accelerate, disabled, restore  # noqa: F401
from vggkernels.explain import explain
from vggkernels.functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d, linear
from vggkernels.norms import group_norm, layer_norm, rms_norm
from vggkernels.planner.constraints import Plan

__version__ = "0.1.0"
__all__ = [
    "Plan",
    "accelerate",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "disabled",
    "explain",
    "group_norm",
    "layer_norm",
    "linear",
    "plans",
    "restore",
    "rms_norm",
]

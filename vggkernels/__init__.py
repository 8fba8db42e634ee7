"""VGG's convolution and linear layers on our own kernels. Only the names in `__all__` are public."""

from vggkernels.explaining import explain
from vggkernels.functional import conv2d, linear

__version__ = "0.1.0"
__all__ = ["conv2d", "explain", "linear"]

"""The launches of the study's four kernels, and of the microbenchmarks that calibrate the model."""

from __future__ import annotations

import torch
from torch import Tensor

from vggkernels._torch import current_stream
from vggkernels.planner.arguments import Epilogue, ExtraOperands, Layer
from vggkernels.planner.describe import describe_forward
from vggkernels.planner.study.launch import KERNELS, StudyLaunch
from vggkernels.planner.study.microbench import MicrobenchPlan
from vggkernels.runtime.extension import _C, index_of
from vggkernels.runtime.operands import operands
from vggkernels.runtime.switches import settings


def study_kernel(
    name: str, input: Tensor, weight: Tensor, bias: Tensor | None, launch: StudyLaunch | None = None
) -> Tensor:
    """One of the study's kernels, ReLU included, on dense fp32 operands with channels innermost."""
    if name not in KERNELS:
        raise ValueError(f"name must be one of {', '.join(KERNELS)}, but is {name!r}")
    checked = operands(input, weight, bias)
    convolves = name.startswith("Conv")
    dims, order = (4, torch.channels_last) if convolves else (2, torch.contiguous_format)
    for argument, tensor in (("input", input), ("weight", weight)):
        if tensor.dtype != torch.float32 or tensor.dim() != dims or not tensor.is_contiguous(memory_format=order):
            raise ValueError(f"{argument} must be a float32 tensor of {dims} dimensions in {order}")
    if convolves and weight.shape[2:] != (3, 3):
        raise ValueError(f"weight must be a 3×3 filter, but has shape {tuple(weight.shape)}")
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        raise ValueError(f"bias must be contiguous and have shape ({len(weight)},)")
    layer = Layer(2, padding=1) if convolves else Layer(0)
    problem, result, *_ = describe_forward(checked, ExtraOperands(), True, layer, Epilogue(channels_last=True))
    assert result
    output = input.new_empty_strided(result.shape, result.strides)
    device = index_of(input.device)
    launcher = _C.study(KERNELS.index(name), launch or StudyLaunch(), problem, device)
    x, w, b, y = (0 if tensor is None else tensor.data_ptr() for tensor in (input, weight, bias, output))
    stream = current_stream(device) if input.is_cuda else 0
    launcher.start(x, w, b, y, 0, stream, settings.overlap, torch.get_num_threads(), None)
    return output


def microbench(plan: MicrobenchPlan, input: Tensor, output: Tensor) -> None:
    device = input.device.index
    stream = current_stream(device)
    _C.microbench(plan, device).start(input.data_ptr(), 0, 0, output.data_ptr(), 0, stream, False, 0, None)

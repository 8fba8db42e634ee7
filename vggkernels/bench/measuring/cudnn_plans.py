"""The strongest peer: the fastest of all the plans that cuDNN's graph API offers, many of which PyTorch never tries."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from vggkernels.bench.errors import StudyError
from vggkernels.bench.layers import Case
from vggkernels.bench.measuring import checking
from vggkernels.bench.measuring.peers import Contender, Operands
from vggkernels.runtime.timing import gpu_timer

PACKAGE = "nvidia-cudnn-frontend"
NAME = "cuDNN graph API"
DATA_TYPES = {torch.float16: "HALF", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT"}
SUMS, FP8_SUMS = ("FLOAT",), ("FLOAT", "FAST_FLOAT_FOR_FP8")
ERROR_ALLOWANCE = 10  # times our own limit: Winograd errs more than we do, but a lower precision errs far more


def require_frontend() -> Any:
    try:
        return importlib.import_module("cudnn")
    except ImportError as error:
        raise StudyError(f"--every-plan needs the {PACKAGE} package: {error}") from error


def fastest(case: Case, sets: list[Operands]) -> Contender | None:
    """Each plan is timed once on a cold cache. The winner is the fastest whose result is right."""
    times = {}
    for bare, sums in product((True, False), FP8_SUMS if case.precision.narrow else SUMS):
        for plan in _Graph(case, sets[0], bare, sums).plans():
            plan.call(*sets[0])
            times[plan] = gpu_timer(plan.call, sets)()
    for plan in sorted(times, key=times.__getitem__):
        error = checking.errors(case, sets[0], {plan: plan.call(*sets[0])})[plan]
        if error.within(ERROR_ALLOWANCE * case.precision.error_limit):
            return plan
    return None


@functools.cache
def _handle(device: torch.device) -> Any:
    return require_frontend().create_handle()


class _Graph:
    """One convolution, `bare` or with its bias and ReLU, in the case's layout. `sums` is the type of its sums."""

    def __init__(self, case: Case, operands: Operands, bare: bool, sums: str) -> None:
        self._cudnn, self._handle = require_frontend(), _handle(operands.input.device)
        self._case, self._bare, layer, real = case, bare, case.layer, self._cudnn.data_type.FLOAT
        stored = getattr(self._cudnn.data_type, DATA_TYPES[case.precision.result])
        graph = self._graph = self._cudnn.pygraph(
            handle=self._handle, io_data_type=stored, intermediate_data_type=real, compute_data_type=real
        )
        self._tensors = [self._tensor(tuple(each.shape), each.dtype) for each in operands[:2]]
        steps = {name: list(getattr(layer, name)) for name in ("padding", "stride", "dilation")}
        result = graph.conv_fprop(
            image=self._tensors[0],
            weight=self._tensors[1],
            compute_data_type=getattr(self._cudnn.data_type, sums),
            **steps,
        )
        if not bare:
            self._tensors.append(self._tensor((1, layer.outputs, 1, 1), operands.bias.dtype))
            result = graph.relu(input=graph.bias(input=result, bias=self._tensors[2]))
        self._shape = case.output_shape
        self._result = result.set_output(True).set_dim(self._shape).set_stride(case.strides(self._shape))

    def _tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        return self._graph.tensor(shape, self._case.strides(shape), dtype)

    def plans(self) -> Iterator[Contender]:
        """Those that all three of cuDNN's heuristics list, and that it can build."""
        cudnn, graph = self._cudnn, self._graph
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK])
        except cudnn.cudnnGraphNotSupportedError:
            return
        names = set()
        for index in range(graph.get_execution_plan_count()):
            if (name := graph.get_plan_name_at_index(index)) in names:  # building one can take seconds
                continue
            names.add(name)
            try:
                graph.build_plan_at_index(index)
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
                continue
            title = f"{NAME} {'bare' if self._bare else 'fused'} ({name})"
            yield Contender(title, functools.partial(self._run, index), self._bare)

    def _run(self, index: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        output = bias.new_empty_strided(self._shape, self._case.strides(self._shape))
        workspace = x.new_empty(self._graph.get_workspace_size_plan_at_index(index), dtype=torch.uint8)
        self._cudnn.set_stream(handle=self._handle, stream=torch.cuda.current_stream().cuda_stream)
        buffers = dict(zip(self._tensors, (x, weight, bias), strict=False)) | {self._result: output}
        self._graph.execute_plan_at_index(buffers, workspace, index, self._handle)
        return output

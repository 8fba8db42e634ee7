"""The plan cache. A call is checked and planned once for each combination of options, sizes and layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from vggkernels.planner.arguments import DEFAULT_NUMBERS, Numbers
from vggkernels.planner.describe import Description
from vggkernels.planner.plans import DirectPlan
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.selection import solution
from vggkernels.runtime.extension import machine_of
from vggkernels.runtime.launch import CACHED_CALLS, Prepared, Results, empty
from vggkernels.runtime.operands import read
from vggkernels.runtime.switches import plans_anew, settings, this_thread
from vggkernels.runtime.tuning import tuned

_DEFAULT_EXTRAS = (0, 0, 0, 0, 0, 0, 0, *DEFAULT_NUMBERS)  # no further tensor has an address

Describe = Callable[..., Description]

_prepared: dict[Hashable, Prepared] = {}


def _prepare(describe: Describe, options: tuple[Any, ...], tensors: Sequence[Any], key: Hashable) -> Prepared:
    checked = read(tensors)
    device = tensors[0].device
    prepared = Prepared.of(describe(*checked, device.type == "cuda", *options), device, bool(checked[1].out))
    if not plans_anew():
        if len(_prepared) >= CACHED_CALLS:
            _prepared.clear()
        _prepared[key] = prepared
    return prepared


def call(describe: Describe, options: tuple[Any, ...], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`run` for one output and no keywords. A small layer takes less time than this function, so it is flat."""
    try:
        x, w, b = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
        # fmt: off
        key = (
            options, describe, x % VECTOR_BYTES, w % VECTOR_BYTES,
            input.shape, input.stride(), input.dtype, input.device, input.is_neg(), not x,
            weight.shape, weight.stride(), weight.dtype, weight.device, weight.is_neg(), not w,
            bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device, bias.is_neg(), not b),
        )
        # fmt: on
        prepared = _prepared.get(key)
    except (AttributeError, RuntimeError, TypeError):
        describe(*read((input, weight, bias)), False, *options)  # names the argument at fault
        raise
    if prepared is None or settings.chooser or this_thread.notify:
        prepared = _prepare(describe, options, (input, weight, bias), key)
    if len(prepared.launches) != 1:
        output: Tensor = prepared.run(DEFAULT_NUMBERS, input, (x, w, b, 0, 0, 0, 0, 0, 0, 0))[0]
        return output
    output = empty(input, *prepared.allocations[0])
    prepared.launches[0][0].start(input, x, w, b, output.data_ptr(), _DEFAULT_EXTRAS)
    return output


def has_fast_plan(
    describe: Describe,
    options: tuple[Any, ...],
    tensors: Sequence[Any],
    out: Tensor | None = None,
    control: Tensor | None = None,
) -> bool:
    """Ask this before `run` of a call that only the tiled kernel takes. It also checks the call."""
    return _has_fast_plan(describe, options, read((*tensors, out, None, control)), tensors[0].device)


@functools.lru_cache(CACHED_CALLS)
def _has_fast_plan(
    describe: Describe, options: tuple[Any, ...], checked: tuple[Any, ...], device: torch.device
) -> bool:
    problem = describe(*checked, device.type == "cuda", *options).problem
    return not isinstance(solution(problem, machine_of(device))[0], DirectPlan)


def run(
    describe: Describe,
    options: tuple[Any, ...],
    tensors: Sequence[Any],
    numbers: Numbers,
    out: Tensor | None = None,
    second: Tensor | None = None,
    control: Tensor | None = None,
) -> Results:
    """Launch `describe(operands, extra operands, on_gpu, *options)`. The tensors follow `NAMES`."""
    tensors = (*tensors, out, second, control)
    try:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        parts: list[Any] = [describe, options]
        for i, t in enumerate(tensors):
            if t is not None:
                parts += (
                    i,
                    t.shape,
                    t.stride(),
                    t.dtype,
                    t.device,
                    t.is_neg(),
                    addresses[i] % VECTOR_BYTES,
                    not addresses[i],
                )
        prepared = _prepared.get(key := tuple(parts))
    except (AttributeError, RuntimeError, TypeError):
        describe(*read(tensors), False, *options)  # names the argument at fault
        raise
    if this_thread.tunes and not plans_anew():
        prepared = tuned(describe(*read(tensors), tensors[0].is_cuda, *options), tensors, numbers)
    elif prepared is None or settings.chooser or this_thread.notify:
        prepared = _prepare(describe, options, tensors, key)
    if this_thread.recorder:
        results: Results = this_thread.recorder.run(prepared, numbers, tensors, addresses)
    else:
        results = prepared.run(numbers, tensors[0], addresses)
    return results if out is None else (out, *results[1:])

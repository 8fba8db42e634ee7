"""A layer's measured time on our kernels and on PyTorch's, in nanoseconds, on operands that are made up for it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from vggkernels.compiler.calls import operation
from vggkernels.compiler.facts import facts, known
from vggkernels.planner.arguments import DEFAULT_NUMBERS, ExtraOperands, Operand, Operands
from vggkernels.planner.describe import Description
from vggkernels.runtime import timing, tuning
from vggkernels.runtime.precision import allows_tf32


class Call(NamedTuple):
    """A layer or one of its gradients, as we would launch it."""

    description: Description
    operands: Operands
    extra: ExtraOperands


def can_time(node: Node) -> bool:
    """Whether PyTorch's call can be made from facts alone."""
    return node.op == "call_function" and all(map(known, node.all_input_nodes))


def ours(call: Call, device: torch.device) -> float:
    def made_up(operand: Operand) -> Tensor:
        dtype = torch.float32 if operand.wide else getattr(torch, call.operands.dtype.name)
        return tuning.noise(operand.shape, operand.strides, dtype, device)

    def tensors() -> list[Tensor | None]:
        return [None if each is None else made_up(each) for each in (*call.operands[1:], *call.extra)]

    with _apart_from_the_model(device):
        return tuning.our_microseconds(call.description, device, tensors, DEFAULT_NUMBERS) * 1e3


def pytorchs(node: Node) -> float:
    """The call as the model wrote it, in eager PyTorch's layouts, with the gradients that it will be asked for."""
    result, sources = facts(node), node.all_input_nodes

    def geometry(source: Node) -> tuple[Any, ...]:
        own = facts(source)
        return own.shape, own.strides, own.requires_grad and result.requires_grad

    def timers() -> Mapping[str, timing.Timer]:
        tensors = tuple(
            tuning.noise(shape, strides, result.dtype, result.device).requires_grad_(trains)
            for shape, strides, trains in map(geometry, sources)
        )
        return {"PyTorch": timing.queued_timer(functools.partial(_with_gradients, node), [tensors])}

    cudnn = torch.backends.cudnn
    flags = cudnn.enabled, cudnn.benchmark, cudnn.deterministic, allows_tf32(2), allows_tf32(0)
    contest = operation(node), map_arg((node.args, node.kwargs), geometry), result.dtype, flags
    with _apart_from_the_model(result.device):
        return tuning.fastest(contest, result.device, timers).microseconds * 1e3


def _with_gradients(node: Node, *tensors: Tensor) -> None:
    given = dict(zip(node.all_input_nodes, tensors, strict=True))
    arguments, keywords = map_arg((node.args, node.kwargs), given.__getitem__)
    assert callable(node.target)
    output = node.target(*arguments, **keywords)
    if leaves := [each for each in tensors if each.requires_grad]:
        torch.autograd.grad(output, leaves, output.detach())


@contextmanager
def _apart_from_the_model(device: torch.device) -> Iterator[None]:
    """The model's modes do not apply, and a checkpoint's hooks do not count what is saved here."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), hooks:
        yield

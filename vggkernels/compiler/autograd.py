"""A region as one node of autograd: what it saves, which gradients it is asked for, and its double backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vggkernels import _torch
from vggkernels.ops.dispatch import DIRECT, route_for

if TYPE_CHECKING:
    from vggkernels.compiler.region import Region

_training_pass: int | None = None  # the latest backward pass that has asked for a parameter's gradient


def differentiated(region: Region, inputs: Sequence[Tensor]) -> Sequence[Any]:
    results: Sequence[Any] = _Differentiated.apply(region, *inputs)
    if not _torch.saved_tensors_hooks(True):
        _loosen(region, results)
    return results


def _loosen(region: Region, results: Sequence[Any]) -> None:
    """The user may change what PyTorch would not have saved. Autograd leaves a tensor with hooks unchecked."""
    node = next((each.grad_fn for each in results if each is not None and each.grad_fn), None)
    if node and (loose := [slot for slot in region.needs(node.needs_input_grad[1:]).loose if slot not in node.apart]):
        saved = _torch.raw_saved_tensors(node)
        for slot in loose:
            saved[slot].register_hooks(_with_version, _unless_changed)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, *inputs: Tensor) -> tuple[Any, ...]:
        required, count = ctx.needs_input_grad[1:], len(region.outputs)
        tensors, ctx.records = region.forward(list(inputs), region.layouts(inputs), required)
        outputs, (_, needs, loose) = tensors[:count], region.needs(required)
        constants = [each for each, need in zip(outputs, needs, strict=True) if each is not None and not need]
        ctx.region = region
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        # A parameter outlives the graph anyway, and holding it costs less than a pair of hooks.
        parameters = (slot for slot in loose if type(inputs[slot]) is torch.nn.Parameter)
        ctx.apart = apart = {slot: (inputs[slot], _torch.version_of(inputs[slot])) for slot in parameters}
        ctx.save_for_backward(*[None if slot in apart else each for slot, each in enumerate(inputs)], *tensors[count:])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        region: Region = ctx.region
        wanted, tensors = _wanted(ctx), list(ctx.saved_tensors)
        if torch.is_grad_enabled() or _torch.transformed() or _needs_pytorch(gradients):
            for slot, held in ctx.apart.items():
                tensors[slot] = _unless_changed(held)
            return None, *_differentiable_gradients(region.unshared, tensors[: len(wanted)], wanted, gradients)
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, so that each step frees its own
        tensors[: len(wanted)] = gradients
        # A hook may hand a saved tensor back with other strides.
        layouts = [None if each is None else (each.stride(), each.dtype, each.is_neg()) for each in tensors]
        return None, *region.backward(tensors, tuple(layouts), wanted, ctx.records)[0]


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), _torch.version_of(tensor)


def _unless_changed(saved: tuple[Tensor, int]) -> Tensor:
    if torch.is_grad_enabled() and _torch.version_of(saved[0]) != saved[1]:
        raise RuntimeError("create_graph=True computes accelerated layers again, but an operand has changed in place")
    return saved[0]


def _needs_pytorch(gradients: Sequence[Tensor | None]) -> bool:
    """Whether the kernels cannot read them, as with a batch of gradients. A dispatch mode is no hindrance."""
    return route_for(*gradients) is not DIRECT and not _torch.dispatch_modes()


def _wanted(ctx: Any) -> tuple[bool, ...]:
    """`torch.autograd.grad` may ask for only some of the inputs that require a gradient.

    Of a leaf that it does ask for, the engine tells only by a slow exception. So one parameter speaks for the rest,
    throughout that backward pass.
    """
    global _training_pass
    required: tuple[bool, ...] = ctx.needs_input_grad[1:]
    if sum(required) == 1 or _torch.in_plain_backward():
        return required
    wanted, trains = [], _training_pass == _torch.current_backward()
    for node, _ in ctx.next_functions:
        parameter = isinstance(getattr(node, "variable", None), torch.nn.Parameter)
        try:
            wanted.append(node is not None and ((parameter and trains) or _torch.will_run_node(node)))
        except RuntimeError:
            wanted.append(True)
            trains |= parameter
    _training_pass = _torch.current_backward() if trains else _training_pass
    return tuple(wanted)


def _differentiable_gradients(
    region: Region, inputs: Sequence[Tensor], wanted: Sequence[bool], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For a double backward pass, PyTorch computes the region again."""
    twice, needs = torch.is_grad_enabled(), region.needs(tuple(each.requires_grad for each in inputs)).operands

    def recompute(index: int, operands: Sequence[Any], out: Tensor | None) -> Any:
        step = region.steps[index].step
        return step.reference(operands) if needs[index] else step.write(operands, out)

    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        inputs = [tensor.view_as(tensor) for tensor in inputs]  # one input may depend on another
        outputs = region.run(inputs, recompute, lambda weights, dtype: [each.to(dtype) for each in weights])
    live = [gradient is not None and output.requires_grad for output, gradient in zip(outputs, gradients, strict=True)]
    if not any(live) or not any(wanted):
        return [None] * len(inputs)
    ends, starts, upstream = (
        list(itertools.compress(*pair)) for pair in ((outputs, live), (inputs, wanted), (gradients, live))
    )
    found = iter(torch.autograd.grad(ends, starts, upstream, create_graph=twice, allow_unused=True))
    return [next(found) if want else None for want in wanted]

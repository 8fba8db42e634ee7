"""Connected steps as one node of autograd, so that a layer's backward kernel can finish its neighbour's gradient."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from vggkernels import _torch
from vggkernels.compiler import observer
from vggkernels.compiler.homes import Home
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.ops.casting import cast_together
from vggkernels.ops.dispatch import DIRECT, route_for
from vggkernels.ops.distance import DistanceStep
from vggkernels.ops.passes import Pass
from vggkernels.ops.pointwise import channels_innermost, relaid
from vggkernels.ops.shares import Share, total
from vggkernels.runtime.replay import Outcome, Replayed

Step: TypeAlias = LayerStep | Pass | DistanceStep
RESIDUAL = 4  # its place among a layer's operands
ABSENT = -1  # the slot that always holds None
MOST_SIGNATURES = 256

_training_pass: int | None = None  # the latest backward pass that has asked for a parameter's gradient


class Wired(NamedTuple):
    """A step and its slots. The region's inputs fill the first slots, and each step's results follow in order."""

    step: Any  # a Step. Only one that trains needs a gradient rule
    reads: tuple[int, ...]
    writes: range
    home: Home | None
    trains: bool


class Needs(NamedTuple):
    """What needs a gradient, given the inputs that do."""

    operands: Sequence[Sequence[bool] | None]  # of each step; None if none of its results does
    outputs: list[bool]
    loose: list[int]  # the inputs that PyTorch would not have saved


@dataclass(frozen=True, eq=False)
class Records:
    """Of each step that has a gradient: its index, where its saved tensors start, and its own note."""

    steps: list[tuple[int, int, Any]]
    channels_last: list[bool | None]  # of each input that is an activation


class Region:
    """`varying` are the inputs whose shapes or strides may differ between calls.

    `masters` are the float32 weights that it casts as it starts, by dtype. Their layers write float32 gradients.
    """

    def __init__(
        self,
        steps: Sequence[Wired],
        outputs: Sequence[int],
        varying: Sequence[int],
        masters: Mapping[torch.dtype, Sequence[int]],
    ) -> None:
        self.steps, self.outputs, self._varying, self._masters = steps, outputs, varying, masters
        self._blanks = [None] * (steps[-1].writes.stop - steps[0].writes.start + 1)
        last_use = {slot: index for index, wired in enumerate(steps) for slot in (*wired.writes, *wired.reads)}
        self._program = [
            (
                step,
                functools.partial(_fetched, reads),
                slice(writes.start, writes.stop),
                [slot for slot in {*reads, *writes} if last_use[slot] == index and slot not in outputs],
            )
            for index, (step, reads, writes, *_) in enumerate(steps)
        ]
        self._infer, self.forward, self.backward = (
            Replayed(self._inference, observer.current),
            Replayed(self._forward, observer.current),
            Replayed(self._backward, observer.current),
        )
        self.needs = functools.lru_cache(MOST_SIGNATURES)(self._find_needs)

    def call(self, inputs: list[Any]) -> Sequence[Any]:
        """It may empty the list, so that an input that nothing else holds is freed once it has been read."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            results: Sequence[Any] = _Differentiated.apply(self, *inputs)
            if not _torch.saved_tensors_hooks(True):
                self._loosen(results, inputs)
            return results
        return self._infer(inputs, self.layouts(inputs))[0]

    def _loosen(self, results: Sequence[Any], inputs: Sequence[Tensor]) -> None:
        """The user may change what PyTorch would not have saved. Autograd leaves a tensor with hooks unchecked."""
        node = next((each.grad_fn for each in results if each is not None and each.grad_fn), None)
        if node and (loose := [slot for slot in self.needs(node.needs_input_grad[1:]).loose if slot not in node.apart]):
            saved = _torch.raw_saved_tensors(node)
            for slot in loose:
                saved[slot].register_hooks(_with_version, _unless_changed)

    def run(
        self,
        inputs: Sequence[Tensor],
        launch: Callable[..., Sequence[Any]] | None = None,
        cast: Callable[..., Any] = cast_together,
    ) -> list[Any]:
        """`launch(index, operands, out)` stands in for each step's own `write`."""
        values: list[Any] = [*inputs, *self._blanks]
        for dtype, slots in self._masters.items():
            for slot, weight in zip(slots, cast(_fetched(slots, values), dtype), strict=True):
                values[slot] = weight
        notify = observer.current()
        for index, (step, fetch, results, spent) in enumerate(self._program):
            home = self.steps[index].home
            operands, out = home.settle(step, fetch(values)) if home else (fetch(values), None)
            if notify:
                notify(observer.Running(step, operands))
            values[results] = launch(index, operands, out) if launch else step.write(operands, out)
            del operands, out
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self.outputs]

    def _find_needs(self, of_inputs: tuple[bool, ...]) -> Needs:
        slots: list[Any] = [*of_inputs, *self._blanks]
        for wired, (step, fetch, results, _) in zip(self.steps, self._program, strict=True):
            slots[results] = step.differentiable(fetch(slots)) if wired.trains else [False] * len(wired.writes)
        steps = [fetch(slots) if any(slots[results]) else None for _, fetch, results, _ in self._program]
        layers = (
            wired for wired, needs in zip(self.steps, steps, strict=True) if needs and isinstance(wired.step, LayerStep)
        )
        held = {slot for wired in layers for place, slot in enumerate(wired.reads) if place != RESIDUAL}
        held = held.difference(*self._masters.values())
        return Needs(steps, [slots[slot] for slot in self.outputs], sorted(set(range(len(of_inputs))) - held))

    def layouts(self, inputs: Sequence[Tensor]) -> Hashable:
        return tuple([(inputs[slot].shape, inputs[slot].stride()) for slot in self._varying])

    def _inference(self, inputs: list[Any]) -> Outcome:
        return self.run(inputs), None

    def _forward(self, inputs: list[Any], required: tuple[bool, ...]) -> Outcome:
        """The outputs, then the tensors to save."""
        needs, saved, records = self.needs(required), list[Any](), Records([], list(map(_layout_of, inputs)))

        def launch(index: int, operands: Sequence[Any], out: Tensor | None) -> Any:
            step, wanted = self.steps[index].step, needs.operands[index]
            if wanted is None:
                return step.write(operands, out)
            results, tensors, note = step.record(operands, wanted, out)
            records.steps.append((index, len(saved), note))
            saved.extend(tensors)
            return results

        return self.run(inputs, launch) + saved, records

    def _backward(self, tensors: list[Any], wanted: tuple[bool, ...], records: Records) -> Outcome:
        """`tensors` are the outputs' gradients, then what was saved."""
        needs, count = self.needs(wanted), len(self.outputs)
        shares: dict[int, list[Share]] = defaultdict(list)
        for slot, gradient, need in zip(self.outputs, tensors[:count], needs.outputs, strict=True):
            if gradient is not None and need:
                shares[slot].append(gradient)
        for index, start, note in reversed(records.steps):
            _step_back(self.steps[index], shares, tensors[count + start :], note, needs.operands[index])
            del tensors[count + start :]
        return [_gradient(shares.pop(slot, ()), layout) for slot, layout in enumerate(records.channels_last)], None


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
            return None, *_differentiable_gradients(region, tensors[: len(wanted)], wanted, gradients)
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, so that each step frees its own
        tensors[: len(wanted)] = gradients
        # A hook may hand a saved tensor back with other strides.
        layouts = [None if each is None else (each.stride(), each.dtype, each.is_neg()) for each in tensors]
        return None, *region.backward(tensors, tuple(layouts), wanted, ctx.records)[0]


def _fetched(slots: Sequence[int], values: Sequence[Any]) -> list[Any]:
    return [values[slot] for slot in slots]


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), _torch.version_of(tensor)


def _unless_changed(saved: tuple[Tensor, int]) -> Tensor:
    if torch.is_grad_enabled() and _torch.version_of(saved[0]) != saved[1]:
        raise RuntimeError("create_graph=True computes accelerated layers again, but an operand has changed in place")
    return saved[0]


def _needs_pytorch(gradients: Sequence[Tensor | None]) -> bool:
    """Whether the kernels cannot read them, as with a batch of gradients. A dispatch mode is no hindrance."""
    return route_for(*gradients) is not DIRECT and not _torch.dispatch_modes()


def _layout_of(tensor: Tensor) -> bool | None:
    return channels_innermost(tensor) if tensor.dim() > 2 else None


def _gradient(shares: Sequence[Share], channels_last: bool | None) -> Any:
    """A residual's gradient would otherwise keep the layout that it had inside the region."""
    gradient = total(shares)
    if gradient is None or channels_last is None or channels_innermost(gradient) == channels_last:
        return gradient
    return relaid(gradient, channels_last)[0] if gradient.stride(1) == 1 else gradient


def _step_back(
    wired: Wired, shares: dict[int, list[Share]], saved: list[Any], note: Any, needs: Sequence[bool] | None
) -> None:
    """A step is given the shares of each of its results, and then those that its first operand has so far."""
    arriving = [shares.pop(slot, ()) for slot in wired.writes]
    if needs and any(arriving):
        found = wired.step.backward([*arriving, shares[wired.reads[0]]], saved, note, needs)
        for slot, need, share in zip(wired.reads, needs, found, strict=True):
            if need and share is not None:
                shares[slot].append(share)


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

"""Connected steps as one node of autograd, so that a layer's backward kernel can finish its neighbour's gradient."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from vggkernels.fusion import listening
from vggkernels.fusion.distance_step import DistanceStep
from vggkernels.fusion.gradients import Share, total
from vggkernels.fusion.layer_step import LayerStep
from vggkernels.runtime import Site

Step: TypeAlias = LayerStep | DistanceStep
ABSENT = -1  # the slot that always holds None
MOST_SIGNATURES = 256


class Wired(NamedTuple):
    """A step and its slots. The region's inputs fill the first slots, and each step's results follow in order."""

    step: Step
    reads: tuple[int, ...]
    writes: range


class Region:
    """`varying` are the inputs whose shapes or strides may differ between calls."""

    def __init__(self, steps: Sequence[Wired], outputs: Sequence[int], varying: Sequence[int]) -> None:
        self.steps, self.outputs, self._varying = steps, outputs, varying
        self.blanks = [None] * (steps[-1].writes.stop - steps[0].writes.start + 1)
        last_use = {slot: index for index, wired in enumerate(steps) for slot in (*wired.writes, *wired.reads)}
        self._program = [
            (
                step,
                operator.itemgetter(*reads),
                slice(writes.start, writes.stop),
                [slot for slot in {*reads, *writes} if last_use[slot] == index and slot not in outputs],
            )
            for index, (step, reads, writes) in enumerate(steps)
        ]
        self._sites: dict[Any, list[Site]] = {}

    def call(self, *inputs: Tensor) -> Sequence[Any]:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            results: Sequence[Any] = _Differentiated.apply(self, *inputs)  # type: ignore[no-untyped-call]
            return results
        return self.run(inputs)

    def run(self, inputs: Sequence[Tensor], launch: Callable[..., Sequence[Any]] | None = None) -> list[Any]:
        """`launch(index, operands, site)` stands in for each step's own `run`."""
        values: list[Any] = [*inputs, *self.blanks]
        listener = listening.current()
        for index, site in enumerate(self._sites_for(inputs)):
            step, fetch, results, spent = self._program[index]
            if listener:
                listener(listening.Running(step, fetch(values)))
            values[results] = launch(index, fetch(values), site) if launch else step.run(fetch(values), site)
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self.outputs]

    def needs(self, of_inputs: Sequence[bool]) -> list[Any]:
        """For each slot, whether it needs a gradient if these inputs do."""
        needs: list[Any] = [*of_inputs, *self.blanks]
        for step, fetch, results, _ in self._program:
            needs[results] = step.differentiable(fetch(needs))
        return needs

    def _sites_for(self, inputs: Sequence[Tensor]) -> list[Site]:
        key = tuple([(inputs[slot].shape, inputs[slot].stride()) for slot in self._varying])
        sites = self._sites.get(key)
        if sites is None:
            if len(self._sites) >= MOST_SIGNATURES:
                self._sites.clear()
            sites = self._sites[key] = [Site() for _ in self.steps]
        return sites


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, *inputs: Tensor) -> tuple[Any, ...]:
        needs, saved = region.needs(ctx.needs_input_grad[1:]), list(inputs)
        ctx.region, ctx.records = region, []

        def launch(index: int, operands: Sequence[Any], site: Site) -> Sequence[Any]:
            step, reads, writes = region.steps[index]
            if not any(needs[slot] for slot in writes):
                return step.run(operands, site)
            results, tensors, note = step.record(operands, [needs[slot] for slot in reads], site)
            ctx.records.append((index, len(saved), note))
            saved.extend(tensors)
            return results

        outputs = region.run(inputs, launch)
        constants = (each for each, slot in zip(outputs, region.outputs, strict=True) if not needs[slot])
        ctx.mark_non_differentiable(*(each for each in constants if each is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        region: Region = ctx.region
        wanted = [_is_wanted(node) for node, _ in ctx.next_functions]
        saved = list(ctx.saved_tensors)
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(region, saved[: len(wanted)], wanted, gradients)
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, so that each step frees its own
        needs = region.needs(wanted)
        shares: dict[int, list[Share]] = defaultdict(list)
        for slot, gradient in zip(region.outputs, gradients, strict=True):
            if gradient is not None and needs[slot]:
                shares[slot].append(gradient)
        for index, start, note in reversed(ctx.records):
            _step_back(region.steps[index], shares, saved[start:], note, needs)
            del saved[start:]
        return None, *(total(shares.pop(slot)) if shares[slot] else None for slot in range(len(wanted)))


def _step_back(wired: Wired, shares: dict[int, list[Share]], saved: list[Any], note: Any, needs: list[Any]) -> None:
    arriving = [shares.pop(slot, []) for slot in wired.writes]
    if any(arriving):
        leaving = wired.step.backward(arriving, saved, note, [needs[slot] for slot in wired.reads])
        for slot, share in zip(wired.reads, leaving, strict=True):
            if needs[slot] and share is not None:
                shares[slot].append(share)


def _is_wanted(node: Any) -> bool:
    """`torch.autograd.grad` may ask for only some of the inputs that require a gradient."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # raised for a leaf that it does ask for
        return True


def _differentiable_gradients(
    region: Region, inputs: Sequence[Tensor], wanted: Sequence[bool], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For a double backward pass, PyTorch computes the region again."""
    inputs = [tensor.view_as(tensor) for tensor in inputs]  # one input may depend on another
    with torch.autocast(inputs[0].device.type, enabled=False):
        outputs = region.run(inputs, lambda index, operands, _: region.steps[index].step.reference(operands))
    live = [gradient is not None and output.requires_grad for output, gradient in zip(outputs, gradients, strict=True)]
    if not any(live) or not any(wanted):
        return [None] * len(inputs)
    ends, starts, upstream = (
        list(itertools.compress(*pair)) for pair in ((outputs, live), (inputs, wanted), (gradients, live))
    )
    found = iter(torch.autograd.grad(ends, starts, upstream, create_graph=True, allow_unused=True))
    return [next(found) if want else None for want in wanted]

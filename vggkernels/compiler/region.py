"""Connected steps that run as one, so that a layer's backward kernel can finish its neighbour's gradient."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.compiler import observer
from vggkernels.compiler.autograd import differentiated
from vggkernels.compiler.homes import Home
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.ops.casting import cast_together
from vggkernels.ops.distance import DistanceStep
from vggkernels.ops.passes import JoinPass, Pass
from vggkernels.ops.pointwise import channels_innermost, relaid
from vggkernels.ops.shares import Share, total
from vggkernels.planner.problem import Layout
from vggkernels.runtime.replay import Outcome, Replayed

Step: TypeAlias = LayerStep | Pass | DistanceStep
RESIDUAL = 4  # its place among a layer's operands
ABSENT = -1  # the slot that always holds None
MOST_SIGNATURES = 256


class Wired(NamedTuple):
    """A step and its slots. The region's inputs fill the first slots, and each step's results follow in order."""

    step: Any  # a Step. Only one that trains needs a gradient rule
    reads: tuple[int, ...]
    writes: range
    home: Home | None
    trains: bool

    @property
    def operands(self) -> tuple[int, ...]:
        """The step's own slots, without that of a neighbour in a shared buffer."""
        return self.reads[:-1] if self.home and self.home.neighbour is not None else self.reads

    def unshared(self) -> Wired:
        step = replace(self.step, in_place=frozenset()) if isinstance(self.step, JoinPass) else self.step
        return self._replace(step=step, reads=self.operands, home=self.home and Home(self.home.order))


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
    A region that `tunes` times its plans whenever it records its launches.
    """

    def __init__(
        self,
        steps: Sequence[Wired],
        outputs: Sequence[int],
        varying: Sequence[int],
        masters: Mapping[torch.dtype, Sequence[int]],
        tunes: bool = False,
    ) -> None:
        self.steps, self.outputs, self._varying, self._masters = steps, outputs, varying, masters
        self._slots = steps[-1].writes.stop + 1  # the last is ABSENT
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
            Replayed(runtime.tuning_if(tunes)(function), observer.current)
            for function in (self._inference, self._forward, self._backward)
        )
        self.needs = functools.lru_cache(MOST_SIGNATURES)(self._find_needs)

    def call(self, inputs: list[Any]) -> Sequence[Any]:
        """It may empty the list, so that an input that nothing else holds is freed once it has been read."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return differentiated(self, inputs)
        return self._infer(inputs, self.layouts(inputs))[0]

    @functools.cached_property
    def unshared(self) -> Region:
        """The same steps, each with an output of its own, as PyTorch's operations would make them."""
        return Region([wired.unshared() for wired in self.steps], self.outputs, self._varying, self._masters)

    def run(
        self,
        inputs: Sequence[Tensor],
        launch: Callable[..., Sequence[Any]] | None = None,
        cast: Callable[..., Any] = cast_together,
    ) -> list[Any]:
        """`launch(index, operands, out)` stands in for each step's own `write`."""
        values: list[Any] = [*inputs, *[None] * (self._slots - len(inputs))]
        for dtype, slots in self._masters.items():
            for slot, weight in zip(slots, cast(_fetched(slots, values), dtype), strict=True):
                values[slot] = weight
        notify = observer.current()
        for index, (step, fetch, results, spent) in enumerate(runtime.with_progress(self._program)):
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
        slots: list[Any] = [*of_inputs, *[None] * (self._slots - len(of_inputs))]
        steps: list[Sequence[bool] | None] = []
        for wired in self.steps:
            operands = _fetched(wired.operands, slots)
            results = wired.step.differentiable(operands) if wired.trains else [False] * len(wired.writes)
            slots[wired.writes.start : wired.writes.stop] = results
            steps.append(operands if any(results) else None)
        layers = (
            wired for wired, needs in zip(self.steps, steps, strict=True) if needs and isinstance(wired.step, LayerStep)
        )
        held = {slot for wired in layers for place, slot in enumerate(wired.operands) if place != RESIDUAL}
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
        for index, start, note in runtime.with_progress(records.steps[::-1]):
            _step_back(self.steps[index], shares, tensors[count + start :], note, needs.operands[index])
            del tensors[count + start :]
        return [_gradient(shares.pop(slot, ()), layout) for slot, layout in enumerate(records.channels_last)], None


def _fetched(slots: Sequence[int], values: Sequence[Any]) -> list[Any]:
    return [values[slot] for slot in slots]


def _layout_of(tensor: Tensor) -> bool | None:
    return channels_innermost(tensor) if tensor.dim() > 2 else None


def _gradient(shares: Sequence[Share], channels_last: bool | None) -> Any:
    """A residual's gradient would otherwise keep the layout that it had inside the region."""
    gradient = total(shares)
    if gradient is None or channels_last is None:
        return gradient
    in_other_layout = channels_innermost(gradient) and not channels_last
    return relaid(gradient, channels_last)[0] if in_other_layout or _is_dense_part(gradient) else gradient


def _is_dense_part(gradient: Tensor) -> bool:
    """A leaf would keep such a share of a concatenation and add into it, although another leaf may have it too."""
    layout = Layout.of(gradient.shape, gradient.stride())
    dense = layout.size.pixels.volume > 1 and layout.is_dense
    return dense and gradient.untyped_storage().nbytes() > gradient.nbytes


def _step_back(
    wired: Wired, shares: dict[int, list[Share]], saved: list[Any], note: Any, needs: Sequence[bool] | None
) -> None:
    """A step is given the shares of each of its results, and then those that its first operand has so far."""
    arriving = [shares.pop(slot, ()) for slot in wired.writes]
    if needs and any(arriving):
        found = wired.step.backward([*arriving, shares[wired.reads[0]]], saved, note, needs)
        for slot, need, share in zip(wired.operands, needs, found, strict=True):
            if need and share is not None:
                shares[slot].append(share)

"""Each layer of an accelerated network, timed alone beside the PyTorch operations that it replaces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vggkernels import runtime
from vggkernels.compiler.observer import Event, Left, Running, observing
from vggkernels.ops.passes import JoinPass
from vggkernels.runtime import timing


@dataclass(frozen=True)
class LayerRow:
    """Of the forward pass."""

    name: str
    fused: str = ""
    input: str = ""
    kernel: str = "PyTorch"
    ours_us: float | None = None
    pytorch_us: float | None = None
    why_left: str = ""


def layer_rows(model: Callable[..., Any], images: Sequence[Tensor]) -> list[LayerRow]:
    """Our layers in the order that they run, then those that stay with PyTorch."""
    events: list[Event] = []
    with torch.no_grad():
        with observing(events.append):
            model(*images)
        ours = [_timed(event, images[0]) for event in events if isinstance(event, Running)]
    return ours + [LayerRow(event.name, why_left=event.why) for event in events if isinstance(event, Left)]


def _timed(event: Running, images: Tensor) -> LayerRow:
    """PyTorch gets its activations in the network's own layout. Operands that fit in L2 stay there."""
    step, ours = event
    layout = torch.contiguous_format if images.is_contiguous() else torch.channels_last
    theirs = [each.contiguous(memory_format=layout) if each is not None and each.dim() == 4 else each for each in ours]
    with runtime.recording() as plans:
        step.run(ours)
    shape = "×".join(map(str, ours[0].shape))
    if isinstance(step, JoinPass) and not plans:
        return LayerRow(step.name, step.parts[0], shape, kernel="none")
    step.reference(theirs)
    timer: Any = timing.gpu_timer if images.is_cuda else timing.wall_timer
    timers = [timer(lambda *operands: step.run(operands), [ours]), timer(lambda *each: step.reference(each), [theirs])]
    times = timing.race(dict(enumerate(timers)))
    kernel = " + ".join(plan.kernel for plan in plans) or "distance"
    return LayerRow(step.name, ", ".join(step.parts), shape, kernel, times[0].median_us, times[1].median_us)

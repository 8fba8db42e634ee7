"""What a probe is made of."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from vggkernels.bench.layers import Case, Layer, cases
from vggkernels.bench.measuring.trials import Trial
from vggkernels.bench.model.predictions import Kernel


class Probe(NamedTuple):
    short: Trial | None
    long: Trial


Probes = Iterator[tuple[str, Probe]]


def case_of(batch: int, inputs: int, outputs: int, *image: int, precision: str = "fp32", layout: str = "NHWC") -> Case:
    layer = Layer.vgg("probe", inputs, outputs, *image) if image else Layer("probe", inputs, outputs)
    return cases(layer, batch, [precision], [layout])[0]


def trial_of(case: Case, kernel: Kernel) -> Trial:
    return Trial(case, "probe", kernel)

"""The suites of trials behind the report."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from itertools import product

from vggkernels.bench.layers import (
    FORWARD,
    INPUT_GRADIENT,
    LAYERS,
    LAYOUTS,
    PRECISIONS,
    WEIGHT_GRADIENT,
    Case,
    Layer,
    cases,
    channels_last,
)
from vggkernels.bench.measuring.trials import VENDOR, Trial
from vggkernels.planner import selection
from vggkernels.planner.machine import Machine
from vggkernels.planner.sm80 import mma
from vggkernels.planner.study.cost import launches
from vggkernels.planner.study.product import ProductPlan
from vggkernels.study.ladder import ladder
from vggkernels.study.random_layers import KINDS, of_kind, vgg_like

CHOSEN, RIVAL = "chosen plan", "rival"
STUDY_TRIALS, PRODUCT_TRIALS, MMA_TRIALS, CHOICES = 12, 8, 10, 80
PASSES = (
    (FORWARD, "bf16", "NHWC"),
    (FORWARD, "tf32", "NCHW"),
    (INPUT_GRADIENT, "bf16", "NHWC"),
    (WEIGHT_GRADIENT, "bf16", "NHWC"),
)
CHOICES_OF_EACH = 4  # kind and pass


def ladders(machine: Machine) -> Iterator[Trial]:
    for batch, layer in product((1, 16), LAYERS.values()):
        yield from ladder(layer, batch, machine)


def sweep(machine: Machine) -> Iterator[Trial]:
    """One layer with each filter and stride, all on the mma.sync kernel so that nothing else changes."""
    for taps, stride in product((1, 3, 5, 7), (1, 2, 3)):
        geometry = ((side, side) for side in (96, taps, stride, taps // 2))
        case = channels_last(Layer(f"{taps}x{taps} stride {stride}", 128, 128, *geometry), 16, "fp16")  # type: ignore[arg-type]
        if plan := selection.fastest_of(mma.KERNEL, case.problem, machine):
            yield Trial(case, "mma.sync", plan)
            yield Trial(case, VENDOR, None)


def validation(machine: Machine) -> Iterator[Trial]:
    """Seeded layers and tiles of every kernel. None took part in setting a constant of the model."""
    rng = random.Random("held-out layers")
    for number in range(STUDY_TRIALS):
        case = channels_last(vgg_like(rng, f"study {number + 1}", number % 3 == 2, scale=1), rng.choice((1, 2)))
        yield Trial(case, "study", rng.choice([launch for launch in launches(case.problem) if launch.tn > 2]))
    for number in range(PRODUCT_TRIALS):
        case = channels_last(vgg_like(rng, f"products {number + 1}", number % 4 == 3, scale=2), rng.choice((2, 5)))
        yield Trial(case, "matrix products", ProductPlan(*(rng.random() < 0.5 for _ in range(4))))
    for number in range(MMA_TRIALS):
        layer = vgg_like(rng, f"mma {number + 1}", number % 5 == 4, scale=2)
        (case,) = cases(layer, rng.choice((3, 12)), [rng.choice(["fp16", "tf32"])], [rng.choice(LAYOUTS)])
        if plans := list(mma.mma_plans(case.problem, machine)):
            yield Trial(case, "mma.sync", rng.choice(plans))
    for number in range(CHOICES):
        layer = vgg_like(rng, f"choice {number + 1}", number % 5 == 4, scale=3)
        (case,) = cases(layer, rng.choice((1, 3, 12, 20)), [rng.choice(list(PRECISIONS))], [rng.choice(LAYOUTS)])
        yield from _chosen_and_rivals(case, machine)


def choices(machine: Machine) -> Iterator[Trial]:
    """Seeded layers of the kinds that the validation lacks, in all three directions. A name starts with its kind."""
    rng = random.Random("held-out choices")
    for kind, (direction, precision, layout), number in product(KINDS, PASSES, range(CHOICES_OF_EACH)):
        layer, batch = of_kind(rng, kind, f"{kind} {number + 1}, {direction}")
        yield from _chosen_and_rivals(Case(layer, batch, PRECISIONS[precision], layout, direction), machine)


def _chosen_and_rivals(case: Case, machine: Machine) -> Iterator[Trial]:
    chosen, *others = selection.ranked(case.problem, machine)
    if others:
        yield Trial(case, CHOSEN, chosen)
        yield from (Trial(case, RIVAL, plan) for plan in selection.rivals(others))


Suites = dict[str, Callable[[Machine], Iterator[Trial]]]
PROFILED: Suites = {"ladder": ladders, "sweep": sweep, "validation": validation}  # the report reads their counters
SUITES: Suites = PROFILED | {"choices": choices}

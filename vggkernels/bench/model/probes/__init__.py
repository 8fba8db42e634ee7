"""Probes for each of the kernels' costs. A probe is two synthetic launches that differ in how often they pay it.

Where a cost is that of the launch itself, one launch with next to no work is enough.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain

from vggkernels.bench.measuring.trials import Trial
from vggkernels.bench.model.probes.pairs import Probe
from vggkernels.bench.model.probes.portable import fp32_probes, mma_probes
from vggkernels.bench.model.probes.registers import register_probes
from vggkernels.bench.model.probes.tiled import tiled_probes
from vggkernels.planner.machine import Machine


def probes(card: Machine) -> dict[str, list[Probe]]:
    """By the name of the cost, for the kernels that the card runs."""
    kinds = [fp32_probes(card.multiprocessors)]
    kinds += [mma_probes(card)] * (card.capability >= 80)
    kinds += [tiled_probes(card), register_probes(card)] * card.hopper
    found: dict[str, list[Probe]] = {}
    for cost, probe in chain(*kinds):
        found.setdefault(cost, []).append(probe)
    return found


def launches(pairs: Mapping[str, list[Probe]]) -> list[Trial]:
    return list(dict.fromkeys(trial for probe in chain(*pairs.values()) for trial in probe if trial))

"""The model's constants. The card's come from microbenchmarks that keep one resource busy, the kernels' from probes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares
from torch import Tensor

from vggkernels import runtime
from vggkernels.bench.measuring.measure import operands_of
from vggkernels.bench.measuring.trials import Trial, by_case
from vggkernels.bench.model.predictions import estimate
from vggkernels.bench.model.probes import launches, probes
from vggkernels.bench.model.probes.pairs import Probe
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import WARP
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.study.microbench import Microbench, MicrobenchPlan
from vggkernels.runtime.timing import GraphTimer, Timing, race

THREADS = 1024
IN_FLIGHT = 8  # as in csrc/study/microbench.cu
LINE_WORDS = 32
CHASE_ROUNDS = 2048
LAUNCHES = 256  # in a graph, so that its own launch does not count
MMA_FLOP = 2 * 16 * 8 * 16
MOST_STEPS = 10  # of the solver
LEAST_COST, MOST_FACTOR = 0.001, 3000  # a cost starts from at least the first, and moves by at most the second
LEVEL_WEIGHT = 0.5  # of what a probe's launches miss in common, against what they miss in their difference
MOVE_WEIGHT = 1e-4  # of a cost's own change, so that one which no probe feels stays where it was
OUTLYING = 0.03  # a miss beyond this counts less and less
SPILL = 16  # times L2's size, for data that must come from DRAM
# L1 with shared memory, by compute capability. No API reports it.
L1_KIB = {70: 128, 75: 96, 80: 192, 86: 128, 87: 192, 89: 128, 120: 128}

Vector = NDArray[np.float64]


def calibrate(card: Machine, device: torch.device, source: str) -> Machine:
    """`card` gives the sizes."""
    bench = _Bench(device, card.multiprocessors)
    everywhere, noise = card.multiprocessors, torch.randn(IN_FLIGHT * THREADS, device=device).half()
    threads = everywhere * THREADS * IN_FLIGHT
    fma = bench.round_ns(MicrobenchPlan(Microbench.fma, everywhere, THREADS, 4096), noise)
    mma = bench.round_ns(MicrobenchPlan(Microbench.mma, everywhere, THREADS, 256), noise)
    scatter = bench.round_ns(MicrobenchPlan(Microbench.scatter, everywhere, THREADS, 64), noise)
    l1_latency, clock_ghz = bench.chase(8 * 1024)
    measured = {
        "clock_ghz": clock_ghz,
        "fp32_tflops": 2 * threads / fma / 1e3,
        "mma_tflops": MMA_FLOP * threads / WARP / mma / 1e3 if card.capability >= 75 else card.mma_tflops,
        "dram_gbs": bench.read_gbs(everywhere, SPILL * card.l2_bytes, rounds=1),
        "l2_gbs": bench.read_gbs(everywhere, card.l2_bytes // 4, rounds=32),
        "port_gbs": bench.read_gbs(1, card.l2_bytes // 64, rounds=8),
        "line_ns": scatter / (THREADS * IN_FLIGHT),
        "l1_latency_ns": l1_latency,
        "l2_latency_ns": bench.chase(card.l2_bytes // 32)[0],
        "dram_latency_ns": bench.chase(SPILL * card.l2_bytes)[0],
        "launch_ns": bench.nanoseconds(MicrobenchPlan(Microbench.fma, everywhere, WARP, 0), noise, LAUNCHES),
    }
    rounded = {name: _rounded(value) for name, value in measured.items()}
    card = replace(card, source=source, l1_bytes=1024 * L1_KIB.get(card.capability, 256), **rounded)  # type: ignore[arg-type]
    pairs = probes(card)
    times: dict[Trial, Timing] = {}
    for case, group in by_case(launches(pairs)).items():
        with operands_of(case, 0, device) as sets:
            times |= race({trial: GraphTimer(trial.contender().call, sets) for trial in group})
    return solved(card, pairs, lambda trial: times[trial].median_us * 1e3)


def solved(card: Machine, pairs: Mapping[str, list[Probe]], nanoseconds: Callable[[Trial], float]) -> Machine:
    """The costs at which the model comes closest to the probes' times, by least squares on their logarithms.

    A probe pays other costs than its own too, so all are found together. The loss is robust, so that the few probes
    which the model cannot explain do not bend the costs.
    """
    names, trials = list(pairs), launches(pairs)
    measured = np.log([nanoseconds(trial) for trial in trials])
    places = {trial: index for index, trial in enumerate(trials)}
    short, long = np.transpose([(places[one or other], places[other]) for one, other in chain(*pairs.values())])
    start = np.array([max(getattr(card.costs, name), LEAST_COST) for name in names])

    def card_with(costs: Iterable[float]) -> Machine:
        return replace(card, kernel_costs=replace(card.costs, **dict(zip(names, costs, strict=True))))

    def misses(logarithms: Vector) -> Vector:
        machine = card_with((start * np.exp(logarithms)).tolist())
        found = [trial.kernel and estimate(trial.kernel, trial.case, machine) for trial in trials]
        missed = np.log([each.nanoseconds for each in found if each]) - measured
        differences, levels = (missed[long] - missed[short]) / 2, (missed[long] + missed[short]) / 2
        return np.concatenate([differences, LEVEL_WEIGHT * levels, MOVE_WEIGHT * logarithms])

    bounds = -np.log(MOST_FACTOR), np.log(MOST_FACTOR)
    fit = least_squares(misses, 0 * start, bounds=bounds, loss="cauchy", f_scale=OUTLYING, max_nfev=MOST_STEPS)
    return card_with(map(_rounded, start * np.exp(fit.x)))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


class _Bench:
    def __init__(self, device: torch.device, multiprocessors: int) -> None:
        self._device = device
        self._output = torch.zeros(multiprocessors * THREADS, dtype=torch.int32, device=device)

    def nanoseconds(self, plan: MicrobenchPlan, input: Tensor, calls: int = 1) -> float:
        timer = GraphTimer(partial(runtime.microbench, plan), [(input, self._output)] * calls)
        return race({plan: timer})[plan].median_us * 1e3

    def round_ns(self, plan: MicrobenchPlan, input: Tensor) -> float:
        """From the difference between two lengths, in which the launch cancels."""
        short = self.nanoseconds(plan, input)
        return (self.nanoseconds(plan._replace(rounds=2 * plan.rounds), input) - short) / plan.rounds

    def read_gbs(self, blocks: int, size: int, rounds: int) -> float:
        threads = THREADS
        while blocks * threads * IN_FLIGHT * VECTOR_BYTES > 2 * size and threads > WARP:
            threads //= 2
        grain = blocks * threads * IN_FLIGHT
        vectors = grain * max(1, size // VECTOR_BYTES // grain)
        data = torch.randn(vectors * VECTOR_BYTES // 4, device=self._device)
        return data.nbytes / self.round_ns(MicrobenchPlan(Microbench.read, blocks, threads, rounds, vectors), data)

    def chase(self, size: int) -> tuple[float, float]:
        """The latency of a load on one random cycle through `size` bytes, and the clock."""
        order = torch.randperm(size // (4 * LINE_WORDS), device=self._device, dtype=torch.int32) * LINE_WORDS
        links = torch.zeros(len(order) * LINE_WORDS, dtype=torch.int32, device=self._device)
        links[order] = order.roll(1)
        self._output.zero_()
        times, cycles = [], []
        for rounds in (CHASE_ROUNDS, 2 * CHASE_ROUNDS):
            times.append(self.nanoseconds(MicrobenchPlan(Microbench.chase, 1, 1, rounds), links))
            cycles.append(int(self._output[1]))
        return (times[1] - times[0]) / CHASE_ROUNDS, (cycles[1] - cycles[0]) / (times[1] - times[0])

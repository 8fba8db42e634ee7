"""The program that Nsight Compute runs: each trial of a suite once, inside a range that names it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import torch

from vggkernels.bench.command import exit_status, say
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.measure import counted, operands_of
from vggkernels.bench.measuring.peers import Call, Operands
from vggkernels.bench.measuring.trials import by_case
from vggkernels.study.counters import label
from vggkernels.study.suites import PROFILED, RIVAL


def _as_one(call: Call, operands: Operands) -> Callable[[], object]:
    """ncu empties L2 before each kernel, but takes a graph whole: a packed copy then stays in L2, as it does in use."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call(*operands)
    return graph.replay


def profile(suite: str) -> int:
    device = hardware.require_gpu("reading counters")
    trials = (trial for trial in PROFILED[suite](hardware.card(device)) if trial.step != RIVAL)
    for position, (case, group) in counted(by_case(trials).items()):
        say(f"{position} {case}")
        with operands_of(case, 0, device, count=1) as (operands,):
            for trial in group:
                call, name = trial.contender().call, label(*case.key, trial.step)
                call(*operands)  # autotunes the vendor
                run = (
                    _as_one(call, operands) if getattr(trial.kernel, "workspace_bytes", 0) else partial(call, *operands)
                )
                torch.cuda.synchronize()
                with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(f"trial[{name}]"):
                    run()
                    torch.cuda.synchronize()
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(lambda: profile(sys.argv[1])))

"""The card's practical limits, measured with the same harness as the layers."""

from __future__ import annotations

import torch

from vggkernels.bench.layers import PRECISIONS, Precision
from vggkernels.bench.measuring.switches import computing_in
from vggkernels.bench.records import Ceilings
from vggkernels.runtime.timing import gpu_timer, race

COPY_BYTES = 1 << 30
MATRIX_SIDE = 8192


def measure_ceilings() -> Ceilings:
    rates = {f"{name}_tflops": _product_tflops(PRECISIONS[name]) for name in ("fp16", "tf32", "fp32")}
    return Ceilings(copy_gbs=_copy_gbs(), **rates)


def _copy_gbs() -> float:
    """Bytes read plus bytes written by a copy that is far larger than L2."""
    source = torch.randn(COPY_BYTES // 4, device="cuda")
    target = source.clone()
    # An elementwise kernel: `copy_` becomes a memcpy node in a graph, which may go to a slower copy engine.
    timer = gpu_timer(lambda a, b: torch.neg(a, out=b), [(source, target)])
    return round(2 * COPY_BYTES / race({"copy": timer})["copy"].median_us / 1e3, 1)


def _product_tflops(precision: Precision) -> float:
    """A large square product. The data is random, because zeros draw less power and so run at higher clocks."""
    left, right = torch.randn(2, MATRIX_SIDE, MATRIX_SIDE, dtype=precision.dtype, device="cuda")
    with computing_in(precision):
        # Both operands run along the reduction, the only order that Hopper's TF32 instructions read directly.
        result = torch.mm(left, right.t())
        timer = gpu_timer(lambda a, b, c: torch.mm(a, b, out=c), [(left, right.t(), result)])
        return round(2 * MATRIX_SIDE**3 / race({"product": timer})["product"].median_us / 1e6, 2)

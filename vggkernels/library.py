"""The operator that stands for a public call in a compiled, exported or traced graph.

It is a composite: running or lowering it makes the same choices as an eager call, so a graph that was captured
without gradients can still be trained. Saved programs name it, so its schema may only gain optional arguments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vggkernels import layers
from vggkernels.operators import LIBRARY
from vggkernels.planning.arguments import Layer
from vggkernels.primitives import allows_tf32


def record(
    options: tuple[Any, ...],
    input: Any,
    weight: Any,
    bias: Any,
    plan: str | None,
    slope: Any = None,
    scale: Any = None,
    residual: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    keep: str | None = None,
    flip: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    rank, transposed, stride, padding, dilation, groups, output_padding, activation, pool = options
    for name, tensor in (("input", input), ("weight", weight)):
        if not isinstance(tensor, (Tensor, torch.fx.Proxy)):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    named_padding, padding = (padding, 0) if isinstance(padding, str) else (None, padding)
    slopes, slope = (slope, None) if isinstance(slope, (Tensor, torch.fx.Proxy)) else (None, slope)
    steps = [
        list(each) if isinstance(each, (list, tuple)) else [each]
        for each in (stride, padding, dilation, output_padding)
    ]
    results = torch.ops.vggkernels.layer.default(
        *(input, weight, bias, scale, residual, slopes),
        *(rank, transposed, *steps, named_padding, groups),
        *(activation, pool, keep, alpha, beta, slope, flip, out_dtype, plan),
    )
    return (results[0], results[1]) if keep else results[0]


def _layer(*arguments: Any) -> list[Tensor]:
    input, weight, bias, scale, residual, slopes, rank, transposed = arguments[:8]
    stride, padding, dilation, output_padding = map(tuple, arguments[8:12])
    named_padding, groups, activation, pool, keep, alpha, beta, slope, flip, out_dtype, plan = arguments[12:]
    tf32 = input.dtype is torch.float32 and allows_tf32(rank)
    layer = Layer(rank, transposed, stride, named_padding or padding, dilation, groups, output_padding, tf32, plan)
    keywords = {"scale": scale, "residual": residual, "alpha": alpha, "beta": beta, "flip": flip, "keep": keep}
    slope = slope if slopes is None else slopes
    results = layers.run(layer, input, weight, bias, activation, pool, slope=slope, out_dtype=out_dtype, **keywords)
    return list(results) if keep else [results]


LIBRARY.define(
    "layer(Tensor input, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, Tensor? slopes, "
    "int rank, bool transposed, int[] stride, int[] padding, int[] dilation, int[] output_padding, "
    "str? named_padding, int groups, str? activation, int? pool, str? keep, float alpha, float beta, float? slope, "
    "bool flip, ScalarType? out_dtype, str? plan) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("layer", _layer, "CompositeImplicitAutograd")
# torch.func does not look inside a composite of ours unless this hands it the parts.
LIBRARY.impl("layer", _layer, "FuncTorchDynamicLayerFrontMode")

"""The operator that stands for a public call in a compiled, exported or traced graph.

It is a composite: running or lowering it makes the same choices as an eager call, so a graph that was captured
without gradients can still be trained. Saved programs name it, so its schema may only gain optional arguments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from vggkernels.ops import call
from vggkernels.ops.dispatch import LIBRARY
from vggkernels.ops.options import Fused, fused
from vggkernels.planner.arguments import Layer
from vggkernels.runtime import precision


def record(geometry: tuple[Any, ...], input: Any, weight: Any, bias: Any, asked: Fused, plan: str | None) -> Any:
    """`geometry` is a Layer's fields up to its output padding."""
    rank, transposed, stride, padding, dilation, groups, output_padding = geometry
    activation, pool, keep, scale, residual, slopes, (alpha, beta, slope), flip, out_dtype = asked
    for name, tensor in (("input", input), ("weight", weight)):
        if not isinstance(tensor, (Tensor, torch.fx.Proxy)):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    named_padding, padding = (padding, 0) if isinstance(padding, str) else (None, padding)
    steps = [list(each) if isinstance(each, tuple) else [each] for each in (stride, padding, dilation, output_padding)]
    tf32 = None
    if is_dynamo_compiling() and input.dtype == torch.float32:
        tf32 = precision.guarded_convolution_tf32 if rank else precision.guarded_linear_tf32
    results = torch.ops.vggkernels.layer.default(
        *(input, weight, bias, scale, residual, slopes),
        *(rank, transposed, *steps, named_padding, groups),
        *(activation, pool, keep, alpha, beta, slope if activation == "leaky_relu" else None, flip, out_dtype, plan),
        *(() if tf32 is None else (tf32,)),
    )
    return (results[0], results[1]) if keep else results[0]


def _layer(*arguments: Any) -> list[Tensor]:
    input, weight, bias, scale, residual, slopes, rank, transposed = arguments[:8]
    stride, padding, dilation, output_padding = map(tuple, arguments[8:12])
    named_padding, groups, activation, pool, keep, alpha, beta, slope, flip, out_dtype, plan, *guarded = arguments[12:]
    tf32 = guarded[0] if guarded else precision.tf32_of_call(rank, input.dtype)  # the dispatcher drops a last None
    padding = padding if named_padding is None else named_padding
    layer = Layer(rank, transposed, stride, padding, dilation, groups, output_padding, tf32, plan)
    keywords = {"scale": scale, "residual": residual, "alpha": alpha, "beta": beta, "flip": flip, "keep": keep}
    asked = fused(activation, pool, slope=slope if slopes is None else slopes, out_dtype=out_dtype, **keywords)
    results = call.run(layer, input, weight, bias, asked)
    return list(results) if keep else [results]


LIBRARY.define(
    "layer(Tensor input, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, Tensor? slopes, "
    "int rank, bool transposed, int[] stride, int[] padding, int[] dilation, int[] output_padding, "
    "str? named_padding, int groups, str? activation, int? pool, str? keep, float alpha, float beta, float? slope, "
    "bool flip, ScalarType? out_dtype, str? plan, bool? tf32=None) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("layer", _layer, "CompositeImplicitAutograd")
# torch.func does not look inside a composite of ours unless this hands it the parts.
LIBRARY.impl("layer", _layer, "FuncTorchDynamicLayerFrontMode")

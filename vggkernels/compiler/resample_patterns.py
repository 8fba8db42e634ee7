"""Find padding, interpolation, pools and pixel shuffles."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.fx import Node

from vggkernels.compiler.calls import arguments, is_number, module_name, operation
from vggkernels.compiler.chains import is_plain, may_replace
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.matches import Match
from vggkernels.ops.passes import ResamplePass
from vggkernels.planner.arguments import Margin, Shape
from vggkernels.planner.simt.resample import Method, Resampling

_INTERPOLATIONS = {
    "nearest": Method.nearest,
    "nearest-exact": Method.nearest_exact,
    **dict.fromkeys(("linear", "bilinear", "trilinear"), Method.linear),
}


def match_resampling(node: Node, effects: Effects, taken: Collection[Node]) -> Match | None:
    found = resampling_of(node)
    if not found or not may_replace(node, found[0], found[1].has_gradient):
        return None
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    options, keywords = node.args[1:], node.kwargs
    step = ResamplePass(module_name(node), (operation(node),), found[1], lambda x: function(x, *options, **keywords))
    return Match(step, [node], node, [found[0]], [node])


def resampling_of(node: Any) -> tuple[Node, Resampling] | None:
    """The node's input and what it does to it, if all its options are constants and our kernel has them."""
    read = _READERS.get(re.sub(r"\dd$", "", operation(node)))
    if not read or not known(node) or node.all_input_nodes != list(node.args[:1]):
        return None
    source = node.all_input_nodes[0]
    rank = len(facts(source).shape) - 2 if is_plain(source) else 0
    batched = not operation(node)[-2].isdigit() or operation(node)[-2] == str(rank)
    how = read(node, rank) if 1 <= rank <= 3 and batched else None
    return (source, how) if how and how.shape(facts(source).shape) == facts(node).shape else None


def _axes(value: Any, rank: int) -> Shape:
    values = value if isinstance(value, tuple) else (value,)
    return (values * rank)[:rank]


def _padding(node: Node, rank: int) -> Resampling | None:
    given = arguments(node, "input", "pad", mode="constant", value=None)
    if not given or len(amounts := given["pad"]) > 2 * rank or min(amounts, default=0) < 0:
        return None
    amounts += (0,) * (2 * rank - len(amounts))
    margins = tuple(map(Margin, amounts[-2::-2], amounts[::-2]))
    return Resampling(Method[given["mode"]], margins=margins, value=float(given["value"] or 0))


def _interpolation(node: Node, rank: int) -> Resampling | None:
    options = {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None}
    given = arguments(node, "input", **options, recompute_scale_factor=None, antialias=False)
    if not given or given["antialias"] or not (method := _INTERPOLATIONS.get(given["mode"])):
        return None
    method = Method.linear_aligned if given["align_corners"] else method
    if given["size"] is not None:
        return Resampling(method, sides=_axes(given["size"], rank))
    factors = _axes(given["scale_factor"], rank)
    whole = all(is_number(factor) and factor == int(factor) for factor in factors)
    return Resampling(method, stride=tuple(map(int, factors))) if whole else None


def _pool(node: Node, rank: int) -> Resampling | None:
    largest = operation(node).startswith("max")
    options: dict[str, Any] = {"dilation": 1, "ceil_mode": False, "return_indices": False}
    if not largest:
        options = {"ceil_mode": False, "count_include_pad": True, "divisor_override": None}
    given = arguments(node, "input", "kernel_size", stride=None, padding=0, **options)
    if not given or given.get("divisor_override"):
        return None
    return Resampling(
        Method.max if largest else Method.mean if given["count_include_pad"] else Method.mean_inside,
        stride=_axes(given["stride"] or given["kernel_size"], rank),
        taps=_axes(given["kernel_size"], rank),
        margins=tuple(Margin(each, each) for each in _axes(given["padding"], rank)),
        dilation=_axes(given.get("dilation", 1), rank),
        ceil_mode=bool(given["ceil_mode"]),
    )


def _adaptive_pool(node: Node, rank: int) -> Resampling | None:
    given = arguments(node, "input", "output_size", return_indices=False)
    if not given or None in (sides := _axes(given["output_size"], rank)):
        return None
    return Resampling(Method.adaptive_max if "max" in operation(node) else Method.adaptive_mean, sides=sides)


def _mean(node: Node, rank: int) -> Resampling | None:
    given = arguments(node, "input", "dim", keepdim=False)
    dims = given and (given["dim"] if isinstance(given["dim"], tuple) else (given["dim"],))
    if not given or not dims or None in dims or sorted(dim % (rank + 2) for dim in dims) != list(range(2, rank + 2)):
        return None
    return Resampling(Method.adaptive_mean, sides=(1,) * rank * bool(given["keepdim"]))


def _shuffle(node: Node, rank: int) -> Resampling | None:
    method = Method[operation(node).removeprefix("pixel_")]
    return Resampling(method, stride=_axes(node.args[1], rank)) if rank == len(node.args) == 2 else None


_READERS = {
    "pad": _padding,
    "interpolate": _interpolation,
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
    **dict.fromkeys(("adaptive_max_pool", "adaptive_avg_pool"), _adaptive_pool),
    "mean": _mean,
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), _shuffle),
}

"""Find the distances that perceptual losses take between feature maps."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from vggkernels.compiler.calls import module_name, operation
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.matches import Match
from vggkernels.compiler.walks import Mismatch, Walk, require
from vggkernels.ops.distance import DistanceStep
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.simt.distance import Distance, Metric
from vggkernels.runtime.operands import DTYPES

_LOSSES = {"l1_loss": Metric.absolute, "mse_loss": Metric.squared}
_WORDS = {Metric.absolute: "L1 distance", Metric.squared: "squared distance", Metric.unit: "LPIPS distance"}


def match_distance(last: Node, effects: Effects, taken: Collection[Node]) -> Match | None:
    """`last` is the node that would give the distance."""
    walk = _Walk()
    try:
        distance, maps, weights = walk.distance(last)
        sources = [walk.undetached(each) for each in maps]
        require(known(last) and all(map(known, sources)))
        first, second = map(facts, sources)
        require((first.shape, first.dtype) == (second.shape, second.dtype) and first.has_layout and all(first.shape))
        require(len(first.shape) == 4)
        require(first.dtype in DTYPES and first.shape[1] * first.dtype.itemsize % VECTOR_BYTES == 0)
        require(first.device.type in ("cpu", "cuda") and first.sure_dtype and second.sure_dtype)
        walk.require_closed([*sources, weights], effects, taken)
    except Mismatch:
        return None
    detached = (sources[0] is not maps[0], sources[1] is not maps[1])
    step = DistanceStep(module_name(last), (_WORDS[distance.metric],), distance, facts(last).dtype, detached)
    return Match(step, walk.nodes, last, [*sources, weights], [last])


class _Walk(Walk):
    def distance(self, node: Node) -> tuple[Distance, list[Any], Any]:
        name = operation(node)
        if name in _LOSSES:
            unused = dict.fromkeys(("size_average", "reduce"))
            given = self.call(node, name, "input", "target", **unused, reduction="mean", weight=None)
            require(all(given[key] is None for key in (*unused, "weight")) and given["reduction"] in ("mean", "sum"))
            return Distance(_LOSSES[name], given["reduction"] == "mean"), [given["input"], given["target"]], None
        if name in ("mean", "sum"):
            terms = self.call(node, name, "input")["input"]
            absolute = operation(terms) == "abs"
            difference = self.call(terms, "abs", "input")["input"] if absolute else self.squared(terms)
            metric = Metric.absolute if absolute else Metric.squared
            return Distance(metric, name == "mean"), self.pair(difference, "sub"), None
        return self._lpips(node)

    def undetached(self, node: Any) -> Any:
        return (
            self.call(node, "detach", "input")["input"]
            if operation(node) == "detach" and len(node.users) == 1
            else node
        )

    def _lpips(self, node: Node) -> tuple[Distance, list[Any], Any]:
        given = self.call(node, "conv2d", "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)
        require(given["bias"] is None and given["stride"] in (1, (1, 1)) and given["padding"] in (0, (0, 0)))
        require(known(weights := given["weight"]) and facts(weights).shape[:1] + facts(weights).shape[2:] == (1, 1, 1))
        (first, epsilons), (second, others) = map(self._unit, self.pair(self.squared(given["input"]), "sub"))
        require(epsilons == others)
        return Distance(Metric.unit, False, *epsilons), [first, second], weights

    def _unit(self, node: Any) -> tuple[Any, tuple[float, float]]:
        """x / (sqrt(inner + sum of x² over channels) + outer) gives x and the two epsilons."""
        x, length = self.pair(node, "div")
        root, outer = self.shifted(length)
        squares, inner = self.shifted(self.call(root, "sqrt", "input")["input"])
        given = self.call(squares, "sum", "input", "dim", "keepdim")
        require(given["dim"] in (1, (1,)) and given["keepdim"] is True and self.squared(given["input"]) is x)
        return x, (inner, outer)

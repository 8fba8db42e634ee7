"""Find the distances that perceptual losses take between feature maps."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from vggkernels.compiler.calls import arguments, is_number, module_name, operation
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.matches import Match
from vggkernels.ops.distance import DistanceStep
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.simt.distance import Distance, Metric
from vggkernels.runtime.operands import DTYPES

_LOSSES = {"l1_loss": Metric.absolute, "mse_loss": Metric.squared}
_WORDS = {Metric.absolute: "L1 distance", Metric.squared: "squared distance", Metric.unit: "LPIPS distance"}


class _Mismatch(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _Mismatch


def match_distance(last: Node, effects: Effects, taken: Collection[Node]) -> Match | None:
    """`last` is the node that would give the distance."""
    walk = _Walk()
    try:
        distance, maps, weights = walk.distance(last)
        sources = [walk.undetached(each) for each in maps]
        _require(known(last) and all(map(known, sources)))
        first, second = map(facts, sources)
        _require((first.shape, first.dtype) == (second.shape, second.dtype) and first.has_layout and all(first.shape))
        _require(len(first.shape) == 4)
        _require(first.dtype in DTYPES and first.shape[1] * first.dtype.itemsize % VECTOR_BYTES == 0)
        _require(first.device.type in ("cpu", "cuda") and first.sure_dtype and second.sure_dtype)
        _require(all(user in walk.nodes for node in walk.nodes[1:] for user in node.users))
        _require(all(effects.pure(node) and node not in taken for node in walk.nodes))
        start = min(effects.position[node] for node in walk.nodes)
        _require(effects.quiet(start, effects.position[last], filter(known, [*sources, weights]), walk.nodes))
    except _Mismatch:
        return None
    detached = (sources[0] is not maps[0], sources[1] is not maps[1])
    step = DistanceStep(module_name(last), (_WORDS[distance.metric],), distance, facts(last).dtype, detached)
    return Match(step, walk.nodes, last, [*sources, weights], [last])


class _Walk:
    """Goes from a result back to its operands, and collects the nodes on the way."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def distance(self, node: Node) -> tuple[Distance, list[Any], Any]:
        name = operation(node)
        if name in _LOSSES:
            unused = dict.fromkeys(("size_average", "reduce"))
            given = self._call(node, name, "input", "target", **unused, reduction="mean", weight=None)
            _require(all(given[key] is None for key in (*unused, "weight")) and given["reduction"] in ("mean", "sum"))
            return Distance(_LOSSES[name], given["reduction"] == "mean"), [given["input"], given["target"]], None
        if name in ("mean", "sum"):
            terms = self._call(node, name, "input")["input"]
            absolute = operation(terms) == "abs"
            difference = self._call(terms, "abs", "input")["input"] if absolute else self._squared(terms)
            metric = Metric.absolute if absolute else Metric.squared
            return Distance(metric, name == "mean"), self._pair(difference, "sub"), None
        return self._lpips(node)

    def undetached(self, node: Any) -> Any:
        return (
            self._call(node, "detach", "input")["input"]
            if operation(node) == "detach" and len(node.users) == 1
            else node
        )

    def _lpips(self, node: Node) -> tuple[Distance, list[Any], Any]:
        given = self._call(node, "conv2d", "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)
        _require(given["bias"] is None and given["stride"] in (1, (1, 1)) and given["padding"] in (0, (0, 0)))
        _require(known(weights := given["weight"]) and facts(weights).shape[:1] + facts(weights).shape[2:] == (1, 1, 1))
        (first, epsilons), (second, others) = map(self._unit, self._pair(self._squared(given["input"]), "sub"))
        _require(epsilons == others)
        return Distance(Metric.unit, False, *epsilons), [first, second], weights

    def _unit(self, node: Any) -> tuple[Any, tuple[float, float]]:
        """x / (sqrt(inner + sum of x² over channels) + outer) gives x and the two epsilons."""
        x, length = self._pair(node, "div")
        root, outer = self._shifted(length)
        squares, inner = self._shifted(self._call(root, "sqrt", "input")["input"])
        given = self._call(squares, "sum", "input", "dim", "keepdim")
        _require(given["dim"] in (1, (1,)) and given["keepdim"] is True and self._squared(given["input"]) is x)
        return x, (inner, outer)

    def _shifted(self, node: Any) -> tuple[Any, float]:
        if operation(node) != "add":
            return node, 0.0
        tensor, shift = sorted(self._pair(node, "add"), key=is_number)
        _require(is_number(shift))
        return tensor, float(shift)

    def _squared(self, node: Any) -> Any:
        if operation(node) == "square":
            return self._call(node, "square", "input")["input"]
        base, exponent = self._pair(node, "pow")
        _require(exponent == 2)
        return base

    def _pair(self, node: Any, name: str) -> list[Any]:
        given = self._call(node, name, "input", "other")
        return [given["input"], given["other"]]

    def _call(self, node: Any, name: str, /, *required: str, **optional: Any) -> dict[str, Any]:
        given = arguments(node, *required, **optional) if operation(node) == name else None
        if given is None:
            raise _Mismatch
        if node not in self.nodes:
            self.nodes.append(node)
        return given

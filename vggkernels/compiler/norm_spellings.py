"""Recognise a norm, whether it is one of PyTorch's functions or a formula over the channels."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from vggkernels.compiler.calls import cast_source, is_number, operation
from vggkernels.compiler.effects import Effects, instance_norm_arguments, own_statistics_arguments
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.walks import Mismatch, Walk, require
from vggkernels.ops.distance import real_of
from vggkernels.planner.simt.norm import MOST_CHANNELS, OverChannels, OverGroups


class Spelled(NamedTuple):
    words: str
    norm: OverGroups | OverChannels
    input: Node
    nodes: list[Node]
    weight: Node | None = None
    bias: Node | None = None
    running: tuple[Node, ...] = ()  # the mean and the variance


def norm_ending_at(node: Node, effects: Effects, taken: Collection[Node]) -> Spelled | None:
    read = _READERS.get(operation(node))
    if not read or not known(node) or not facts(node).has_layout or not facts(node).fixed_sizes[1]:
        return None
    walk = _Walk(facts(node).shape)
    try:
        found: Spelled = read(walk, node)
        require(known(found.input) and facts(found.input).shape == facts(node).shape)
        require(
            all(map(is_number, found.norm)) and (isinstance(found.norm, OverGroups) or walk.channels <= MOST_CHANNELS)
        )
        require(
            all(known(each) and facts(each).shape == (walk.channels,) for each in (found.weight, found.bias) if each)
        )
        walk.require_closed([found.input, found.weight, found.bias], effects, taken)
    except Mismatch:
        return None
    return found


class _Walk(Walk):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.dims, self.channels = len(shape), shape[1]

    def group_norm(self, node: Node) -> Spelled:
        given = self.call(
            node, "group_norm", "input", "num_groups", weight=None, bias=None, eps=1e-5, cudnn_enabled=True
        )
        return self._found("GroupNorm", OverGroups(given["num_groups"], given["eps"]), given)

    def instance_norm(self, node: Node) -> Spelled:
        given: Any = instance_norm_arguments(node)
        require(given)
        self.visit(node)
        return self._found("InstanceNorm", OverGroups(self.channels, given["eps"]), given)

    def batch_norm(self, node: Node) -> Spelled:
        given: Any = own_statistics_arguments(node)
        require(given)
        running = tuple(filter(None, (given["running_mean"], given["running_var"])))
        require(len(running) != 1 and all(facts(each).shape == (self.channels,) for each in running))
        self.visit(node)
        norm = OverGroups(self.channels, given["eps"], batch=True, momentum=given["momentum"])
        return self._found("BatchNorm", norm, given)._replace(running=running)

    def layer_norm(self, node: Node) -> Spelled:
        given = self.call(node, operation(node), "input", "weight", "bias", "eps")
        return self._found("LayerNorm", OverChannels(True, self.channels, given["eps"]), given)

    def rms_norm(self, node: Node) -> Spelled:
        given = self.call(node, operation(node), "input", "weight", "eps")
        epsilon = torch.finfo(real_of(facts(node).dtype)).eps if given["eps"] is None else given["eps"]
        return self._found("RMS norm", OverChannels(False, self.channels, epsilon), given)

    def normalize(self, node: Node) -> Spelled:
        given = self.call(node, "normalize", "input", p=2, dim=1, eps=1e-12)
        require(is_number(given["p"]) and given["p"] == 2 and self._is_channels(given["dim"]))
        return self._found("RMS norm", OverChannels(False, 1, 0.0, given["eps"]), given)

    def formula(self, node: Node) -> Spelled:
        """x / sqrt(variance + epsilon) or x * rsqrt(variance + epsilon), where x may be centred first."""
        divides = operation(node) == "div"
        numerator, root = self.pair(node, operation(node))
        if not divides and operation(root) != "rsqrt":
            numerator, root = root, numerator
        variance, epsilon = self.shifted(self.call(root, "sqrt" if divides else "rsqrt", "input")["input"])
        (x, centres), (of, centred, count) = self._centred(numerator), self._variance(variance)
        require(of is x and centres == centred)
        return Spelled("LayerNorm" if centres else "RMS norm", OverChannels(centres, count, epsilon), x, self.nodes)

    def _found(self, words: str, norm: OverGroups | OverChannels, given: dict[str, Any]) -> Spelled:
        x = self._narrow(given["input"]) if len(given["input"].users) == 1 else given["input"]
        return Spelled(words, norm, x, self.nodes, given.get("weight"), given.get("bias"))

    def _narrow(self, node: Any) -> Any:
        """Looks through a cast to a wider dtype: the kernels compute in float32 anyway."""
        source = cast_source(node)
        if not source or facts(source).dtype.itemsize >= facts(node).dtype.itemsize or facts(node).dtype.itemsize > 4:
            return node
        self.visit(node)
        return source

    def _centred(self, node: Any) -> tuple[Any, bool]:
        if operation(node) == "sub" and len(node.args) == 2 and operation(node.args[1]) in ("mean", "getitem"):
            x, mean = self.pair(node, "sub")
            of = self._reduced(mean, "mean") if operation(mean) == "mean" else self._of_var_mean(mean, 1)[0]
            require(self._narrow(of) is self._narrow(x))
            return self._narrow(x), True
        return self._narrow(node), False

    def _variance(self, node: Any) -> tuple[Any, bool, int]:
        """Of which tensor it is, whether about that tensor's mean, and by what count the squares are divided."""
        if operation(node) in ("mean", "sum"):
            x, centred = self._centred(self.squared(self._reduced(node, operation(node))))
            return x, centred, self.channels if operation(node) == "mean" else 1
        x, count = self._of_var_mean(node, 0) if operation(node) == "getitem" else self._of_var(node, "var")
        return self._narrow(x), True, count

    def _of_var_mean(self, node: Node, index: int) -> tuple[Any, int]:
        both, at = self.pair(node, "getitem")
        require(at == index)
        return self._of_var(both, "var_mean")

    def _of_var(self, node: Any, name: str) -> tuple[Any, int]:
        given = self.call(node, name, "input", "dim", unbiased=True, keepdim=False, correction=None)
        correction = given["unbiased"] if given["correction"] is None else given["correction"]
        require(given["keepdim"] is True and self._is_channels(given["dim"]) and correction in (0, 1))
        return given["input"], self.channels - int(correction)

    def _reduced(self, node: Any, name: str) -> Any:
        given = self.call(node, name, "input", "dim", "keepdim")
        require(given["keepdim"] is True and self._is_channels(given["dim"]))
        return given["input"]

    def _is_channels(self, dim: Any) -> bool:
        return dim in (1, (1,), 1 - self.dims, (1 - self.dims,))


_READERS = {
    "group_norm": _Walk.group_norm,
    "instance_norm": _Walk.instance_norm,
    "batch_norm": _Walk.batch_norm,
    "layer_norm_over_channels": _Walk.layer_norm,
    "rms_norm_over_channels": _Walk.rms_norm,
    "normalize": _Walk.normalize,
    "div": _Walk.formula,
    "mul": _Walk.formula,
}

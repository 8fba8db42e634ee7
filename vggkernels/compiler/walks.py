"""Go from a result back to its operands, to recognise a formula that a model spells out."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from torch.fx import Node

from vggkernels.compiler.calls import arguments, is_number, operation
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import known


class Mismatch(Exception):
    pass


def require(condition: Any) -> None:
    if not condition:
        raise Mismatch


class Walk:
    """Collects the nodes on its way, the result first."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def require_closed(self, sources: Iterable[Any], effects: Effects, taken: Collection[Node]) -> None:
        """One step can replace the nodes if nothing else reads the inner ones, and the sources stay as they are."""
        require(all(user in self.nodes for node in self.nodes[1:] for user in node.users))
        require(all(effects.pure(node) and node not in taken for node in self.nodes))
        start = min(effects.position[node] for node in self.nodes)
        require(effects.quiet(start, effects.position[self.nodes[0]], filter(known, sources), self.nodes))

    def shifted(self, node: Any) -> tuple[Any, float]:
        if operation(node) != "add":
            return node, 0.0
        tensor, shift = sorted(self.pair(node, "add"), key=is_number)
        require(is_number(shift))
        return tensor, float(shift)

    def squared(self, node: Any) -> Any:
        if operation(node) == "square":
            return self.call(node, "square", "input")["input"]
        base, other = self.pair(node, "mul" if operation(node) == "mul" else "pow")
        require(other is base if operation(node) == "mul" else is_number(other) and other == 2)
        return base

    def pair(self, node: Any, name: str) -> list[Any]:
        given = self.call(node, name, "input", "other")
        return [given["input"], given["other"]]

    def call(self, node: Any, name: str, /, *required: str, **optional: Any) -> dict[str, Any]:
        given = arguments(node, *required, **optional) if operation(node) == name else None
        if given is None:
            raise Mismatch
        self.visit(node)
        return given

    def visit(self, node: Node) -> None:
        if node not in self.nodes:
            self.nodes.append(node)

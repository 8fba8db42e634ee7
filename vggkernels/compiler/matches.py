"""What the patterns find in a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from vggkernels.compiler.effects import Effects
from vggkernels.compiler.region import Step
from vggkernels.ops.distance import DistanceStep


@dataclass(eq=False)
class Match:
    """Nodes that one step can replace. `reads` and `writes` are in the step's order, with None for what it lacks."""

    step: Step
    nodes: list[Node]
    anchor: Node  # by here all its operands exist, and none of its results has been read
    reads: list[Any]
    writes: list[Any]
    norm: dict[str, Any] = field(default_factory=dict)  # the arguments of a BatchNorm to fold

    @property
    def operands(self) -> list[Node]:
        statistics = [value for name, value in self.norm.items() if name != "input"]
        return [node for node in (*self.reads, *statistics) if isinstance(node, Node)]

    @property
    def results(self) -> list[Node]:
        return [node for node in self.writes if node is not None]

    @property
    def writes_activations(self) -> bool:
        """Whether its results are tensors whose layout we choose."""
        return not isinstance(self.step, DistanceStep)

    def outputs(self, effects: Effects) -> frozenset[Node] | None:
        """The graph's outputs whose backward pass runs this step; None if it has no gradient."""
        reached = [each for each in map(effects.outputs, self.results) if each is not None]
        return frozenset().union(*reached) if reached else None

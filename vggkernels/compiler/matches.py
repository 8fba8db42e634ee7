"""What the patterns find in a graph. The matches and the nodes that PyTorch keeps are the compiler's own graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts
from vggkernels.compiler.homes import Home
from vggkernels.compiler.region import Step
from vggkernels.ops.distance import DistanceStep


class Term(NamedTuple):
    """One operation with a number, or with a vector that has a value for each channel."""

    name: str  # "add", "sub", "mul", "div", or "standardise", which divides by sqrt(operand + epsilon)
    operand: Node | float
    epsilon: float = 0.0


@dataclass(eq=False)
class Match:
    """Nodes that one step can replace. `reads` and `writes` are in the step's order, with None for what it lacks."""

    step: Step
    nodes: list[Node]
    anchor: Node  # by here all its operands exist, and none of its results has been read
    reads: list[Any]
    writes: list[Any]
    terms: tuple[Term, ...] = ()  # to fold into its scale and bias, before its region runs
    home: Home | None = None
    neighbour: Node | None = None  # in a shared buffer

    @property
    def folded(self) -> list[Node]:
        return [term.operand for term in self.terms if isinstance(term.operand, Node)]

    @property
    def operands(self) -> list[Node]:
        return [*filter(None, self.reads), *self.folded]

    @property
    def results(self) -> list[Node]:
        return [node for node in self.writes if node is not None]

    @property
    def trains(self) -> bool:
        return any(facts(node).requires_grad for node in self.results)

    @property
    def writes_activations(self) -> bool:
        """Whether its results are tensors whose layout we choose."""
        return not isinstance(self.step, DistanceStep)

    def outputs(self, effects: Effects) -> frozenset[Node] | None:
        """The graph's outputs whose backward pass runs this step; None if it has no gradient."""
        reached = [each for each in map(effects.outputs, self.results) if each is not None]
        return frozenset().union(*reached) if reached else None

    def __str__(self) -> str:
        results, operands = (", ".join(map(str, nodes)) for nodes in (self.results, self.operands))
        line = f"{results} = {type(self.step).__name__}({operands}): {' + '.join((self.step.name, *self.step.parts))}"
        return f"{line}, {self.home}" if self.home else line

"""A node that absorbs those after it, one by one: terms, a residual and an activation. Layers and norms share this."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from vggkernels.compiler.calls import arguments, is_number, operation, other_operand
from vggkernels.compiler.effects import Effects, batch_norm_arguments
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.matches import Term
from vggkernels.compiler.views import permutation
from vggkernels.ops.activations import ACTIVATIONS
from vggkernels.planner.arguments import DEFAULT_SLOPE
from vggkernels.runtime.operands import DTYPES

# The arguments after the input of those of PyTorch's activations that take more than `inplace`.
_ACTIVATION_OPTIONS: dict[str, dict[str, Any]] = {
    "leaky_relu": {"negative_slope": DEFAULT_SLOPE},
    "prelu": {"weight": None},
    "gelu": {"approximate": "none"},
    "hardtanh": {"min_val": -1, "max_val": 1},
}
_WORDS = {"add": "shift", "sub": "shift", "mul": "scale", "div": "scale"}
FLOAT_RANGE = 2.0**100  # factors beyond this might not survive being multiplied in float32


def is_plain(node: Any) -> bool:
    """Whether it is a tensor that the passes can read."""
    if not known(node):
        return False
    own = facts(node)
    return own.dtype in DTYPES and own.sure_dtype and own.device.type in ("cpu", "cuda") and all(own.shape)


def may_replace(node: Node, x: Node, differentiable: bool = False) -> bool:
    """Whether a pass over the images `x` could write this result.

    It writes its input's dtype. That may stand in for autocast's float32 if layers would cast it back.
    """
    if not (known(node) and is_plain(x) and facts(x).has_layout) or facts(node).requires_grad > differentiable:
        return False
    dtype = facts(x).dtype
    return (facts(node).dtype == dtype and facts(node).sure_dtype) or _only_layers_read(node, dtype)


def _only_layers_read(node: Node, dtype: torch.dtype) -> bool:
    def casts(user: Node) -> bool:
        if not known(user) or user.args[:1] != (node,):
            return False
        if operation(user) == "pad" or permutation(user):
            return _only_layers_read(user, dtype)
        return operation(user).startswith(("conv", "linear")) and facts(user).dtype == dtype

    return all(map(casts, node.users))


def activation_of(node: Node) -> tuple[str | None, dict[str, Any]]:
    """The name of the activation that the node computes, if it is one, and the node's arguments."""
    called = operation(node)
    given = arguments(node, "input", **_ACTIVATION_OPTIONS.get(called, {}), inplace=False)
    for name, row in ACTIVATIONS.items():
        if given and called in row.calls and row.calls[called].items() <= given.items():
            return (name, given) if is_number(given.get("negative_slope", 0)) else (None, {})
    return None, {}


def is_vector(node: Any, of: Node) -> bool:
    """Whether it has a value for each channel of that tensor, in each image or in all, and broadcasts over the rest."""
    if not known(node) or facts(node).dtype not in DTYPES or facts(node).device != facts(of).device:
        return False
    wanted = facts(of).shape
    shape = (1,) * (len(wanted) - len(facts(node).shape)) + facts(node).shape
    return len(shape) == len(wanted) and shape[0] in (1, wanted[0]) and shape[1:] == (wanted[1], *[1] * len(wanted[2:]))


def differs_by_image(term: Term, of: Node) -> bool:
    shape = facts(term.operand).shape if isinstance(term.operand, Node) else ()
    return len(shape) == len(facts(of).shape) and shape[0] > 1


def are_direct(terms: Collection[Term]) -> bool:
    """Whether they are a kernel's own alpha, scale and bias, so that there is nothing to fold."""
    names = [term.name for term in terms if isinstance(term.operand, Node) or term.name != "mul"]
    last_adds = "add" not in names or [term.name for term in terms][-1] == "add"
    vectors = all(isinstance(term.operand, Node) or term.name == "mul" for term in terms)
    return vectors and last_adds and names in ([], ["mul"], ["add"], ["mul", "add"])


class Chain:
    """Its fields never change in place, so a shallow copy keeps a state to come back to."""

    def __init__(self, value: Node, nodes: Collection[Node], effects: Effects, taken: Collection[Node]) -> None:
        self.effects, self.taken = effects, taken
        self.value, self.nodes = value, tuple(nodes)
        self.anchor: Node = value
        self.operands = tuple(
            each for node in nodes for each in node.all_input_nodes if each not in nodes and known(each)
        )
        self.parts: tuple[str, ...] = ()
        self.terms: tuple[Term, ...] = ()
        self.residual: Node | None = None

    @property
    def alpha(self) -> float:
        return math.prod(
            term.operand for term in self.terms if term.name == "mul" and not isinstance(term.operand, Node)
        )

    def fits(self, node: Node) -> bool:
        """Whether the step could write this result."""
        raise NotImplementedError

    def takes(self, node: Node, terms: tuple[Term, ...]) -> bool:
        """Whether the step could have the terms of this node too."""
        raise NotImplementedError

    def absorb(self, node: Node, part: str | None, *operands: Any, waits: bool = False) -> bool:
        """Takes `node` if the step may compute it at its anchor. With `waits`, the anchor moves to the node."""
        effects, anchor = self.effects, node if waits or not self.nodes else self.anchor
        tensors = [operand for operand in operands if isinstance(operand, Node)]
        if node in self.taken or not known(node) or not effects.pure(node) or not all(map(known, tensors)):
            return False
        ready = all(effects.position[operand] < effects.position[anchor] for operand in tensors)
        start = min(effects.position[each] for each in (*self.nodes, node))
        still = effects.quiet(start, effects.position[anchor], [*self.operands, *tensors], self.nodes)
        if not (
            self.fits(node)
            and ready
            and still
            and effects.quiet(start, effects.position[node], [*tensors, self.value], self.nodes)
        ):
            return False
        self.value, self.nodes, self.anchor = node, (*self.nodes, node), anchor
        self.operands += tuple(tensors)
        self.parts += (part,) if part else ()
        return True

    def absorb_terms(self, node: Node, part: str | None, *terms: Term) -> bool:
        operands = [term.operand for term in terms if isinstance(term.operand, Node)]
        late = any(self.effects.position[each] > self.effects.position[self.anchor] for each in operands)
        absorbed = self.takes(node, terms) and self.absorb(node, part, *operands, waits=late)
        self.terms += terms * absorbed
        return absorbed

    def batch_norm(self, node: Node) -> bool:
        given: Any = batch_norm_arguments(node)
        if not given or given["input"] is not self.value or not is_number(given["eps"]):
            return False
        terms = [Term("sub", given["running_mean"]), Term("standardise", given["running_var"], given["eps"])]
        terms += [Term(name, given[key]) for name, key in (("mul", "weight"), ("add", "bias")) if given[key]]
        return all(known(term.operand) for term in terms) and self.absorb_terms(node, "BatchNorm", *terms)

    def term(self, node: Node) -> bool:
        name = operation(node)
        other = other_operand(node, name, self.value) if name in _WORDS else None
        if other is None or other is self.value or (name in ("sub", "div") and node.args[0] is not self.value):
            return False
        if not is_number(other):
            residual = name == "add" and known(other) and facts(other).shape == facts(self.value).shape
            return (
                is_vector(other, self.value)
                and not residual
                and self.absorb_terms(node, _WORDS[name], Term(name, other))
            )
        if other == (name in ("mul", "div")):
            return self.absorb(node, None)
        if name in ("add", "sub"):  # it becomes a vector beside another
            has_vector = any(isinstance(term.operand, Node) for term in self.terms)
            return has_vector and self.absorb_terms(node, _WORDS[name], Term(name, float(other)))
        if name == "div" and not 1 / FLOAT_RANGE < abs(other) < FLOAT_RANGE:
            return False
        factor = float(other) if name == "mul" else 1 / other
        return self.absorb_terms(node, f"×{factor:g}", Term("mul", factor))

    def add_residual(self, node: Node) -> bool:
        other, own = other_operand(node, "add", self.value), facts(self.value)
        alike = known(other) and other is not self.value and facts(other).shape == own.shape
        absorbed = alike and self.holds(other) and self.absorb(node, "residual", other, waits=True)
        self.residual = other if absorbed else None
        return absorbed

    def holds(self, residual: Node) -> bool:
        """Whether it has the dtype that the kernel reads."""
        return facts(residual).dtype == facts(self.value).dtype

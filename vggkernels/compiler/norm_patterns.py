"""Find one pass over images: a norm or none, then terms, a residual and an activation."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator

import torch
from torch.fx import Node

from vggkernels.compiler.calls import cast_source, module_name, operation, other_operand, sole_user
from vggkernels.compiler.chains import (
    Chain,
    activation_of,
    are_direct,
    differs_by_image,
    is_plain,
    is_vector,
    may_replace,
)
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.folding import has_scale
from vggkernels.compiler.matches import Match, Term
from vggkernels.compiler.norm_spellings import norm_ending_at
from vggkernels.ops.activations import ACTIVATIONS
from vggkernels.ops.distance import real_of
from vggkernels.ops.norm_pass import NormPass
from vggkernels.planner.simt.norm import Norm, OverChannels, OverGroups


def match_norm(node: Node, effects: Effects, taken: Collection[Node]) -> Match | None:
    """`node` is the norm's own last one."""
    found = norm_ending_at(node, effects, taken)
    if not found or not is_plain(found.input):
        return None
    chain = _Pass(found.input, found.norm, node, found.nodes, effects, taken)
    chain.parts = (found.words,)
    chain.terms = tuple(Term(name, each) for name, each in (("mul", found.weight), ("add", found.bias)) if each)
    chain.running = found.running
    if len({facts(each).dtype for each in found.running}) > 1 or not all(map(chain.is_readable, found.running)):
        return None
    if isinstance(found.norm, OverGroups) and not found.norm.batch:
        chain.absorb_shift()
    return chain.longest(sole_user(node))


def match_pointwise(node: Node, effects: Effects, taken: Collection[Node]) -> Match | None:
    """`node` is the first of the pass."""
    images = (each for each in node.all_input_nodes if is_plain(each) and facts(each).shape == facts(node).shape)
    x = next(images, None) if known(node) and facts(node).has_layout else None
    match = x and _Pass(x, None, x, [], effects, taken).longest(node)
    return match if match and match.step.parts else None


class _Pass(Chain):
    def __init__(
        self, x: Node, norm: Norm, value: Node, nodes: Collection[Node], effects: Effects, taken: Collection[Node]
    ) -> None:
        super().__init__(value, nodes, effects, taken)
        self.x, self.norm = x, norm
        self.operands += (x,)
        self.shift: Term | None = None
        self.activation: str | None = None
        self.slope = 0.0
        self.running: tuple[Node, ...] = ()

    def longest(self, user: Node | None) -> Match | None:
        """A chain may go through wider dtypes, so it ends at the last node whose result the kernel can write."""
        states = [
            state
            for state in self._states(user)
            if state.nodes and may_replace(state.value, self.x, state.is_differentiable())
        ]
        return states[-1].match() if states else None

    def is_differentiable(self) -> bool:
        """It saves its operands where PyTorch may save its result or a copy, so they must not change."""
        vectors = [term.operand for term in (*self.terms, self.shift) if term and isinstance(term.operand, Node)]
        vectors = [each for each in vectors if not facts(each).is_input]  # autograd checks these, as it does PyTorch's
        if not self._step().has_gradient_rule(bool(self.residual)) or not all(map(self.effects.unwritten, vectors)):
            return False
        if self.norm:
            return self.effects.unwritten(self.x)
        return self.effects.is_private(self.x) or not self._step().reads_input_again(has_scale(self.terms))

    def _step(self) -> NormPass:
        shift = self._split(self.terms)[0]
        numbers = self.alpha, -1.0 if shift and shift.name == "sub" else 1.0, self.slope
        return NormPass(module_name(self.nodes[0]), self.parts, self.norm, self.activation, numbers)

    def _states(self, user: Node | None) -> Iterator[_Pass]:
        yield copy.copy(self)
        while user and self._grow(user):
            yield copy.copy(self)
            user = sole_user(self.value)

    def _grow(self, node: Node) -> bool:
        if cast_source(node) is self.value:
            return self.absorb(node, None)
        if self.activation:
            return False
        return self._activate(node) or (
            not self.residual and (self.batch_norm(node) or self.term(node) or self.add_residual(node))
        )

    def fits(self, node: Node) -> bool:
        dtype = facts(self.x).dtype
        return facts(node).dtype in (dtype, real_of(dtype)) and facts(node).shape == facts(self.x).shape

    def holds(self, residual: Node) -> bool:
        return is_plain(residual) and facts(residual).dtype == facts(self.x).dtype

    def takes(self, node: Node, terms: tuple[Term, ...]) -> bool:
        """What differs by image cannot be folded, so the kernel must read it as it is."""
        terms = self.terms + terms
        if not any(differs_by_image(term, self.x) for term in terms):
            return True
        return (
            not isinstance(self.norm, OverChannels)
            and not (self.norm and self.norm.batch)
            and self._reads_directly(self._split(terms)[1])
        )

    def absorb_shift(self) -> None:
        """A vector that is added just before a GroupNorm, as a time embedding is."""
        add, effects = self.x, self.effects
        if sole_user(add) not in self.nodes or operation(add) != "add" or add in self.taken or not effects.pure(add):
            return
        for x in (each for each in add.all_input_nodes if is_plain(each) and facts(each).shape == facts(add).shape):
            shift, span = other_operand(add, "add", x), (effects.position[add], effects.position[self.value])
            alike = facts(x).dtype == facts(add).dtype and is_vector(shift, x) and self.is_readable(shift)
            # A backward pass reads both, where PyTorch's would read their sum and let the user change them.
            alike = alike and not (facts(self.value).requires_grad and not all(map(effects.is_private, (x, shift))))
            if alike and effects.quiet(*span, [x, shift], [add]):
                self.x, self.shift, self.parts = x, Term("add", shift), ("shift", *self.parts)
                self.nodes, self.operands = (*self.nodes, add), (*self.operands, x, shift)
                return

    def _activate(self, node: Node) -> bool:
        name, given = activation_of(node)
        if not name or name == "prelu" or not self.absorb(node, ACTIVATIONS[name].words):
            return False
        self.activation, self.slope = name, float(given.get("negative_slope", 0))
        return True

    def is_readable(self, vector: Node) -> bool:
        own, dtype = facts(vector), facts(self.x).dtype
        return own.sure_dtype and own.dtype in (dtype, real_of(dtype))

    def _reads_directly(self, terms: tuple[Term, ...]) -> bool:
        vectors = [term.operand for term in terms if isinstance(term.operand, Node)]
        dtypes: set[torch.dtype] = {facts(each).dtype for each in vectors}
        return are_direct(terms) and len(dtypes) < 2 and all(self.is_readable(each) for each in vectors)

    def _split(self, terms: tuple[Term, ...]) -> tuple[Term | None, tuple[Term, ...]]:
        """The shift and the others. A mean is subtracted before anything is scaled, or a large one would cancel."""
        first = terms[0] if terms and not self.norm else None
        if (
            first
            and first.name in ("add", "sub")
            and isinstance(first.operand, Node)
            and self.is_readable(first.operand)
        ):
            return first, terms[1:]
        return self.shift, terms

    def match(self) -> Match:
        shift, terms = self._split(self.terms)
        direct = self._reads_directly(terms)
        vectors = {term.name: term.operand for term in terms if direct and isinstance(term.operand, Node)}
        reads = [
            self.x,
            shift and shift.operand,
            vectors.get("mul"),
            vectors.get("add"),
            self.residual,
            None,
            *self.running,
        ]
        return Match(self._step(), list(self.nodes), self.anchor, reads, [self.value], () if direct else terms)

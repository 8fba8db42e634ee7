"""Concatenations and copies, and the shared buffers with which they copy nothing.

The steps that make a concatenation's parts write them side by side. A concatenation whose parts already lie side by
side, as in a dense block, is only a view.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from torch.fx import Node

from vggkernels.compiler.calls import arguments, module_name, operation
from vggkernels.compiler.chains import is_plain
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.homes import Home
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.matches import Match
from vggkernels.compiler.views import SPLITS, asks_size, sliced_from
from vggkernels.ops.passes import JoinPass
from vggkernels.planner.arguments import Shape, order_of
from vggkernels.planner.problem import VECTOR_BYTES

JOINS = ("cat", "concat", "concatenate")


def match_join(node: Node, effects: Effects, taken: Collection[Node]) -> Match | None:
    name = operation(node)
    if name in JOINS:
        given = arguments(node, "tensors", dim=0, axis=None)
    else:
        given = {"tensors": node.args[:1], "dim": 1, "axis": None} if name in ("clone", "contiguous") else None
    if not given or not is_plain(node) or not isinstance(parts := given["tensors"], tuple):
        return None
    result, axis = facts(node), given["dim"] if given["axis"] is None else given["axis"]
    if not (result.has_layout and isinstance(axis, int) and all(map(is_plain, parts))):
        return None
    kinds = {(facts(part).dtype, len(facts(part).shape)) for part in parts}
    if kinds != {(result.dtype, len(result.shape))} or facts(parts[0]).storage == result.storage:
        return None
    axis %= len(result.shape)
    step = JoinPass(module_name(node), ("concatenation" if name in JOINS else "copy",), axis)
    return Match(step, [node], node, list(parts) if result.requires_grad else _rejoined(parts, axis), [node])


def _rejoined(parts: Sequence[Any], axis: int) -> list[Node]:
    """All the pieces of a split along this axis, in their order, are the tensor that was split."""
    joined: list[Node] = []
    for index, part in enumerate(parts):
        joined.append(part)
        whole, split = sliced_from(part), part.args[0] if part.args else None
        if whole and operation(split) in SPLITS and isinstance(last := part.args[1], int) and 0 < last <= index:
            pieces = joined[-last - 1 :]
            in_order = [each.args for each in pieces] == [(split, at) for at in range(last + 1)]
            lengths = [facts(each).shape[axis] for each in pieces]
            if in_order and facts(whole).fixed_sizes[axis] and sum(lengths) == facts(whole).shape[axis]:
                joined[-last - 1 :] = [whole]
    return joined


@dataclass(eq=False)
class _Buffer:
    order: Shape
    axis: int
    length: int
    hidden: bool  # from the user, who therefore cannot change what a backward pass has saved in it


class _Spot(NamedTuple):
    buffer: _Buffer
    start: int


def share_buffers(regions: Sequence[Sequence[Match]], effects: Effects) -> None:
    """Gives homes to the concatenations and their parts. The matches come in the order in which they run."""
    matches = [match for region in regions for match in region]
    sharing = _Sharing(matches, effects)
    for join in reversed(matches):  # so that the widest of a dense block comes first
        if isinstance(join.step, JoinPass):
            sharing.lay_out(join, join.step.axis)
    latest: dict[_Buffer, tuple[Node, int]] = {}
    filled: set[tuple[Node, _Spot]] = set()
    for match in (match for match in matches if match in sharing.homes):
        (buffer, start), result = sharing.homes[match], match.writes[0]
        if isinstance(match.step, JoinPass):
            parts = list(zip(match.reads, sharing.spots_of_parts(match, sharing.homes[match]), strict=True))
            match.step = replace(match.step, in_place=frozenset(at for at, each in enumerate(parts) if each in filled))
            filled.update(parts)
        match.neighbour, earlier = latest.get(buffer, (None, None))
        match.home = Home(buffer.order, buffer.axis, start, buffer.length, earlier)
        latest[buffer] = result, start
        filled.add((result, sharing.homes[match]))


class _Sharing:
    def __init__(self, matches: Sequence[Match], effects: Effects) -> None:
        self._effects, self._makers = effects, {match.writes[0]: match for match in matches}
        self._fused = {node for match in matches for node in match.nodes}
        self._saving_nothing = {node for match in matches if not match.trains for node in match.nodes}
        self._spots: dict[Node, list[_Spot]] = defaultdict(list)  # to which a tensor is written or copied
        self.homes: dict[Match, _Spot] = {}

    def lay_out(self, join: Match, axis: int) -> None:
        if not self._may_share(join, axis):
            return
        assert join.home
        if join not in self.homes:
            result = join.writes[0]
            own = _Spot(_Buffer(join.home.order, axis, facts(result).shape[axis], self._hidden(result, self._fused)), 0)
            self.homes[join] = next((spot for spot in self._spots[join.reads[0]] if self._lies_at(join, spot)), own)
        for part, spot in zip(join.reads, self.spots_of_parts(join, self.homes[join]), strict=True):
            self._spots[part].append(spot)
            if (maker := self._makers.get(part)) and maker not in self.homes and self._may_write(maker, spot):
                self.homes[maker] = spot

    def spots_of_parts(self, join: Match, spot: _Spot) -> list[_Spot]:
        lengths = [facts(part).shape[spot.buffer.axis] for part in join.reads[:-1]]
        return [_Spot(spot.buffer, start) for start in accumulate(lengths, initial=spot.start)]

    def _may_share(self, join: Match, axis: int) -> bool:
        tensors = (*join.reads, join.writes[0])
        return (not join.trains or self._hidden(join.writes[0], self._fused)) and all(
            facts(each).fixed_sizes[axis] and self._effects.unwritten(each) for each in tensors
        )

    def _lies_at(self, join: Match, spot: _Spot) -> bool:
        pairs = zip(join.reads, self.spots_of_parts(join, spot), strict=True)
        return all(each in self._spots[part] for part, each in pairs) and self._may_write(join, spot)

    def _may_write(self, maker: Match, spot: _Spot) -> bool:
        """Whether no one can tell where its result lies, and the kernels are as fast there."""
        (buffer, start), result, step = spot, facts(maker.writes[0]), maker.step
        dims = len(result.shape)
        hidden = self._hidden(maker.writes[0], self._fused if buffer.hidden else self._saving_nothing)
        if (maker.trains and not buffer.hidden) or not maker.writes_activations or not hidden:
            return False
        if isinstance(step, LayerStep) and step.lends_pool:
            return False
        if isinstance(step, JoinPass) and not (step.axis == buffer.axis and self._may_share(maker, step.axis)):
            return False
        if buffer.order == order_of(dims, dims - 2, False):
            return (
                isinstance(step, LayerStep)
                and buffer.axis == 1
                and len(maker.writes[0].users) == 1
                and not maker.reads[4]
            )
        lengths = (start, result.shape[1], buffer.length) if buffer.axis == 1 else ()
        aligned = not any(length * result.dtype.itemsize % VECTOR_BYTES for length in lengths)
        return buffer.order == order_of(dims, dims - 2, True) and buffer.axis <= 2 and aligned

    def _hidden(self, node: Node, readers: Collection[Node]) -> bool:
        """Whether only these read it, or boxes of it."""

        def agrees(user: Node) -> bool:
            views = sliced_from(user) or operation(user) in SPLITS
            return user in readers or asks_size(user) or bool(views and self._hidden(user, readers))

        return all(map(agrees, node.users)) and (not known(node) or self._effects.unwritten(node))

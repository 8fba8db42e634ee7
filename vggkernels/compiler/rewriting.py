"""From a captured graph to one that calls our kernels: lower, match, decide, group, choose layouts, emit.

The logger of this module prints the compiler's own graph after each stage, at the level DEBUG.
"""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from vggkernels.compiler import costs, narrowing, policy
from vggkernels.compiler.calls import module_name, operation
from vggkernels.compiler.channels_first import move_channels_first
from vggkernels.compiler.distance_patterns import match_distance
from vggkernels.compiler.effects import Effects, obstacle
from vggkernels.compiler.emitting import Wrap, emit
from vggkernels.compiler.grouping import group
from vggkernels.compiler.hoisting import hoist_vectors
from vggkernels.compiler.joins import match_join, share_buffers
from vggkernels.compiler.layer_patterns import LAYERS, match_layer
from vggkernels.compiler.layer_step import by_cudnn
from vggkernels.compiler.layouts import changed_families, choose_layouts
from vggkernels.compiler.matches import Match
from vggkernels.compiler.norm_patterns import match_norm, match_pointwise
from vggkernels.compiler.observer import Left
from vggkernels.compiler.resample_patterns import match_resampling
from vggkernels.compiler.siblings import find_siblings, merge_siblings
from vggkernels.ops.norm_pass import NormPass
from vggkernels.planner.machine import H100

# Each looks at the nodes that those before it have left.
PASS_PATTERNS = (match_norm, match_resampling, match_join, match_pointwise)

_log = logging.getLogger(__name__)


class Rewritten(NamedTuple):
    module: GraphModule
    left: list[Left]
    taken_flop: int
    cudnn_flop: int
    other_work: dict[str, float]  # as in `observer.Graph`


class _Decided(NamedTuple):
    graph: Graph
    effects: Effects
    matches: list[Match]
    reasons: dict[str, str]  # why each other layer has no match, by its name in the captured graph
    useless_twins: set[str]


def rewrite(module: GraphModule, wrap: Wrap, refusal: str | None = None, precision: str | None = None) -> Rewritten:
    """`module` is not changed. It is the result too if nothing is taken."""
    graph, effects, matches, reasons, useless = _decide(module, refusal, ())
    if useless:  # PyTorch runs those faster as they were written
        graph, effects, matches, later, _ = _decide(module, refusal, useless)
        reasons = later | {name: why for name, why in reasons.items() if name in useless}

    left = [
        Left(module_name(node), reasons[node.name], costs.flop(node))
        for node in _layers(module.graph)
        if node.name in reasons
    ]
    for child in (child for child in module.children() if isinstance(child, GraphModule)):
        left += [Left(node.name, "it is inside a checkpoint, a branch or a Function") for node in _layers(child.graph)]
    fused = {node for match in matches for node in match.nodes}
    flop = Counter[bool]()
    for match in matches:
        flop[by_cudnn(match.step)] += sum(map(costs.flop, match.nodes))
    summary = left, flop[False], flop[True], _other_work(graph, fused)
    if not matches:
        return Rewritten(module, *summary)
    regions = group(matches, effects)
    changed = changed_families(graph, matches, effects)
    choose_layouts(graph, matches, changed)
    narrowed = narrowing.choose(graph, regions, changed, precision)
    share_buffers(regions, effects)
    _show("laid out", graph, matches)
    families = find_siblings(graph, effects, fused)
    shifts = {match.reads[1] for match in matches if isinstance(match.step, NormPass)}
    shifts = {node for node in shifts if node and len(node.users) == 1}
    emit(graph, regions, effects, wrap, narrowed)
    for family in families:
        merge_siblings(graph, family, shifts)
    graph.lint()
    _show("emitted", graph, ())
    if precision and any(match.trains for match in matches):
        warnings.warn(
            f"precision={precision!r} is for inference, and has no effect where gradients are needed", stacklevel=1
        )
    return Rewritten(GraphModule(module, graph), *summary)


def _decide(module: GraphModule, refusal: str | None, spared: Collection[str]) -> _Decided:
    """The `spared` nodes keep their channels last."""
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    names = {copy: node.name for node, copy in copies.items()}
    why, effects = refusal or obstacle(graph), Effects(graph)
    if why:
        return _Decided(graph, effects, [], {names[node]: why for node in _layers(graph)}, set())
    twins = move_channels_first(graph, effects, {copy for copy, name in names.items() if name in spared})
    names |= {twin: names[node] for twin, node in twins.items()}
    hoist_vectors(graph, Effects(graph) if twins else effects)
    effects = Effects(graph)
    _show("lowered", graph, ())

    matches, reasons = _match(graph, effects, {})
    if declined := policy.declined_parts(graph, matches, effects):
        matches, reasons = _match(graph, effects, declined)
    _show("matched", graph, matches)
    objections = policy.objections(graph, matches, effects)
    reasons |= {match.nodes[0]: why for match, why in objections.items() if operation(match.nodes[0]) in LAYERS}
    matches = [match for match in matches if match not in objections]
    useless = twins.keys() - {node for match in matches for node in match.nodes}
    return _Decided(
        graph, effects, matches, {names[node]: why for node, why in reasons.items()}, {names[twin] for twin in useless}
    )


def _show(stage: str, graph: Graph, matches: Iterable[Match]) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        steps = {node: match for match in matches for node in match.nodes}
        shown = (node for node in graph.nodes if node not in steps or steps[node].anchor is node)
        _log.debug("%s:\n%s", stage, "\n".join(str(steps.get(node) or node.format_node()) for node in shown))


def _layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if operation(node) in LAYERS]


def _other_work(graph: Graph, fused: Collection[Node]) -> dict[str, float]:
    work: Counter[str] = Counter()
    for node in graph.nodes:
        if node not in fused and operation(node):
            work[operation(node)] += round(costs.pytorchs(node, H100))
    return dict(+work)


def _match(graph: Graph, effects: Effects, declined: Mapping[Node, set[str]]) -> tuple[list[Match], dict[Node, str]]:
    """The matches, and why each other layer has none. Some layers have `declined` parts."""
    matches: list[Match] = []
    taken: set[Node] = set()
    reasons: dict[Node, str] = {}

    def take(match: Match) -> None:
        matches.append(match)
        taken.update(match.nodes)

    # From the end, so that the later of two layers gets the addition that joins them.
    for node in reversed(_layers(graph)):
        found = match_distance(node, effects, taken) or match_layer(node, effects, taken, declined.get(node, ()))
        if isinstance(found, str):
            reasons[node] = found
        else:
            take(found)
    features = {node for match in matches for node in match.results}
    for node in graph.nodes:
        distance = None if operation(node) in LAYERS else match_distance(node, effects, taken)
        if distance and not features.isdisjoint(distance.reads):
            take(distance)
    for pattern in PASS_PATTERNS:
        for node in graph.nodes:
            if node not in taken and (match := pattern(node, effects, taken)):
                take(match)
    return matches, reasons

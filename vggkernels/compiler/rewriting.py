"""From a captured graph to one that calls our kernels: match, decide, group, choose layouts, emit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from vggkernels.compiler import costs, policy
from vggkernels.compiler.calls import module_name, operation
from vggkernels.compiler.distance_patterns import match_distance
from vggkernels.compiler.effects import Effects, obstacle
from vggkernels.compiler.emitting import Wrap, emit
from vggkernels.compiler.grouping import group
from vggkernels.compiler.layer_patterns import LAYERS, match_layer
from vggkernels.compiler.layouts import choose_layouts
from vggkernels.compiler.matches import Match
from vggkernels.compiler.norm_patterns import match_norm
from vggkernels.compiler.observer import Left
from vggkernels.planner.machine import H100


class Rewritten(NamedTuple):
    module: GraphModule
    left: list[Left]
    taken_flop: int
    other_work: dict[str, float]  # as in `observer.Graph`


def rewrite(module: GraphModule, wrap: Wrap, refusal: str | None = None) -> Rewritten:
    """`module` is not changed. It is the result too if nothing is taken."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    why = refusal or obstacle(graph)
    effects = Effects(graph)
    matches, reasons = ([], dict.fromkeys(_layers(graph), why)) if why else _match(graph, effects)
    if bare := policy.better_without_residual(graph, matches):
        matches, reasons = _match(graph, effects, bare)
    objections = policy.objections(graph, matches)
    reasons |= {match.nodes[0]: why for match, why in objections.items()}
    matches = [match for match in matches if match not in objections]

    left = [Left(module_name(node), reasons[node], costs.flop(node)) for node in _layers(graph) if node in reasons]
    for child in (child for child in module.children() if isinstance(child, GraphModule)):
        left += [Left(node.name, "it is inside a checkpoint, a branch or a Function") for node in _layers(child.graph)]
    fused = {node for match in matches for node in match.nodes}
    summary = left, sum(map(costs.flop, fused)), _other_work(graph, fused)
    if not matches:
        return Rewritten(module, *summary)
    regions = group(matches, effects)
    choose_layouts(graph, matches)
    emit(graph, regions, effects, wrap)
    graph.lint()
    return Rewritten(GraphModule(module, graph), *summary)


def _layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if operation(node) in LAYERS]


def _other_work(graph: Graph, fused: Collection[Node]) -> dict[str, float]:
    work: Counter[str] = Counter()
    for node in graph.nodes:
        if node not in fused and operation(node):
            work[operation(node)] += round(costs.pytorchs(node, H100))
    return dict(+work)


def _match(graph: Graph, effects: Effects, bare: Collection[Node] = ()) -> tuple[list[Match], dict[Node, str]]:
    """The matches, and why each other layer has none. The `bare` layers take no residual."""
    matches: list[Match] = []
    taken: set[Node] = set()
    reasons: dict[Node, str] = {}

    def take(match: Match) -> None:
        matches.append(match)
        taken.update(match.nodes)

    # From the end, so that the later of two layers gets the addition that joins them.
    for node in reversed(_layers(graph)):
        found = match_distance(node, effects, taken) or match_layer(node, effects, taken, node not in bare)
        if isinstance(found, str):
            reasons[node] = found
        else:
            take(found)
    for norm in filter(None, (match_norm(node, effects, taken) for node in graph.nodes)):
        take(norm)
    features = {node for match in matches for node in match.results}
    for node in graph.nodes:
        distance = None if operation(node) in LAYERS else match_distance(node, effects, taken)
        if distance and not features.isdisjoint(distance.reads):
            take(distance)
    return matches, reasons

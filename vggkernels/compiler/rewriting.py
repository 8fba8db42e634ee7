"""From a captured graph to one that calls our kernels: match, judge, group, choose layouts, emit."""

from __future__ import annotations

from torch.fx import Graph, GraphModule, Node

from vggkernels.compiler.calls import module_name, operation
from vggkernels.compiler.distance_patterns import match_distance
from vggkernels.compiler.effects import Effects, obstacle
from vggkernels.compiler.emitting import Wrap, emit
from vggkernels.compiler.grouping import group
from vggkernels.compiler.layer_patterns import LAYERS, match_layer
from vggkernels.compiler.layouts import choose_layouts
from vggkernels.compiler.matches import Match
from vggkernels.compiler.observer import Left
from vggkernels.compiler.policy import objection


def rewrite(module: GraphModule, wrap: Wrap, refusal: str | None = None) -> tuple[GraphModule, list[Left]]:
    """The new module, and the layers that stay with PyTorch. `module` is not changed."""
    nested = [child.graph for child in module.children() if isinstance(child, GraphModule)]
    inner = [left for graph in nested for left in _all_left(graph, "it is inside a checkpoint, a branch or a Function")]
    if why := refusal or obstacle(module.graph):
        return module, _all_left(module.graph, why) + inner
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    effects = Effects(graph)
    matches, left = _match(graph, effects)
    if not matches:
        return module, left + inner
    regions = group(matches, effects)
    choose_layouts(graph, matches)
    emit(graph, regions, effects, wrap)
    graph.lint()
    return GraphModule(module, graph), left + inner


def _all_left(graph: Graph, why: str) -> list[Left]:
    return [Left(module_name(node), why) for node in graph.nodes if operation(node) in LAYERS]


def _match(graph: Graph, effects: Effects) -> tuple[list[Match], list[Left]]:
    matches: list[Match] = []
    taken: set[Node] = set()
    left: list[Left] = []

    def take(match: Match) -> None:
        matches.append(match)
        taken.update(match.nodes)

    # From the end, so that the later of two layers gets the addition that joins them.
    for node in reversed(graph.nodes):
        if operation(node) in LAYERS:
            found = match_distance(node, effects, taken) or match_layer(node, effects, taken)
            if why := found if isinstance(found, str) else objection(found):
                left.append(Left(module_name(node), why))
            elif isinstance(found, Match):
                take(found)
    features = {node for match in matches for node in match.results}
    for node in graph.nodes:
        distance = None if operation(node) in LAYERS else match_distance(node, effects, taken)
        if distance and not features.isdisjoint(distance.reads):
            take(distance)
    return matches, left[::-1]

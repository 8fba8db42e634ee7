"""Which matches we expect to beat PyTorch. `costs` models both sides, or times their layers while tuning."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from vggkernels import runtime
from vggkernels.compiler import costs
from vggkernels.compiler.effects import Effects
from vggkernels.compiler.facts import facts
from vggkernels.compiler.layer_patterns import CACHED_FRAMES, RESIDUAL
from vggkernels.compiler.layer_step import LayerStep
from vggkernels.compiler.layouts import changed_families, writes_channels_last
from vggkernels.compiler.matches import Match
from vggkernels.ops import vendor
from vggkernels.ops.passes import Pass
from vggkernels.planner.machine import Machine

LARGE_ELEMENTS = 2**20
MARGIN = 0.25  # PyTorch is modelled at its best, and a cut in a region costs the host's time
UNSURE = 1.2  # our kernels are modelled with an H100's costs, so on other cards they must win by this factor

_taking_everything = os.environ.get("VGGKERNELS_TAKE_ALL") == "1"


@contextmanager
def taking_everything() -> Iterator[None]:
    """What VGGKERNELS_TAKE_ALL=1 does, for a block of a test: take every match, on the CPU too."""
    global _taking_everything
    before, _taking_everything = _taking_everything, True
    try:
        yield
    finally:
        _taking_everything = before


def takes_everything() -> bool:
    return _taking_everything


def machine_for(device: torch.device) -> Machine | None:
    """None unless it is a GPU that our kernels run on."""
    return runtime.machine_of(device) if device.type == "cuda" and not runtime.why_unusable(device) else None


def unfit(device: torch.device) -> str | None:
    """Why nothing on this device is taken."""
    if machine_for(device):
        return None
    return runtime.why_unusable(device) if device.type == "cuda" else "it runs on the CPU, where PyTorch is faster"


def declined_parts(graph: Graph, matches: Sequence[Match], effects: Effects) -> dict[Node, set[str]]:
    """Of each layer, the parts that are better left to a pass of their own."""
    changed, fused = changed_families(graph, matches, effects), {node for match in matches for node in match.nodes}

    def declines(match: Match, part: str) -> bool:
        result, channels_last = facts(match.nodes[0]), writes_channels_last(match, changed, fused)
        machine = None if _taking_everything else machine_for(result.device)
        if part == CACHED_FRAMES:  # they have no gradient rule
            return match.trains or bool(
                machine and (not machine.hopper or costs.joins_faster_apart(match, changed, channels_last, machine))
            )
        if result.has_layout and not channels_last:
            return math.prod(result.shape) >= LARGE_ELEMENTS
        return bool(
            result.has_layout and machine and machine.hopper and costs.adds_faster_apart(match, changed, machine)
        )

    declined: dict[Node, set[str]] = {}
    for match in (match for match in matches if isinstance(match.step, LayerStep)):
        for part in {RESIDUAL, CACHED_FRAMES}.intersection(match.step.parts):
            if declines(match, part):
                declined.setdefault(match.nodes[0], set()).add(part)
    return declined


def objections(graph: Graph, matches: Sequence[Match], effects: Effects) -> dict[Match, str]:
    """The matches that stay with PyTorch, and why. Leaving one may change the layouts around it, so this repeats."""
    unfits = ((match, unfit(facts(match.nodes[0]).device)) for match in matches)
    found = {match: why for match, why in unfits if why and not _taking_everything}
    while True:
        kept = [match for match in matches if match not in found]
        changed = changed_families(graph, kept, effects)
        if odd := [match for match in kept if _has_odd_strides(match, changed)]:
            found |= dict.fromkeys(odd, "PyTorch gives its output unusual strides")
            continue
        if _taking_everything:
            return found
        fused = {node for match in kept for node in match.nodes}
        racing = runtime.with_progress([match for match in kept if match.writes_activations])
        races = {match: _race(match, changed, fused) for match in racing}
        made = {node for match in kept for node in match.results}
        between = {match for match in races if match.reads[0] in made and not fused.isdisjoint(match.writes[0].users)}
        losers = {
            match: why for match, race in races.items() if (why := _lost_alone(match, race, changed, match in between))
        }
        if not losers:
            return found | _lost_together(kept, races, changed)
        found |= losers


def _has_odd_strides(match: Match, changed: Mapping[Node, set[Node]]) -> bool:
    return isinstance(match.step, Pass) and match.writes[0] not in changed and not facts(match.writes[0]).order


def _race(match: Match, changed: Mapping[Node, set[Node]], fused: set[Node]) -> costs.Race:
    """On other cards than Hopper, it also gives a convolution to whichever is faster, cuDNN's kernel or ours.

    cuDNN's is no faster than the host can call it, but ours must still beat PyTorch's own steps.
    """
    machine = machine_for(facts(match.nodes[0]).device)
    assert machine
    channels_last = writes_channels_last(match, changed, fused)
    if not isinstance(step := match.step, LayerStep):
        return costs.race_of_pass(match, changed, channels_last, machine)
    race = costs.race(match, changed, channels_last, machine)
    if machine.hopper or not step.layer.rank or facts(match.nodes[0]).dtype is torch.float64:
        return race
    calling = min(costs.cudnn_host_ns(match), race.theirs)
    theirs = max(race.with_cudnn, calling) < race.ours * (1 if runtime.is_tuning() else UNSURE)
    match.step = replace(step, layer=step.layer._replace(plan=vendor.PLAN if theirs else None))
    return race._replace(ours=race.with_cudnn) if theirs else race


def _lost_alone(match: Match, race: costs.Race, changed: Mapping[Node, set[Node]], between: bool) -> str | None:
    """A step `between` two of ours stays, unless it loses by more than two transposes would cost, or by a margin."""
    if race.ours == math.inf:
        return "only the slow direct kernel takes it, or one of its gradients"
    inside = match.reads[0] in changed and match.writes[0] in changed
    allowance = max(inside * race.transposes, between * MARGIN * race.theirs)
    return None if race.ours <= race.theirs + allowance else _modelled("it", race.ours, race.theirs)


def _lost_together(
    matches: Sequence[Match], races: Mapping[Match, costs.Race], changed: Mapping[Node, set[Node]]
) -> dict[Match, str]:
    """Layers that hand each other tensors must win as a whole, with the host's time counted."""
    made = {node for match in matches for node in match.results}
    folds, lost = sum(bool(match.terms) for match in matches), dict[Match, str]()
    for cluster in _clusters(matches, changed):
        layers = [match for match in cluster if match in races]
        ours, theirs = (sum(getattr(races[match], side) for match in layers) for side in ("ours", "theirs"))
        our_host = sum(costs.our_host_ns(match, made.isdisjoint(match.operands), folds) for match in layers)
        their_host = sum(map(costs.their_host_ns, layers))
        if ours >= theirs:
            lost |= dict.fromkeys(layers, _modelled("its region", ours, theirs))
        elif our_host > max(theirs, their_host):
            lost |= dict.fromkeys(layers, "it is so small that launching it from here would take longer")
    return lost


def _clusters(matches: Sequence[Match], changed: Mapping[Node, set[Node]]) -> list[list[Match]]:
    """Matches belong together if one reads what another writes, directly or through a changed family."""
    made = {node for match in matches for node in match.results}
    clusters: list[tuple[set[int], list[Match]]] = []
    for match in matches:
        tensors = (node for node in (*match.operands, *match.results) if node in made or node in changed)
        links, members = {id(changed.get(node, node)) for node in tensors}, [match]
        for other in [cluster for cluster in clusters if not links.isdisjoint(cluster[0])]:
            clusters.remove(other)
            links, members = links | other[0], other[1] + members
        clusters.append((links, members))
    return [members for _, members in clusters]


def _modelled(subject: str, ours: float, theirs: float) -> str:
    source = "estimated from timings" if runtime.is_tuning() else "modelled"
    return f"{subject} is {source} at {ours / 1e3:.1f} µs, and PyTorch at {theirs / 1e3:.1f} µs"

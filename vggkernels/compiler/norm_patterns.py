"""Find a GroupNorm or an InstanceNorm that needs no gradient, and the activation that follows it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch.fx import Node

from vggkernels.compiler.calls import arguments, is_number, module_name, operation, sole_user
from vggkernels.compiler.effects import Effects, instance_norm_arguments
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.layer_patterns import LAYERS, activation_of
from vggkernels.compiler.matches import Match
from vggkernels.ops.activations import ACTIVATIONS
from vggkernels.ops.norm import NormStep
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.runtime.operands import DTYPES

_WORDS = {"group_norm": "GroupNorm", "instance_norm": "InstanceNorm"}


def match_norm(node: Node, effects: Effects, taken: Collection[Node]) -> Match | None:
    given = _norm_arguments(node)
    if not given or not _kernel_takes(node, given):
        return None
    groups = given.get("num_groups", facts(node).shape[1])
    step = NormStep(module_name(node), (_WORDS[operation(node)],), groups, float(given["eps"]))
    match = Match(step, [node], node, [given["input"], given["weight"], given["bias"]], [node])
    if (user := sole_user(node)) and user not in taken and effects.pure(user):
        name, options = activation_of(user)
        slope, span = options.get("negative_slope", 0), (effects.position[node], effects.position[user])
        alike = (facts(user).dtype, facts(user).strides) == (facts(node).dtype, facts(node).strides)
        if name and name != "prelu" and is_number(slope) and alike and effects.quiet(*span, [node], [user]):
            parts = (*step.parts, ACTIVATIONS[name].words)
            match.step = replace(step, parts=parts, activation=name, slope=float(slope))
            match.nodes, match.writes = [node, user], [user]
    return match if _may_keep_dtype(match) else None


def _norm_arguments(node: Node) -> dict[str, Any] | None:
    if operation(node) == "group_norm":
        return arguments(node, "input", "num_groups", weight=None, bias=None, eps=1e-5, cudnn_enabled=True)
    return instance_norm_arguments(node)


def _kernel_takes(node: Node, given: dict[str, Any]) -> bool:
    if not (known(node) and all(map(known, node.all_input_nodes)) and is_number(given["eps"])):
        return False
    x, result = facts(given["input"]), facts(node)
    vectors_fit = all(facts(each).shape == x.shape[1:2] for each in (given["weight"], given["bias"]) if each)
    plain = x.dtype in DTYPES and x.sure_dtype and x.device.type in ("cpu", "cuda") and not result.requires_grad
    shaped = x.has_layout and all(x.shape) and x.fixed_channels and x.shape[1] * x.dtype.itemsize % VECTOR_BYTES == 0
    dense = result.is_dense(False) or result.is_dense(True)
    return plain and shaped and dense and vectors_fit and isinstance(given.get("num_groups", 1), int)


def _may_keep_dtype(match: Match) -> bool:
    """The kernel writes its input's dtype. That may replace autocast's float32 if layers would cast it back."""
    dtype, result = facts(match.reads[0]).dtype, match.writes[0]
    layers = [user for user in result.users if operation(user) in LAYERS]
    if any(not known(layer) or facts(layer).dtype != dtype for layer in layers):
        return False
    return facts(result).dtype == dtype or len(layers) == len(result.users)

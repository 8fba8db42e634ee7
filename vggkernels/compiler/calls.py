"""Read a node as a call of a named PyTorch operation, however it was spelled."""

from __future__ import annotations

import inspect
import operator
import re
from typing import Any

import torch
from torch.fx import Graph, Node

from vggkernels.compiler.facts import facts, known

_NAME = "vggkernels_name"
_LIBRARIES = {
    *("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins", "math"),
    "vggkernels.compiler.over_channels",
    *(each.__module__ for each in (torch.nn.functional.linear, torch.linalg.norm, torch.fft.fft, torch.special.erf)),
}
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_AUGMENTED = {getattr(operator, f"i{name}"): name for name in (*_ARITHMETIC, "lshift", "rshift")}


def operation(node: Any) -> str:
    """The out-of-place name, or "" for what is not a call into PyTorch's own library."""
    spelled = _spelling(node)
    if spelled and node.target in _AUGMENTED:
        spelled = _AUGMENTED[node.target]
    return {"truediv": "div"}.get(spelled, spelled.strip("_"))


def in_place(node: Node) -> bool:
    spelled = _spelling(node)
    if node.target in _AUGMENTED or spelled in ("setitem", "__setitem__"):
        return True
    if spelled.endswith("__"):
        return spelled[2:-2] in {function.__name__ for function in _AUGMENTED}
    if spelled.endswith("_"):
        return True
    if spelled and inspect.isfunction(node.target) and "inplace" in node.target.__code__.co_varnames:
        return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))
    return False


def arguments(node: Node, *required: str, **optional: Any) -> dict[str, Any] | None:
    """The call's arguments by name, with lists as tuples; None if it has others."""
    names = [*required, *optional]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    if len(node.args) > len(names) or not set(required) <= given.keys() <= set(names):
        return None
    return {name: tuple(value) if isinstance(value, list) else value for name, value in (optional | given).items()}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def other_operand(node: Node, name: str, operand: Any) -> Any:
    """What `node` joins with `operand` by the commutative operation `name`; None if it is another call."""
    if operation(node) != name or len(node.args) != 2 or node.kwargs or operand not in node.args:
        return None
    return node.args[node.args[0] is operand]


def cast_source(node: Any) -> Node | None:
    """The tensor whose dtype the node changes, or leaves, if it does nothing else."""
    if operation(node) not in _CASTS or "memory_format" in node.kwargs or not (known(node) and known(node.args[0])):
        return None
    source: Node = node.args[0]
    floating = facts(source).dtype.is_floating_point and facts(node).dtype.is_floating_point
    return source if floating and facts(source).device == facts(node).device else None


def sole_user(node: Node) -> Node | None:
    """Unless it gives no tensor."""
    return next(filter(known, node.users), None) if len(node.users) == 1 else None


def name_nodes(graph: Graph, prefix: str) -> None:
    """Note each node's module, such as features.3. `prefix` is the name of the graph's own module."""
    for node in graph.nodes:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        words = re.findall(r"\w+", paths[-1].partition("]")[2]) if paths else []
        own = (word for word in words if word not in ("__self__", "__dict__", "_modules"))
        node.meta[_NAME] = ".".join(filter(None, (prefix, *own))) or node.name


def module_name(node: Node) -> str:
    return str(node.meta.get(_NAME, node.name))


def _spelling(node: Any) -> str:
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        return str(node.target)
    if node.op == "call_function" and getattr(node.target, "__module__", None) in _LIBRARIES:
        return str(getattr(node.target, "__name__", ""))
    return ""

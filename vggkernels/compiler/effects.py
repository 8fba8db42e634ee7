"""The side effects in a graph, which say how far a computation may be moved and which tensors the user can see."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from vggkernels import _torch
from vggkernels.compiler.calls import arguments, cast_source, in_place, operation, sole_user
from vggkernels.compiler.facts import facts, known, revise
from vggkernels.ops.activations import ACTIVATIONS

_FUSABLE_IN_PLACE = {"add", "sub", "mul", "div", *(call for row in ACTIVATIONS.values() for call in row.calls)}
_RESAMPLES_IN_FLOATS = {"interpolate", "pad", "max_pool2d", "avg_pool2d", "pixel_shuffle"}
_WATCH_GRADIENT = {"register_hook", "retain_grad"}
# After these, the facts of earlier nodes describe what the tensor became.
_RESHAPE_IN_PLACE = {"unsqueeze", "squeeze", "transpose", "swapaxes", "swapdims", "t", "resize", "resize_as", "set"}
_RETYPE_IN_PLACE = {"as_strided", "requires_grad", "detach"}
_RANDOM = re.compile("rand|dropout|bernoulli|normal$|uniform|multinomial|poisson|exponential|gumbel|rrelu")
_SETS_MODE = re.compile("_(set_grad_enabled|(enter|exit)_(autocast|inference_mode))")
_DIFFERENTIATING = (*_torch.TRANSFORM_MODULES, "torch.autograd.forward_ad")


def obstacle(graph: Graph) -> str | None:
    """What makes it unsafe to rewrite any part of the graph."""
    for node in graph.nodes:
        if operation(node) in _RESHAPE_IN_PLACE | _RETYPE_IN_PLACE and in_place(node):
            return f"the graph changes a tensor's shape or gradient in place, with {operation(node)}_"
        module = getattr(node.target, "__module__", None) or ""
        transform = module.startswith(_DIFFERENTIATING) and node.name.split("_apply")[0] != "autograd_function"
        if transform or module == "torch.autograd" or operation(node) == "backward":
            return "the graph takes derivatives or applies a function transform itself"
    return None


def is_random(node: Node) -> bool:
    return bool(_RANDOM.search(operation(node)))


def repeatable(graph: Graph) -> bool:
    """Whether running it changes none of its inputs and draws no random number."""
    for node in (node for node in graph.nodes if node.op.startswith("call")):
        if _SETS_MODE.fullmatch(getattr(node.target, "__name__", "")) or _is_idle_dropout(node):
            continue
        changes_input = any(facts(each).is_input for each in _changed_by(node) if known(each))
        if changes_input or is_random(node):
            return False
    return True


class Effects:
    """Making one simplifies the graph: layers that do nothing go, and later readers of a tensor that is changed in
    place read the changing node instead, so that this node may be treated as if it made a new tensor."""

    def __init__(self, graph: Graph) -> None:
        self.position = {node: -1 if node.op == "placeholder" else index for index, node in enumerate(graph.nodes)}
        self._barriers: list[int] = []
        self._writers: dict[int, list[Node]] = defaultdict(list)
        self._impure: set[Node] = set()
        self._sharers: dict[int, list[Node]] = defaultdict(list)
        for node in filter(known, graph.nodes):
            self._sharers[facts(node).storage].append(node)
        for node in list(graph.nodes):
            if _is_idle_dropout(node) or _returns_its_input(node):
                self._sharers[facts(node).storage].remove(node)
                _bypass(node)
            elif getattr(node.target, "__name__", "") == _torch.LOG_USAGE:
                graph.erase_node(node)
            elif node.op.startswith("call"):
                self._note(node)
        watchers = [node for node in graph.nodes if node.op == "output" or operation(node) in _WATCH_GRADIENT]
        self._seen = {facts(seen).storage for node in watchers for seen in node.all_input_nodes if known(seen)}
        for node in list(graph.nodes):
            if self._is_idle_copy(node):
                _bypass(node)
            elif cast_source(node):
                self._drop_round_trip(node)
        self._outputs = _outputs_reached(graph)

    def outputs(self, node: Node) -> frozenset[Node] | None:
        """The graph's outputs whose backward pass reaches this tensor; None if it has no gradient."""
        return self._outputs[node] if facts(node).requires_grad else None

    def pure(self, node: Node) -> bool:
        return node not in self._impure

    def watched(self, node: Node) -> bool:
        """Whether the user could ask for the gradient at this tensor, which must then count every path."""
        return facts(node).requires_grad and facts(node).storage in self._seen

    def overwritten(self, node: Node, after: Node, ignored: Collection[Node]) -> bool:
        """Whether a tensor that the graph makes is changed in place later on."""
        writers = () if facts(node).is_input else self._writers[facts(node).storage]
        return any(writer not in ignored and self.position[writer] > self.position[after] for writer in writers)

    def unwritten(self, node: Node) -> bool:
        """Whether nothing in the graph changes this tensor in place, once it is made."""
        return not self._writers[facts(node).storage]

    def is_private(self, node: Node) -> bool:
        """Whether the user can neither see nor change it."""
        return self.unwritten(node) and not facts(node).is_input and facts(node).storage not in self._seen

    def quiet(self, start: int, end: int, tensors: Iterable[Node], ignored: Collection[Node]) -> bool:
        """Whether PyTorch's modes and these tensors stay as they are between two positions."""
        writers = (writer for node in tensors for writer in self._writers[facts(node).storage] if writer not in ignored)
        return not any(start < at < end for at in (*self._barriers, *map(self.position.__getitem__, writers)))

    def _note(self, node: Node) -> None:
        name = operation(node)
        if not name or (node.meta.get("example_value", None) is None and not known(node) and not in_place(node)):
            self._barriers.append(self.position[node])
        for target in filter(known, () if own_statistics_arguments(node) else _changed_by(node)):
            self._writers[facts(target).storage].append(node)
            if not (name in _FUSABLE_IN_PLACE and in_place(node) and self._renew(target, node)):
                self._impure.add(node)

    def _renew(self, old: Node, new: Node) -> bool:
        """Give `new` a storage of its own, unless a view could see the change."""
        storage, now = facts(old).storage, self.position[new]
        sharers = self._sharers[storage]
        if facts(old).is_input or [node for node in sharers if self.position[node] < now] != [old]:
            return False
        old.replace_all_uses_with(new, lambda user: self.position[user] > now)
        for node in sharers[1:]:
            revise(node, facts(node)._replace(storage=-id(new)))
        self._sharers[storage] = [old]
        self._sharers[-id(new)] += sharers[1:]
        return True

    def _is_idle_copy(self, node: Node) -> bool:
        """A pool to the size that its input has, or a scaling by 1, where no one can tell the copy from its source."""
        pools = operation(node) == "adaptive_avg_pool2d"
        scales = operation(node) in ("mul", "div") and node.args[1:] == (1,) and not node.kwargs
        if not (pools or scales) or not (known(node) and node.args and known(node.args[0])):
            return False
        before, after = (facts(each) for each in (node.all_input_nodes[0], node))
        same = (before.shape, before.strides, before.dtype) == (after.shape, after.strides, after.dtype)
        unshared = not (self._writers[before.storage] or self._writers[after.storage] or after.storage in self._seen)
        hidden = not before.is_input and before.storage not in self._seen
        alike = before.requires_grad == after.requires_grad
        return (
            same and unshared and alike and (all(before.fixed_sizes[-2:] + after.fixed_sizes[-2:]) if pools else hidden)
        )

    def _drop_round_trip(self, back: Node) -> None:
        """Through float32, with nothing in between or with an operation that computes in float32 anyway."""
        inner = back.all_input_nodes[0]
        resamples = operation(inner) in _RESAMPLES_IN_FLOATS and sole_user(inner) is back
        wide: Any = inner.args[0] if resamples and inner.args else inner
        source, result = cast_source(wide), facts(back)
        if not source or facts(wide).dtype is not torch.float32 or facts(source).dtype != result.dtype:
            return
        unchanged = all(map(self.unwritten, (source, wide, inner))) and result.strides == facts(inner).strides
        if facts(source).requires_grad or not (result.sure_dtype and facts(source).sure_dtype and unchanged):
            return
        if resamples:
            inner.replace_input_with(wide, source)
            revise(inner, result)
            _bypass(back)
        elif self.unwritten(back) and result.storage not in self._seen and facts(source).strides == result.strides:
            _bypass(back, source)
        if not wide.users:
            wide.graph.erase_node(wide)


def _outputs_reached(graph: Graph) -> dict[Node, frozenset[Node]]:
    reached: dict[Node, frozenset[Node]] = {}
    for node in reversed(graph.nodes):
        users = node.users if not known(node) or facts(node).requires_grad else ()
        reached[node] = frozenset().union(*({node} if user.op == "output" else reached[user] for user in users))
    return reached


def _changed_by(node: Node) -> list[Node]:
    name = operation(node)
    if not name or "out" in node.kwargs or name.startswith("foreach"):
        return node.all_input_nodes
    if name in ("instance_norm", "batch_norm") and not (instance_norm_arguments(node) or batch_norm_arguments(node)):
        return node.all_input_nodes[1:]
    return node.all_input_nodes[:1] if in_place(node) else []


def batch_norm_arguments(node: Node, training: bool = False) -> dict[str, Any] | None:
    """Those of a BatchNorm that uses its running statistics, or in `training` the batch's."""
    required = ("input", "running_mean", "running_var")
    given = arguments(node, *required, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5)
    return given if operation(node) == "batch_norm" and given and given["training"] is training else None


def own_statistics_arguments(node: Node) -> dict[str, Any] | None:
    """Those of a BatchNorm in training whose running statistics nothing else reads, so that it may be moved."""
    given = batch_norm_arguments(node, training=True)
    running = [given[name] for name in ("running_mean", "running_var") if given[name]] if given else []
    return given if all(known(each) and each.op == "placeholder" and len(each.users) == 1 for each in running) else None


def instance_norm_arguments(node: Node) -> dict[str, Any] | None:
    """Those of an InstanceNorm that has no running statistics."""
    vectors = dict.fromkeys(("running_mean", "running_var", "weight", "bias"))
    given = arguments(node, "input", **vectors, use_input_stats=True, momentum=0.1, eps=1e-5)
    own = given and given["use_input_stats"] is True and given["running_mean"] is given["running_var"] is None
    return given if own and node.target is F.instance_norm else None


def _returns_its_input(node: Node) -> bool:
    """A cast that changes nothing, or a `contiguous` that copies nothing before operations that take any layout."""
    if source := cast_source(node):
        return facts(node) == facts(source) and facts(node).sure_dtype
    if operation(node) != "contiguous" or not (known(node) and known(node.args[0])):
        return False
    takers = all(operation(user).startswith(("conv", "interpolate", "group_norm")) for user in node.users)
    return takers and facts(node) == facts(node.all_input_nodes[0])


def _is_idle_dropout(node: Node) -> bool:
    if operation(node) not in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
        return False
    given = arguments(node, "input", p=0.5, training=True, inplace=False)
    return bool(given and known(given["input"]) and (given["training"] is False or given["p"] == 0))


def _bypass(node: Node, source: Node | None = None) -> None:
    node.replace_all_uses_with(source or node.all_input_nodes[0])
    node.graph.erase_node(node)

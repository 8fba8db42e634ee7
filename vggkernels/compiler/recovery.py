"""What happens when a capture or a graph fails. The user must see what eager PyTorch would have shown."""

from __future__ import annotations

import dis
import enum
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.fx import Graph

from vggkernels import _torch
from vggkernels.compiler.calls import operation
from vggkernels.compiler.effects import repeatable

# Their handlers guard no operation on a tensor. PyTorch's decorators read signatures.
_HARMLESS = (str(Path(torch.__file__).parent) + "/", inspect.__file__, enum.__file__)
_MATCHES_EXCEPTION = {"CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"}


class Redo(Exception):
    """The call has changed nothing, so the model's own Python can make it again. The message says why."""


def cause_of(error: Exception) -> str:
    """One line for an error of Dynamo's."""
    cause = getattr(error, "inner_exception", error)
    first_line = str(cause).strip().partition("\n")[0]
    return first_line if isinstance(cause, Redo) else f"Dynamo cannot capture it: {first_line:.200}"


def guarded(graph: Graph, run: Callable[..., Any], checkpointed: bool) -> Callable[..., Any]:
    """`run`, which on an error asks for the call to be made again if that is safe. Raises Redo for an unfit graph."""
    if any(node.op == "get_attr" and "example_value" not in node.meta for node in graph.nodes):
        raise Redo("it holds a checkpoint, a branch or an autograd.Function, which stay PyTorch's own")
    redoes = repeatable(graph) and not checkpointed
    if not redoes and any(map(_catches_exceptions, _torch.traced_code())):
        raise Redo("it catches exceptions, and a graph that fails could not undo what it has done")
    if not all(operation(node) for node in graph.nodes if node.op.startswith("call")):
        run = _modes_restored()(run)
    if not redoes:
        return run

    def attempt(*inputs: Any) -> Any:
        try:
            return run(*inputs)
        except Exception as error:
            why = f"its graph raised {type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
        raise Redo(why)

    return attempt


def _catches_exceptions(code: CodeType) -> bool:
    if code.co_filename.startswith(_HARMLESS):
        return False
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    bare_except = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    return bare_except or not _MATCHES_EXCEPTION.isdisjoint(names)


@contextmanager
def _modes_restored() -> Iterator[None]:
    """A graph enters and leaves `no_grad` and autocast by plain calls, so an error would leave them entered."""
    grad, depth = torch.is_grad_enabled(), _autocast_depth()
    casts = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(grad)
        for kind, enabled, dtype in casts:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        while _autocast_depth() > depth:
            if not torch.autocast_decrement_nesting():
                torch.clear_autocast_cache()
        raise


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()

"""The `torch.compile` backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from vggkernels import _torch
from vggkernels.compiler import facts, observer, policy
from vggkernels.compiler.rewriting import rewrite
from vggkernels.runtime.precision import allows_tf32

NAME = "vggkernels"
_PLAIN = (torch.Tensor, torch.nn.Parameter, _torch.FakeTensor)


def backend(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options={"inductor": True}` has Inductor compile what is left of the graph."""
    if unknown := set(options or ()) - {"inductor"}:
        raise ValueError(f"the {NAME} backend's only option is 'inductor', but it was given {min(unknown)!r}")
    inductor = bool(options and options["inductor"])
    facts.record(module.graph)
    plain = all(type(each) in _PLAIN for each in example_inputs if isinstance(each, torch.Tensor))
    refusal = None if plain else "an input is a subclass of Tensor"
    versions: dict[tuple[bool, ...], tuple[Callable[..., Any], list[observer.Left]]] = {}

    def run(*inputs: Any) -> Any:
        if _torch.transformed():
            return module.forward(*inputs)
        # Dynamo has no guard on these, and they decide which layers we expect to win.
        modes = (allows_tf32(2), allows_tf32(0), policy.takes_everything())
        if modes not in versions:
            rewritten, left = rewrite(module, _out_of_sight if inductor else _as_function, refusal)
            versions[modes] = torch.compile(rewritten) if inductor else rewritten.forward, left
        forward, left = versions[modes]
        if notify := observer.current():
            for layer in left:
                notify(layer)
        return forward(*inputs)

    return run


def _as_function(launch: Callable[..., Any]) -> Callable[..., Any]:
    """A graph can call a function, but not a bound method."""

    def kernels(*inputs: Any) -> Any:
        return launch(*inputs)

    return kernels


def _out_of_sight(launch: Callable[..., Any]) -> Callable[..., Any]:
    """The second capture breaks its graph here, so Inductor gets the pieces between our regions."""
    hidden: Callable[..., Any] = torch.compiler.disable(_as_function(launch))
    return hidden


def register() -> None:
    """An installed package is found by its entry point. This is for one that is only on the path."""
    if NAME not in torch.compiler.list_backends(()):
        _torch.register_backend(backend, NAME)

"""A captured graph as a function that runs on our kernels, and the `torch.compile` backend that makes one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from vggkernels import _torch, runtime
from vggkernels.compiler import facts, observer, policy
from vggkernels.compiler.calls import name_nodes
from vggkernels.compiler.narrowing import FP8
from vggkernels.compiler.rewriting import Rewritten, rewrite
from vggkernels.runtime.precision import allows_tf32

NAME = "vggkernels"
_PLAIN = (torch.Tensor, torch.nn.Parameter, _torch.FakeTensor)


class Options(NamedTuple):
    """The keywords of `vk.accelerate`."""

    inductor: bool = False
    tune: bool = False
    precision: str | None = None

    def checked(self) -> Options:
        for name in ("inductor", "tune"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.precision not in (None, FP8):
            raise ValueError(f"precision must be None or {FP8!r}, but is {self.precision!r}")
        return self


def backend(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are those of `vk.accelerate`."""
    if unknown := set(options or ()).difference(Options._fields):
        known = "'inductor', 'tune' and 'precision'"
        raise ValueError(f"the {NAME} backend's options are {known}, but it was given {min(unknown)!r}")
    lowered = Lowered(module, example_inputs, Options(**options or {}).checked())
    return lambda *inputs: module.forward(*inputs) if _torch.transformed() else lowered.run(*inputs)


class Lowered:
    """`name` is that of the graph's module within its model."""

    def __init__(self, module: GraphModule, examples: Sequence[Any], options: Options, name: str = "") -> None:
        gpus = {each.device for each in examples if isinstance(each, torch.Tensor) and each.is_cuda}
        for why in filter(None, map(runtime.why_unusable, gpus)):
            warnings.warn(why, stacklevel=1)
        facts.record(module.graph)
        name_nodes(module.graph, name)
        plain = all(type(each) in _PLAIN for each in examples if isinstance(each, torch.Tensor))
        self._module, self._name, (self._inductor, self._tune, self._precision) = module, name, options
        self._refusal = None if plain else "an input is a subclass of Tensor"
        self._versions: dict[Hashable, tuple[Callable[..., Any], Rewritten]] = {}
        self._has_floats = any(
            facts.facts(node).dtype is torch.float32 for node in filter(facts.known, module.graph.nodes)
        )
        self.traced = set(_torch.traced_code() or ())
        self.works, self.why = False, ""  # whether the latest call differed from eager PyTorch's, and if not, why

    def run(self, *inputs: Any) -> Any:
        # Dynamo has no guard on these, and they decide which layers we expect to win.
        modes = self._has_floats and (allows_tf32(2), allows_tf32(0)), policy.takes_everything()
        if modes not in self._versions:
            with runtime.tuning_if(self._tune):
                wrap = _out_of_sight if self._inductor else _as_function
                rewritten = rewrite(self._module, wrap, self._refusal, self._precision)
            forward = torch.compile(rewritten.module) if self._inductor else rewritten.module.forward
            self._versions[modes] = forward, rewritten
            self.why = rewritten.left[0].why if rewritten.left else ""
        forward, rewritten = self._versions[modes]
        self.works = self._inductor or rewritten.module is not self._module
        if notify := observer.current():
            notify(observer.Graph(self._name, rewritten.taken_flop, rewritten.cudnn_flop, rewritten.other_work))
            for left in rewritten.left:
                notify(left)
        return forward(*inputs)


def _as_function(launch: Callable[..., Any]) -> Callable[..., Any]:
    """A graph can call a function, but not a bound method."""

    def kernels(*inputs: Any) -> Any:
        return launch(*inputs)

    return kernels


def _out_of_sight(launch: Callable[..., Any]) -> Callable[..., Any]:
    """The second capture breaks its graph here, so Inductor gets the pieces between our regions."""
    hidden: Callable[..., Any] = torch.compiler.disable(_as_function(launch))
    return hidden

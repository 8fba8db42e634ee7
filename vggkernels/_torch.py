"""Every private name of PyTorch that the package uses, each with the reason why no public one will do.

A name that a new PyTorch has dropped fails when it is used, and tests/test_torch_names.py says which it is.
"""

from __future__ import annotations

import functools
import gc
import operator
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

NAMES: list[str] = []


def _on_use(name: str) -> Callable[..., Any]:
    """For a function whose module is slow to import."""
    NAMES.append(name)
    return lambda *arguments, **keywords: pkgutil.resolve_name(name)(*arguments, **keywords)


def _private(name: str) -> Any:
    """The object itself, so that a call costs no more than PyTorch's own."""
    late = _on_use(name)
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return late


def _attribute(name: str) -> str:
    """For a name that is read or set on some object, or met in a graph."""
    NAMES.append(name)
    return name.replace(":", ".").rpartition(".")[2]


# The public ways add microseconds to a call that takes about ten.
is_tracing = _private("torch._C:_is_tracing")  # torch.jit.is_tracing
any_autocast = _private("torch._C:_is_any_autocast_enabled")  # torch.is_autocast_enabled, for each kind of device
any_requires_grad = _private("torch._C:_any_requires_grad")
cudnn_enabled = _private("torch._C:_get_cudnn_enabled")  # torch.backends.cudnn.enabled
fp32_precision = _private("torch._C:_get_fp32_precision_getter")  # torch.backends.cudnn.conv.fp32_precision
deterministic = _private("torch._C:_get_deterministic_algorithms")  # torch.are_deterministic_algorithms_enabled
current_gpu = _private("torch._C:_cuda_getDevice")  # torch.cuda.current_device
current_stream = _private("torch._C:_cuda_getCurrentRawStream")  # torch.cuda.current_stream
empty_on_host: Callable[..., torch.Tensor] = _private("torch._C:_dynamo.guards._empty_strided_cpu")
empty_on_current_gpu: Callable[..., torch.Tensor] = _private("torch._C:_dynamo.guards._empty_strided_cuda")

# `as_strided` gives a view that autograd tracks, and that a user could then not change in place.
alias: Callable[..., torch.Tensor] = _private("torch._C:_dynamo.guards._reinterpret_tensor")

# Nothing public says whether a dispatch mode, torch.func or forward-mode differentiation is at work.
dispatch_modes = _private("torch._C:_len_torch_dispatch_stack")
functorch_active = _private("torch._C:_are_functorch_transforms_active")
dual_level = functools.partial(
    getattr, torch.autograd.forward_ad, _attribute("torch.autograd.forward_ad:_current_level")
)

# Nothing public says whether a tensor has memory behind it, or which tensors share theirs if they are fake.
has_storage = _private("torch._C:_has_storage")
is_zero_tensor = _private("torch:Tensor._is_zerotensor")
FakeTensor = _private("torch._subclasses:FakeTensor")
storage_identity = operator.attrgetter(_attribute("torch:UntypedStorage._cdata"))

# `ctx.needs_input_grad` does not say which gradients `torch.autograd.grad` asks for.
will_run_node = _private("torch._C:_will_engine_execute_node")
in_plain_backward = _private("torch.autograd:_is_checkpoint_valid")

# A tensor's version can be raised in public, but neither read nor put back.
version_of = operator.attrgetter(_attribute("torch:Tensor._version"))
set_versions = _private("torch._C:_autograd._unsafe_set_version_counter")

# These have no public counterpart.
without_torch_functions = _private("torch._C:DisableTorchFunction")
without_subclass_functions = _private("torch._C:DisableTorchFunctionSubclass")
spin = _private("torch.cuda:_sleep")  # keeps the stream busy for so many cycles
add_to_each = _private("torch:_foreach_add_")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
linear_relu: Callable[..., torch.Tensor] = _private("torch:_addmm_activation")  # cuBLAS's fused call
scaled_product: Callable[..., torch.Tensor] = _private("torch:_scaled_mm")  # cuBLAS's in FP8
saved_tensors_hooks = _private("torch._C:_autograd._top_saved_tensors_default_hooks")  # as checkpointing sets them
current_backward = _private("torch._C:_current_graph_task_id")  # -1 outside a backward pass
any_global_hook = _private("torch.nn.modules.module:_has_any_global_hook")
is_fx_tracing = _private("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
raw_saved_tensors = operator.attrgetter(_attribute("torch._C:_FunctionBase._raw_saved_tensors"))
call_with_hooks = operator.attrgetter(_attribute("torch.nn:Module._call_impl"))
CALL = _attribute("torch.nn:Module._compiled_call_impl")  # where `Module.compile` puts what a call runs
REPLICATE = _attribute("torch.nn:Module._replicate_for_data_parallel")  # how DataParallel copies a module

calling_frame = sys._getframe  # `Module.__call__` does not say which module it calls for

# Dynamo takes a second to import, and has no public way to register a backend or to change its settings.
register_backend = _on_use("torch._dynamo:register_backend")
_patch_settings = _on_use("torch._dynamo:config.patch")
_TRACE_CLASSES = "enable_trace_load_build_class"
_patch_shapes = _on_use("torch.fx.experimental._config:patch")
skip_code = _on_use("torch._dynamo.eval_frame:skip_code")
traced_code = _on_use("torch._guards:TracingContext.get_traced_code")
dynamo_callback = _private("torch._C:_dynamo.eval_frame.get_eval_frame_callback")  # None unless Dynamo is watching
_set_dynamo_callback = _private("torch._C:_dynamo.eval_frame.set_eval_frame")
_disable_dynamo = _on_use("torch._compile:_disable_dynamo")
_divide = _private("torch._meta_registrations:div_rtn")

# A captured graph calls these, and names them in no other way.
ENTER_AUTOCAST = _attribute("torch.amp.autocast_mode:_enter_autocast")
LOG_USAGE = _attribute("torch._C:_log_api_usage_once")
TRANSFORM_MODULES = ("torch._functorch", "torch._C._functorch")
NAMES += TRANSFORM_MODULES


def transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return bool(dual_level() >= 0 or functorch_active())


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` returned it. Its class is private."""
    return hasattr(module, "_orig_mod")


def bare_apply(function: Any) -> Any:
    """An autograd function's `apply`, without the microseconds of work that it does for torch.func."""
    return super(torch.autograd.Function, function).apply


def without_dynamo(function: Callable[..., Any]) -> Any:
    """`torch.compiler.disable`, which would import Dynamo at once."""
    try:
        return _disable_dynamo(function)
    except (AttributeError, ImportError):
        return lambda *arguments: _disable_dynamo(function)(*arguments)


def run_captured(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a capture of `function` whose guards hold, or else its Python. A compiled function's wrapper takes longer."""
    before = _set_dynamo_callback(False)
    try:
        return function(*arguments)
    finally:
        _set_dynamo_callback(before)


_capturing = threading.RLock()  # the settings are global, so threads must put them back in order


def traces_classes() -> bool:
    """Whether Dynamo can follow a `class` statement inside a function. That of PyTorch 2.11 cannot."""
    return hasattr(pkgutil.resolve_name("torch._dynamo:config"), _TRACE_CLASSES)


@contextmanager
def capture_settings(**settings: Any) -> Iterator[None]:
    """These settings of Dynamo, and sizes with as few guards as can be."""
    if traces_classes():
        settings[_TRACE_CLASSES] = True
    shapes = pkgutil.resolve_name("torch._meta_registrations")
    with _capturing, _patch_settings(**settings), _patch_shapes(use_duck_shape=False):
        # PyTorch 2.11 sizes a pool's output with a guard on each side's parity. Both divisions give the same values.
        vars(shapes)["div_rtn"] = operator.floordiv
        collecting = gc.isenabled()
        gc.disable()  # the collector would take a third of the time, and Dynamo runs it at the end
        try:
            yield
        finally:
            vars(shapes)["div_rtn"] = _divide
            if collecting:
                gc.enable()


def call_hooked(module: Any, inputs: Any, keywords: Any) -> Any:
    """What a module's call does, in a form that Dynamo can trace."""
    return module._call_impl(*inputs, **keywords)

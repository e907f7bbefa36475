"""What this thread's PyTorch is in the middle of: autograd, autocast, modes and the compiler."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .version import find

P = ParamSpec("P")
R = TypeVar("R")

_KeySet, _exclude = find("_C.DispatchKeySet"), find("_C._ExcludeDispatchKeyGuard")
_AUTOGRAD, _VIEWS, _PYTHON, _AUTOCAST_CPU, _AUTOCAST_CUDA = (
    find(f"_C.DispatchKey.{name}")
    for name in (
        "AutogradFunctionality",
        "ADInplaceOrView",
        "Python",
        "AutocastCPU",
        "AutocastCUDA",
    )
)
_OTHER, _NESTED = (find(f"_C.DispatchKey.Autograd{name}") for name in ("Other", "NestedTensor"))
_TRACERS = [find(f"_C._TorchDispatchModeKey.{name}") for name in ("FAKE", "PROXY", "FUNCTIONAL")]
_mode_count, _mode_of = find("_C._len_torch_dispatch_stack"), find("_C._get_dispatch_mode")
_without_modes = find("utils._python_dispatch._disable_current_modes")
is_transforming, _keys_of = find("_C._are_functorch_transforms_active"), find("_C._dispatch_keys")
current_node = find("_C._current_autograd_node")
find("_C._FunctionBase._sequence_nr")
_set_strategy, _Strategy, _SKIP = (
    find(f"_C._dynamo.eval_frame.{name}")
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
)
_accumulation_hooks = find("Tensor._post_accumulate_grad_hooks")
find("autograd.forward_ad._current_level")

# The method by which Python enters the autograd engine.
ENGINE_METHOD = "run_backward"
find(f"_C._ImperativeEngine.{ENGINE_METHOD}")

# Contexts in which calls skip those layers. Autograd's are most of the cost of a small call.
without_autograd = functools.partial(
    _exclude, _KeySet(_AUTOGRAD).add(_VIEWS).add(_OTHER).add(_NESTED)
)
without_autocast = functools.partial(_exclude, _KeySet(_AUTOCAST_CPU).add(_AUTOCAST_CUDA))

is_below_autograd = functools.partial(find("_C._dispatch_tls_is_dispatch_key_excluded"), _AUTOGRAD)
is_autocasting = find("_C._is_any_autocast_enabled")
is_tracing = find("_C._is_tracing")


def is_tracked(tensor: Tensor) -> bool:
    """Return True if autograd records calls on `tensor`. Inside a backend kernel it does not."""
    return tensor.requires_grad and torch.is_grad_enabled() and not is_below_autograd()


def node_number(node: Any) -> int:
    """Return the number that tells an autograd node from the others of its thread."""
    return int(node._sequence_nr())


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(dense: Tensor) -> bool:
    return is_in_forward_mode() and forward_ad.unpack_dual(dense).tangent is not None


def is_symbolic() -> bool:
    """Return True if a tracer or a `torch.func` transform hides the data from this code."""
    return is_transforming() or (
        _mode_count() > 0 and any(_mode_of(key) is not None for key in _TRACERS)
    )


def without_tracers() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which new tensors hold real data, even while a compiler traces."""
    return _without_modes() if _mode_count() else contextlib.nullcontext()


def is_ordinary(keys: Any, arguments: Sequence[Any]) -> bool:
    """Return True if a call at autograd's key, with these `keys`, needs only a backend kernel."""
    if keys.has(_PYTHON) or is_autocasting() or is_transforming() or is_in_forward_mode():
        return False
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.requires_grad:
            return not torch.is_grad_enabled()
    return True


def dispatches_in_python(tensor: Tensor) -> bool:
    """Return True if `tensor` is of a subclass that defines ``__torch_dispatch__``."""
    return type(tensor) is not Tensor and _keys_of(tensor).has(_PYTHON)


def accumulation_hooks(leaf: Tensor) -> list[Callable[[Tensor], Any]]:
    return list((_accumulation_hooks.__get__(leaf) or {}).values())


def hide_from_compiler(function: Callable[P, R]) -> Callable[P, R]:
    """Do as `torch.compiler.disable` does, without taking a second to import the compiler."""
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function

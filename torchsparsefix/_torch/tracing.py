"""Stepping outside PyTorch's transforms and tracers, and what the dispatcher knows of a name."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .state import is_transforming
from .version import find

_without_transforms = find("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")
_without_modes = find("utils._python_dispatch._disable_current_modes")
_mode_count = find("_C._len_torch_dispatch_stack")
_compilation = find("_guards.CompileContext.try_get")
_schemas = find("_C._jit_get_schemas_for_operator")
# As `torch.compiler.disable`, but it imports the compiler only when the function is first called.
outside_the_graph = find("_disable_dynamo")
is_transformed = find("_C._functorch.is_functorch_wrapped_tensor")

_NOTHING = contextlib.nullcontext()


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Return a context that `torch.func` does not see, for tensors that it has not wrapped."""
    return _without_transforms() if is_transforming() else _NOTHING


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Suspend transforms, dispatch modes and inference mode, so that results may be kept."""
    modes = _without_modes() if _mode_count() else _NOTHING
    with outside_transforms(), modes, torch.inference_mode(False):
        yield


def has_data(tensor: Tensor) -> bool:
    """Return True if `tensor` is neither a tracer's stand-in nor a transform's wrapper."""
    return type(tensor) is Tensor and not is_transformed(tensor)


def is_being_compiled() -> bool:
    """Return True if this thread is inside the compiler, and not running what it compiled."""
    return _compilation() is not None


def may_break_graph() -> bool:
    """Return True if `torch.compile` is tracing, and would run a call that raises eagerly."""
    tracer = sys.modules.get("torch._dynamo.symbolic_convert")
    running = getattr(getattr(tracer, "tls", None), "current_tx", None)
    return running is not None and not running.one_graph


def returns_tensors(name: str) -> bool:
    """Return True if ATen has an operator of this name that gives a tensor."""
    results = (x for schema in _schemas(f"aten::{name}") for x in schema.returns)
    return any("Tensor" in str(x.type) for x in results)


def aten_name(overload: Any) -> str:
    """Return the name of an operator's overload as records give it, such as ``add.Tensor``."""
    return str(overload.name()).partition("::")[2]

"""What every operator does with its arguments before any arithmetic."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from .._layouts.diagnose import raise_if_invalid
from .._layouts.parts import COO, DTYPES, Format, Parts, Unsupported, is_sparse
from .._primitives.recording import is_tracked, with_dense_gradient

Number = bool | int | float | complex
P = ParamSpec("P")
R = TypeVar("R")

_BOOKKEEPING = DispatchKeySet(DispatchKey.AutogradFunctionality).add(DispatchKey.ADInplaceOrView)
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA)


def without_autograd() -> Any:
    """A context in which calls skip autograd's layers, whose cost is most of a small call's."""
    return torch._C._ExcludeDispatchKeyGuard(_BOOKKEEPING)


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def hide_from_compiler(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`, which takes a second to import the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_tangent(*values: object) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor)
        and not is_sparse(value)
        and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def require_plain(*tensors: Tensor) -> None:
    """Subclasses, modes, function transforms and forward derivatives need PyTorch's formulas."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or has_tangent(*tensors)
    ):
        raise Unsupported
    for tensor in tensors:
        if type(tensor) is not Tensor and torch._C._dispatch_keys(tensor).has(DispatchKey.Python):
            raise Unsupported


def operator(function: Callable[P, R], name: str | None = None) -> Callable[P, R]:
    """Makes `function` an entry point: its errors name an invalid sparse argument."""
    title, names = name or function.__name__, tuple(inspect.signature(function).parameters)

    @functools.wraps(function)
    @hide_from_compiler
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        values = (*args, *kwargs.values()) if kwargs else args
        if has_tangent(*values):
            raise NotImplementedError(f"{title} has no forward-mode derivative")
        try:
            for value in values:
                if isinstance(value, Tensor) and is_tracked(value):
                    result = function(*args, **kwargs)
                    return result if result is value else with_dense_gradient(result)
            with without_autograd():
                return function(*args, **kwargs)
        except (RuntimeError, IndexError):
            raise_if_invalid(title, (*zip(names, args, strict=False), *kwargs.items()))
            raise

    return run


def plain(value: Any) -> Any:
    """A NumPy scalar as the Python number that PyTorch takes it for. Anything else as it is."""
    return value.item() if type(value).__module__ == "numpy" and value.shape == () else value


def coefficient(value: Any) -> Number:
    """PyTorch takes a one-element tensor for `alpha` or `beta` too, but gives it no gradient."""
    if isinstance(value, Tensor) and not value.requires_grad:
        return value.item()
    if not isinstance(value := plain(value), Number):
        raise TypeError(f"alpha and beta must be numbers, not {type(value).__name__}")
    return value


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"argument '{name}' must be a Tensor, not {type(value).__name__}")


def require_same_device(a: Tensor, b: Tensor) -> None:
    if a.device != b.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {a.device} and {b.device}"
        )


def _is_host_scalar(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 0 and tensor.layout is torch.strided


def promoted_dtype(a: Tensor | Number, b: Tensor | Number) -> torch.dtype:
    """The dtype of an elementwise result."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if not ((a.is_cpu and b.is_cpu) or _is_host_scalar(a) or _is_host_scalar(b)):
            require_same_device(a, b)
        dtype = a.dtype if a.dtype is b.dtype else torch.result_type(a, b)
    else:
        dtype = torch.result_type(a, b)
    if dtype not in DTYPES:
        raise Unsupported(f"sparse results of {dtype} are not supported")
    return dtype


def common_dtype(first: Tensor, *others: Tensor) -> torch.dtype:
    """The dtype of a product, whose operands must agree as dense ones must."""
    for other in others:
        require_same_device(first, other)
        if other.dtype is not first.dtype:
            raise RuntimeError(
                f"the operands must have the same dtype, but got {first.dtype} and {other.dtype}"
            )
    return first.dtype


def autocast_dtype(*tensors: Tensor, only_if_mixed: bool = False) -> torch.dtype:
    """As `common_dtype`, after the casts that autocast makes for a matrix product."""
    if torch._C._is_any_autocast_enabled():
        device, dtypes = tensors[0].device.type, {tensor.dtype for tensor in tensors}
        if (
            torch.amp.is_autocast_available(device)
            and torch.is_autocast_enabled(device)
            and all(dtype.is_floating_point and dtype is not torch.float64 for dtype in dtypes)
            and not (only_if_mixed and len(dtypes) == 1)
        ):
            for tensor in tensors:
                require_same_device(tensors[0], tensor)
            return torch.get_autocast_dtype(device)
    return common_dtype(*tensors)


def widest_index_dtype(*operands: Parts | Tensor) -> torch.dtype:
    """A dense operand has no say."""
    dtypes = {x.pattern.indices.dtype for x in operands if isinstance(x, Parts)}
    return torch.int64 if torch.int64 in dtypes else torch.int32


def result_format(a: Parts, b: Parts) -> Format:
    """The first operand's format, with the wider index dtype."""
    if not a.shape and b.layout is COO:
        return b.format  # a 0-dimensional tensor is a scalar, and has no say
    return a.format._replace(index_dtype=widest_index_dtype(a, b))


def shape_of(value: Tensor | Number) -> tuple[int, ...]:
    return value.shape if isinstance(value, Tensor) else ()

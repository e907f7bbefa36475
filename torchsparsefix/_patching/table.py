"""The table of ATen overrides, and the kernel that the dispatcher calls for each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from .._layouts.diagnose import raise_if_invalid
from .._layouts.parts import Unsupported
from ..ops._operands import hide_from_compiler

F = TypeVar("F", bound=Callable[..., Any])

COO_KEYS = ("SparseCPU", "SparseCUDA")
COMPRESSED_KEYS = ("SparseCsrCPU", "SparseCsrCUDA")
SPARSE_KEYS = COO_KEYS + COMPRESSED_KEYS
# Dense tensors have these keys too, so they are only for operators that dense code never calls.
AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")
DENSE_KEYS = ("CPU", "CUDA")


class Override(NamedTuple):
    name: str
    keys: tuple[str, ...]
    function: Callable[..., Any]
    takes_stock: bool


TABLE: list[Override] = []
_stock_kernels: dict[tuple[str, str], Any] = {}


def override(
    *names: str, keys: tuple[str, ...] = SPARSE_KEYS, takes_stock: bool = False
) -> Callable[[F], F]:
    """The function gets the operator's arguments, and raises `Unsupported` to decline them.

    With `takes_stock`, it first gets a callable that runs the stock kernel on those arguments.
    """

    def register(function: F) -> F:
        TABLE.extend(Override(name, keys, function, takes_stock) for name in names)
        return function

    return register


def keep_stock_kernels() -> None:
    """Must run while PyTorch is not patched."""
    for name, keys, _, _ in TABLE:
        for key in keys:
            if torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", key):
                _stock_kernels[name, key] = torch.library.get_kernel(f"aten::{name}", key)


def _parameters(name: str) -> list[Any]:
    base, _, overload = name.partition(".")
    return torch._C._get_schema(f"aten::{base}", overload).arguments


def call_stock(name: str, key: str, keys: DispatchKeySet | None, *args: Any, **kwargs: Any) -> Any:
    if (name, key) not in _stock_kernels:
        raise NotImplementedError(f"aten::{name} does not support these {key} arguments")
    keys = keys or DispatchKeySet(getattr(DispatchKey, key))
    return _stock_kernels[name, key].call_boxed(keys, *args, **kwargs)


def _with_numbers_as_tensors(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher hands a kernel bare numbers for some tensors, but does not take them back."""
    if not any(isinstance(arg, int | float | complex) for arg in args):
        return args
    other = next(arg for arg in args if isinstance(arg, Tensor))
    return tuple(
        torch.tensor(arg, dtype=torch.result_type(other, arg), device="cpu")
        if isinstance(arg, int | float | complex) and isinstance(parameter.type, torch.TensorType)
        else arg
        for arg, parameter in zip(args, _parameters(name), strict=False)
    )


def install(library: torch.library.Library, entry: Override, key: str) -> None:
    name, _, function, takes_stock = entry

    @hide_from_compiler
    def run(keys: DispatchKeySet | None, *args: Any, **kwargs: Any) -> Any:
        try:
            if takes_stock:
                stock = functools.partial(call_stock, name, key, keys, *args, **kwargs)
                return function(stock, *args, **kwargs)
            return function(*args, **kwargs)
        except Unsupported:
            pass
        except (RuntimeError, IndexError):
            names = (parameter.name for parameter in _parameters(name))
            raise_if_invalid(name.partition(".")[0].strip("_"), zip(names, args, strict=False))
            raise
        return call_stock(name, key, keys, *_with_numbers_as_tensors(name, args), **kwargs)

    if key in AUTOGRAD_KEYS:
        library.impl(name, run, key, with_keyset=True)
    else:  # a backend kernel dispatches no further, and the keys cost time to pass
        library.impl(name, functools.partial(run, None), key)

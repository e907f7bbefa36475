"""Wrappers for the Python functions of PyTorch's that fail on sparse tensors before a kernel runs.

They are `deepcopy` of a tensor and of a parameter, a module's casts, and a loader's collation.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._layouts.parts import COO, SPARSE
from .._layouts.tensors import compressed_arrays
from .._torch.modules import (
    COLLATE_FUNCTIONS,
    MODULE_CAST,
    drop_cached_attributes,
    is_compressed,
    parameter_table,
    reattach_hooks,
)

Function = Callable[..., Any]

_COMPRESSED = SPARSE - {COO}


class Shim(NamedTuple):
    """One function to wrap, and where it is found."""

    owner: Any  # a class or a dict
    name: Any
    function: Callable[[Function], Function]  # makes ours from the one that it replaces

    def get(self) -> Any:
        return (self.owner if isinstance(self.owner, dict) else vars(self.owner))[self.name]

    def set(self, function: Function) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = function
        else:
            setattr(self.owner, self.name, function)


_replaced: list[tuple[Shim, Function, Function]] = []  # each with stock's function and ours


def install() -> None:
    """Put the wrappers in place."""
    for shim in SHIMS:
        stock = shim.get()
        _replaced.append((shim, stock, ours := shim.function(stock)))
        shim.set(ours)


def remove() -> None:
    """Put stock's functions back, except where the program has replaced a wrapper since."""
    while _replaced:
        shim, stock, ours = _replaced.pop()
        if shim.get() is ours:
            shim.set(stock)


def has_equal_arrays(a: Tensor, b: Tensor) -> bool:
    """Return True if two compressed tensors store the same entries in the same order."""
    if (a.layout, a.shape, a.dtype, a.device) != (b.layout, b.shape, b.dtype, b.device):
        return False
    pairs = zip(compressed_arrays(a), compressed_arrays(b), strict=True)
    return a.is_meta or all(x.is_set_to(y) or _is_equal(x, y) for x, y in pairs)


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _cast_parameter(old: Tensor, fn: Function) -> Tensor:
    """Apply `fn` to a parameter and its gradient. Keep the object, as a dense one's is kept."""
    with torch.no_grad():
        data, grad = fn(old), None if old.grad is None else fn(old.grad)
    is_alike = is_compressed(data) and old.is_meta == data.is_meta
    if is_alike and has_equal_arrays(old, data):
        if old.grad is not None and grad is not None:
            old.grad.data = grad
        return old
    new: Tensor = Parameter(data, old.requires_grad)
    if type(old) is Tensor:  # as those of a module from `torch.jit.load` are
        new = data.detach().requires_grad_(old.requires_grad)
    if grad is not None:  # PyTorch lets no dense gradient be assigned to a sparse tensor
        new.grad = grad if grad.layout is new.layout else grad.to_sparse()
    if is_alike:
        new.__dict__.update(old.__dict__)
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:
            warnings.warn(
                "a graph, a view or a scripted module still uses a compressed parameter, so the "
                "cast replaces it with a new one; tie it and make its optimizer again",
                stacklevel=2,
            )
        else:
            reattach_hooks(old)
            return old
    return new


def _module_cast(stock: Function) -> Function:
    """Cast a module's compressed parameters first, and have stock's loop pass over them."""

    @functools.wraps(stock)
    def cast(self: Module, fn: Function, *args: Any, **options: Any) -> Any:
        table, future = parameter_table(self), torch.__future__
        names = [n for n, x in table.items() if type(x) in (Parameter, Tensor) and is_compressed(x)]
        if (
            not names
            or future.get_overwrite_module_params_on_conversion()
            or future.get_swap_module_params_on_conversion()
        ):
            return stock(self, fn, *args, **options)
        for name in names:
            table[name] = _cast_parameter(table[name], fn)
        done = {id(x): x for name in names for x in (table[name], table[name].grad)}
        return stock(self, lambda x: x if id(x) in done else fn(x), *args, **options)

    return cast


def _tensor_deepcopy(stock: Function) -> Function:
    @functools.wraps(stock)
    def deepcopy(self: Tensor, memo: dict[int, Any]) -> Any:
        if type(self) is not Tensor or self.layout not in _COMPRESSED or not self.is_leaf:
            return stock(self, memo)
        if id(self) not in memo:
            memo[id(self)] = result = self.detach().clone().requires_grad_(self.requires_grad)
            if self.grad is not None:
                result.grad = copy.deepcopy(self.grad, memo)
            drop_cached_attributes(self)
            result.__dict__ = copy.deepcopy(self.__dict__, memo)
        return memo[id(self)]

    return deepcopy


def _parameter_deepcopy(stock: Function) -> Function:
    @functools.wraps(stock)
    def deepcopy(self: Parameter, memo: dict[int, Any]) -> Any:
        if self.layout not in SPARSE:
            return stock(self, memo)
        if id(self) not in memo:
            memo[id(self)] = type(self)(self.data.clone(), self.requires_grad)
        return memo[id(self)]

    return deepcopy


def _batch(stock: Function, batch: Any, **options: Any) -> Any:
    return torch.stack(list(batch)) if batch[0].layout in SPARSE else stock(batch, **options)


def _collate(stock: Function) -> Function:
    """Wrap the collation of tensors. A loader pickles it for its workers, so it is no closure."""
    return functools.update_wrapper(functools.partial(_batch, stock), stock)


SHIMS = [
    Shim(Tensor, "__deepcopy__", _tensor_deepcopy),
    Shim(Parameter, "__deepcopy__", _parameter_deepcopy),
    Shim(Module, MODULE_CAST, _module_cast),
    Shim(COLLATE_FUNCTIONS, Tensor, _collate),
]

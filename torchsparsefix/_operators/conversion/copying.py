"""A sparse tensor as part of a model: copied, loaded, cast with its module and batched."""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..._dispatch.overrides import OTHERS, SHIMS, Override, Shim
from ..._dispatch.promotion import Array
from ..._dispatch.record import AUTOGRAD_KEYS, COO_KEYS, SPARSE_KEYS, Function, operator
from ..._layouts.elements import broadcast, broadcast_shapes
from ..._layouts.parts import COO, CSR, SPARSE, Parts, Unsupported
from ..._layouts.tensors import compressed_arrays, put_together, take_apart
from ..._torch.arrays import new_compressed
from ..._torch.library import Stock
from ..._torch.modules import (
    COLLATE_FUNCTIONS,
    MODULE_CAST,
    SHALLOW_COPY_TEST,
    drop_cached_attributes,
    is_compressed,
    own_parameters,
    reattach_hooks,
)
from ..._torch.state import hide_from_compiler
from ..indexing.entries import result_of

_COMPRESSED = SPARSE - {COO}


def _has_one_layout(out: Tensor, source: Any, non_blocking: bool = False) -> bool:
    return isinstance(source, Tensor) and out.layout is source.layout


@operator(
    "copy",
    in_place=["copy_"],
    stock_first=_has_one_layout,
    title="`copy_` and `load_state_dict`, from any sparse tensor",
)
def copy_(out: Array, source: Array, non_blocking: bool = False) -> Parts:
    if not isinstance(source, Parts):
        raise RuntimeError(
            f"a dense tensor cannot be copied into a {out.layout} one; convert it with to_sparse()"
        )
    if out.device.type == "meta" or source.device.type == "meta":
        raise Unsupported
    if broadcast_shapes(source.shape, out.shape) != out.shape:
        raise RuntimeError(
            f"output with shape {list(out.shape)} doesn't match the shape {list(source.shape)}"
        )
    a = result_of(broadcast(source, tuple(out.shape)), [source], source.format).to(out.dtype)
    return a if a.device == out.device else take_apart(put_together(a).to(out.device))


def _has_equal_arrays(a: Tensor, b: Tensor) -> bool:
    if (a.layout, a.shape, a.dtype, a.device) != (b.layout, b.shape, b.dtype, b.device):
        return False
    pairs = zip(compressed_arrays(a), compressed_arrays(b), strict=True)
    return a.is_meta or all(x.is_set_to(y) or _is_equal(x, y) for x, y in pairs)


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


@functools.cache
def _assignment_takes_arrays() -> bool:
    """Whether ``a.data = b`` gives a compressed tensor the arrays of `b` in this PyTorch."""
    with torch.inference_mode(False):
        pointers, indices = (torch.tensor(x, device="cpu") for x in ([0, 1], [0]))
        a = new_compressed(pointers, indices, torch.ones(1, device="cpu"), (1, 1), CSR)
        a.data = b = a.clone()
        return a.values().is_set_to(b.values())


def _shallow_copy_test(stock: Stock) -> Function:
    """Says that ``a.data = b`` cannot work where it would leave `a` with its old elements.

    The assignment then raises. A module's cast would make it, and has `_module_cast` instead.
    """

    @hide_from_compiler
    def test(*args: Any) -> bool:
        a, b = args[-2:]
        is_both = is_compressed(a) and is_compressed(b)
        if is_both and not (_has_equal_arrays(a, b) or _assignment_takes_arrays()):
            return False
        return stock.boxed(stock.keys, a, b)  # type: ignore[no-any-return]

    return test


OTHERS += [
    Override(SHALLOW_COPY_TEST, key, _shallow_copy_test)
    for key in (*AUTOGRAD_KEYS, *SPARSE_KEYS)
    if key not in COO_KEYS
]


def _cast_parameter(old: Parameter, fn: Function) -> Parameter:
    """``fn(old)`` with its gradient, in the old object wherever a dense parameter would stay so."""
    with torch.no_grad():
        data, grad = fn(old), None if old.grad is None else fn(old.grad)
    is_alike = is_compressed(data) and old.is_meta == data.is_meta
    if is_alike and _has_equal_arrays(old, data):
        if old.grad is not None and grad is not None:
            old.grad.data = grad
        return old
    new = Parameter(data, old.requires_grad)
    if grad is not None:  # PyTorch lets no dense gradient be assigned to a sparse tensor
        new.grad = grad if grad.layout is new.layout else grad.to_sparse()
    if is_alike:
        new.__dict__.update(old.__dict__)
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:
            warnings.warn(
                "a graph or a view still uses a compressed parameter, so the cast replaces it "
                "with a new one; tie it and make its optimizer again",
                stacklevel=2,
            )
        else:
            reattach_hooks(old)
            return old
    return new


def _module_cast(stock: Function) -> Function:
    """Casts a module's compressed parameters, and hides them while stock casts the rest."""

    @functools.wraps(stock)
    def cast(self: Module, fn: Function, *args: Any, **options: Any) -> Any:
        own, future = own_parameters(self), torch.__future__
        names = [name for name, x in own.items() if type(x) is Parameter and is_compressed(x)]
        if (
            not names
            or future.get_overwrite_module_params_on_conversion()
            or future.get_swap_module_params_on_conversion()
        ):
            return stock(self, fn, *args, **options)
        done = {name: _cast_parameter(own[name], fn) for name in names}
        try:
            own.update(dict.fromkeys(names))
            return stock(self, fn, *args, **options)
        finally:
            own.update(done)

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
    """No closure, since a loader pickles it for its workers."""
    return functools.update_wrapper(functools.partial(_batch, stock), stock)


SHIMS += [
    Shim(Tensor, "__deepcopy__", _tensor_deepcopy),
    Shim(Parameter, "__deepcopy__", _parameter_deepcopy),
    Shim(Module, MODULE_CAST, _module_cast),
    Shim(COLLATE_FUNCTIONS, Tensor, _collate),
]

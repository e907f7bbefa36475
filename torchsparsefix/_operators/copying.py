"""A sparse tensor as part of a model: copied, loaded, cast with its module and batched."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._dispatch.overrides import OTHERS, SHIMS, Override, Shim
from .._dispatch.promotion import Array
from .._dispatch.record import AUTOGRAD_KEYS, COO_KEYS, SPARSE_KEYS, Function, operator
from .._layouts.elements import broadcast, broadcast_shapes
from .._layouts.parts import COO, CSR, SPARSE, Parts, Unsupported
from .._layouts.tensors import compressed_arrays, put_together, take_apart
from .._torch.arrays import new_compressed
from .._torch.library import Stock
from .._torch.modules import COLLATE_FUNCTIONS, SHALLOW_COPY_TEST, drop_cached_attributes
from .._torch.state import hide_from_compiler
from .entries import result_of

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

    The assignment then raises, and a module's cast makes a new `Parameter`.
    """

    @hide_from_compiler
    def test(*args: Any) -> bool:
        a, b = args[-2:]
        if a.layout in _COMPRESSED and not (_has_equal_arrays(a, b) or _assignment_takes_arrays()):
            return False
        return stock.boxed(stock.keys, a, b)  # type: ignore[no-any-return]

    return test


OTHERS += [
    Override(SHALLOW_COPY_TEST, key, _shallow_copy_test)
    for key in (*AUTOGRAD_KEYS, *SPARSE_KEYS)
    if key not in COO_KEYS
]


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


def _collate(stock: Function) -> Function:
    @functools.wraps(stock)
    def collate(batch: Any, **options: Any) -> Any:
        return torch.stack(list(batch)) if batch[0].layout in SPARSE else stock(batch, **options)

    return collate


SHIMS += [
    Shim(Tensor, "__deepcopy__", _tensor_deepcopy),
    Shim(Parameter, "__deepcopy__", _parameter_deepcopy),
    Shim(COLLATE_FUNCTIONS, Tensor, _collate),
]

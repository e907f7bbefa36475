"""Operators that only sparse code calls, and whose autograd kernels can therefore be ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._layouts.autograd import construct
from .._layouts.parts import COO, DTYPES, SPARSE, Unsupported, take_apart
from .._primitives.recording import is_tracked, with_dense_gradient
from ..ops import _coalesce, _to_dense
from ..ops._matmul import addmm, matmul, require_dims
from ..ops._operands import Number, autocast_dtype, require_plain, without_autograd
from .table import AUTOGRAD_KEYS, COO_KEYS, SPARSE_KEYS, override

_BOTH = AUTOGRAD_KEYS + SPARSE_KEYS


def _run(function: Callable[..., Tensor], tensors: tuple[Tensor, ...], *rest: Any) -> Tensor:
    require_plain(*tensors)
    sparse = tracked = False
    for tensor in tensors:
        sparse = sparse or tensor.layout in SPARSE
        tracked = tracked or is_tracked(tensor)
    if not sparse:
        raise Unsupported
    if tracked:
        return with_dense_gradient(function(*tensors, *rest))
    with without_autograd():
        return function(*tensors, *rest)


def _product(a: Tensor, b: Tensor, reduce: str | None) -> Tensor:
    require_dims("torch.sparse.mm", a, b, (2, 2))
    # Autocast lowers the same products as in stock; the others only have a mix of dtypes resolved.
    exempt = reduce is not None or (a.is_sparse and b.is_sparse)
    dtype = autocast_dtype(a, b, only_if_mixed=exempt)
    return matmul(a, b, dtype, "sum" if reduce is None else reduce, keep_csc=True)


@override("_sparse_mm", "_sparse_mm.reduce", keys=_BOTH)
def sparse_mm(a: Tensor, b: Tensor, reduce: str | None = None) -> Tensor:
    return _run(_product, (a, b), reduce)


@override("_sparse_addmm", keys=_BOTH)
def sparse_addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    require_dims("torch.sparse.addmm", a, b, (2, 2))
    return _run(addmm, (c, a, b), autocast_dtype(c, a, b), beta, alpha)


@override("_to_dense")
def to_dense(
    a: Tensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None
) -> Tensor:
    dense = _to_dense.to_dense(a)
    return dense if dtype is None else dense.to(dtype)


@override("_to_dense", keys=AUTOGRAD_KEYS)
def differentiable_to_dense(
    a: Tensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None
) -> Tensor:
    if masked_grad is False:
        raise Unsupported
    return _run(to_dense, (a,), dtype)


override("_coalesce", keys=COO_KEYS)(_coalesce.coalesce)


@override("coalesce", keys=_BOTH)
def coalesce(a: Tensor) -> Tensor:
    """Returns `a` itself only once it is seen to be canonical, whatever its flag says."""
    if a.layout not in SPARSE:
        raise Unsupported
    require_plain(a)
    if a.layout is not COO or a.is_coalesced():
        with without_autograd():
            if take_apart(a).validated().is_canonical:
                return a
    if a.layout is COO and is_tracked(a):
        return torch.ops.aten._coalesce.default(a)  # its formula leaves a dense gradient unmasked
    return _run(_coalesce.coalesce, (a,))


def _construct(stock: Callable[[], Tensor], values: Tensor) -> Tensor:
    if not is_tracked(values) or values.dtype not in DTYPES:
        return stock()
    require_plain(values)
    return construct(values, stock)


@override("_sparse_coo_tensor_with_dims_and_tensors", keys=AUTOGRAD_KEYS, takes_stock=True)
def coo_tensor(stock: Callable[[], Tensor], *args: Any, **options: Any) -> Tensor:
    return _construct(stock, args[4])


@override(
    "sparse_compressed_tensor.comp_plain_value",
    "sparse_compressed_tensor.comp_plain_value_size",
    "_sparse_compressed_tensor_unsafe",
    keys=AUTOGRAD_KEYS,
    takes_stock=True,
)
def compressed_tensor(stock: Callable[[], Tensor], *args: Any, **options: Any) -> Tensor:
    return _construct(stock, args[2])

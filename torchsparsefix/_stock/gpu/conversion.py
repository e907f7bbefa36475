"""The conversions that a GPU leaves to stock."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._layouts.parts import BLOCKED, BSC, BSR, COO, CSC, CSR, SPARSE
from ..._torch.state import is_tracked, without_autograd
from ..table import Test, serves
from .elementwise import adds_into_dense, coo_sum
from .kernels import stock_kernel
from .storage import is_packed_matrix, sums_repeats

_SOURCE = "../TensorConversions.cpp"


_TO_DENSE = "`to_dense` of COO, CSR and CSC"


def _into_zeros(a: Tensor, *defaults: Any, out: None) -> Tensor:
    zeros = torch.zeros(a.shape, dtype=a.dtype, device=a.device)
    return coo_sum(zeros, a, out=zeros)


@serves("to_dense", _TO_DENSE, _SOURCE, gpu_only=True, through=_into_zeros)
def _constant_to_dense(a: Tensor, dtype: Any = None, masked_grad: Any = None, *, out: None) -> bool:
    return a.layout is COO and dtype is None and not is_tracked(a) and adds_into_dense(a)


@serves("to_dense", _TO_DENSE, _SOURCE, gpu_only=True)
def _to_dense(a: Tensor, dtype: Any = None, masked_grad: Any = None, *, out: None) -> bool:
    if a.layout is COO:
        return dtype is None and adds_into_dense(a)
    return dtype is None and a.layout in (CSR, CSC) and not is_tracked(a) and is_packed_matrix(a)


@serves("coalesce_kernel", "`coalesce` of COO", "cuda/SparseCUDATensor.cu", gpu_only=True)
def _coalesce_kernel(a: Tensor, *, out: None) -> bool:
    return not a.is_coalesced() and sums_repeats(a)


@serves("coalesce", "`coalesce` of COO", "cuda/SparseCUDATensor.cu", gpu_only=True)
def _coalesce(a: Tensor, *, out: None) -> bool:
    return a.layout is COO and (a.is_coalesced() or sums_repeats(a))


def _converts(a: Tensor, layout: Any, block: Any = None) -> bool:
    """Return True if stock converts a constant matrix to `layout`, with these blocks."""
    source = a.layout
    if source not in SPARSE or source is layout or is_tracked(a) or not is_packed_matrix(a):
        return False
    if source is COO and not (a.is_coalesced() or sums_repeats(a)):
        return False
    if layout not in BLOCKED:
        return not block and (layout is COO or source not in BLOCKED)
    if source not in BLOCKED:  # stock does these on the host, or refuses them
        return False
    return bool(block) and tuple(block) == a.values().shape[1:]


_CALLS = "Conversions among COO, CSR and CSC, of blocks to COO, and between BSR and BSC"


def _conversion(name: str, aten: str) -> Callable[[Test], Test]:
    """Add a row that goes straight to stock's kernel, since autograd has nothing to record."""
    kernel = stock_kernel(aten)

    def convert(a: Tensor, *args: Any, out: None, **options: Any) -> Tensor:
        with without_autograd():
            return kernel(a, a, *args, **options)

    return serves(name, _CALLS, _SOURCE, gpu_only=True, through=convert)


@_conversion("to_sparse", "_to_sparse")
def _to_sparse(
    a: Tensor, *, layout: Any = None, blocksize: Any = None, dense_dim: Any = None, out: None
) -> bool:
    return dense_dim is None and _converts(a, layout or COO, blocksize)


@_conversion("to_sparse_dims", "_to_sparse.sparse_dim")
def _to_coo(a: Tensor, sparse_dim: int, *, out: None) -> bool:
    return sparse_dim == 2 and _converts(a, COO)


def _declare(layout: Any) -> None:
    name = f"to_{str(layout).removeprefix('torch.')}"

    @_conversion(name, f"_{name}")
    def test(a: Tensor, *args: Any, out: None) -> bool:
        block, *rest = args if layout in BLOCKED else (None, *args)
        return not any(x is not None for x in rest) and _converts(a, layout, block)


for _layout in (CSR, CSC, BSR, BSC):
    _declare(_layout)

"""Changes of layout that stock PyTorch lacks or gets wrong. Gradients travel back through them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._layouts.autograd import unwrap, wrap
from .._layouts.convert import convert, require_storable
from .._layouts.parts import BLOCKED, BSC, BSR, COO, CSC, CSR, SPARSE, Format, Parts
from .._primitives.recording import is_tracked
from ..ops._operands import require_plain
from .table import AUTOGRAD_KEYS, DENSE_KEYS, SPARSE_KEYS, override

Stock = Callable[[], Tensor]


def _is_plain(parts: Parts) -> bool:
    arrays = (array for array in (*parts.pattern[:2], parts.values) if array is not None)
    return (len(parts.shape), parts.dense_dim) == (2, 0) and all(
        array.is_contiguous() and not (array.is_conj() or array.is_neg()) for array in arrays
    )


def _convert(
    stock: Stock,
    a: Tensor,
    *,
    layout: torch.layout | None = None,
    blocksize: Sequence[int] | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    layout = layout or COO
    if layout is not COO and layout in SPARSE and a.dim() < 2:
        require_storable(a.shape, Format(layout))
    malformed = layout not in SPARSE or (layout in BLOCKED) != bool(blocksize)
    if a.layout not in SPARSE or a.layout is layout or dense_dim is not None or malformed:
        return stock()
    parts = unwrap(a)
    # Stock is right for a plain matrix. It coalesces a COO one itself, and trusts any other.
    is_plain = _is_plain(parts) and not is_tracked(a)
    if is_plain and (a.layout is COO or (parts := parts.validated()).is_canonical):
        try:
            return stock()
        except RuntimeError:
            pass  # a pair of layouts that stock lacks; a fault in the arguments is met again below
    target = Format(layout, tuple(blocksize or ()), parts.dense_dim, parts.pattern.indices.dtype)
    parts = convert(parts, target).canonical()
    return wrap(parts.with_values(parts.values.clone()).with_own_pattern())


def _register(name: str, function: Callable[..., Tensor]) -> None:
    def differentiable(stock: Stock, a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """PyTorch's formula serves real tensors, and refuses complex ones."""
        if not (a.is_complex() and a.layout in SPARSE and is_tracked(a)):
            return stock()
        require_plain(a)
        return function(stock, a, *args, **kwargs)

    override(name, keys=SPARSE_KEYS + DENSE_KEYS, takes_stock=True)(function)
    override(name, keys=AUTOGRAD_KEYS, takes_stock=True)(differentiable)


def _with_sparse_dim(stock: Stock, a: Tensor, sparse_dim: int) -> Tensor:
    return _convert(stock, a) if sparse_dim == a.dim() - a.dense_dim() else stock()


def _to_layout(layout: torch.layout) -> Callable[..., Tensor]:
    def plain(stock: Stock, a: Tensor, dense_dim: int | None = None) -> Tensor:
        return _convert(stock, a, layout=layout, dense_dim=dense_dim)

    def blocked(stock: Stock, a: Tensor, block: list[int], dense_dim: int | None = None) -> Tensor:
        return _convert(stock, a, layout=layout, blocksize=block, dense_dim=dense_dim)

    return blocked if layout in BLOCKED else plain


_register("_to_sparse", _convert)
_register("_to_sparse.sparse_dim", _with_sparse_dim)
for _name, _layout in (("csr", CSR), ("csc", CSC), ("bsr", BSR), ("bsc", BSC)):
    _register(f"_to_sparse_{_name}", _to_layout(_layout))

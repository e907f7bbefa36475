"""Sums, products and reductions of a `SparseTensor`. Each function is one of its methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import ops
from .._layouts.parts import is_sparse
from .._primitives import calls
from .._primitives.pattern import Pattern
from . import _functions
from ._entries import dimension
from ._storage import SparseStorage

if TYPE_CHECKING:
    from ._tensor import SparseTensor

Operation = Callable[[Tensor, Any], Tensor]


def _is_matrix(x: Any) -> bool:
    return not isinstance(x, Tensor) and isinstance(getattr(x, "storage", None), SparseStorage)


def _without_autocast(x: Tensor) -> torch.autocast:
    """Keep the operands' dtype, as torch_sparse's kernels do."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def _along(src: SparseTensor, other: Tensor) -> Tensor:
    """Return what a dense column or row holds at each entry."""
    rows, cols = src.sparse_sizes()
    if not isinstance(other, Tensor) or other.shape[:2] not in ((rows, 1), (1, cols)):
        raise ValueError(f"expected a SparseTensor, or a tensor of ({rows}, 1) or (1, {cols})")
    is_column = other.shape[:2] == (rows, 1)
    return calls.gather(other.flatten(0, 1), src.coo()[0] if is_column else src.csr()[1])


def _applied(src: SparseTensor, operation: Operation, items: Tensor) -> Tensor:
    """Combine the values with one item for each entry, in the values' dtype."""
    value = src.storage.value()
    if value is None:
        return operation(torch.ones_like(items), items)
    if items.dim() < value.dim():
        items = items[(...,) + (None,) * (value.dim() - items.dim())]
    elif items.dim() > value.dim():
        value = value[(...,) + (None,) * (items.dim() - value.dim())]
    return operation(value, items.to(value.dtype))


def _by_entry(src: SparseTensor, other: Tensor, layout: str | None) -> Tensor:
    """Sort one item for each entry by rows. A single item serves them all."""
    if other.shape[:1] in ((), (1,)):
        other = other.to(src.device()).expand(src.nnz(), *other.shape[1:])
    return src.storage._by_rows(other, layout)  # type: ignore[return-value]


def _enclosing(a: SparseTensor, b: SparseTensor) -> tuple[int, int]:
    return max(a.size(0), b.size(0)), max(a.size(1), b.size(1))


def _union(a: SparseTensor, b: SparseTensor, reduce: str) -> SparseTensor:
    """Combine the entries of both. The result has values only if both do."""
    first, second, sizes = a.storage.value(), b.storage.value(), _enclosing(a, b)
    value = None if first is None or second is None else torch.cat([first, second])
    index = torch.cat([a.storage._index(), b.storage._index()], 1)
    index, value = _functions.coalesce(index, value, *sizes, reduce)
    return a._new(index[0], None, index[1], value, sizes)


def to_symmetric(src: SparseTensor, reduce: str = "sum") -> SparseTensor:
    """Combine the matrix with its transpose, so that a sum doubles the diagonal."""
    return _union(src, src.t(), reduce)


def add(src: SparseTensor, other: Any) -> SparseTensor:
    """Add a dense column or row at the stored entries. A sparse operand gives the union."""
    if _is_matrix(other):
        return _union(src, other, "sum")
    return src.set_value(_applied(src, torch.add, _along(src, other)))


def add_(src: SparseTensor, other: Tensor) -> SparseTensor:
    """Add a dense column or row to the values, in place."""
    return src.set_value_(_applied(src, Tensor.add_, _along(src, other)))


def add_nnz(src: SparseTensor, other: Tensor, layout: str | None = None) -> SparseTensor:
    """Add one item to each entry. They are sorted by columns if `layout` is "csc"."""
    return src.set_value(_applied(src, torch.add, _by_entry(src, other, layout)))


def add_nnz_(src: SparseTensor, other: Tensor, layout: str | None = None) -> SparseTensor:
    """Do as `add_nnz`, in place."""
    return src.set_value_(_applied(src, Tensor.add_, _by_entry(src, other, layout)))


def mul(src: SparseTensor, other: Any) -> SparseTensor:
    """Scale by a dense column or row. A sparse operand gives the intersection."""
    if not _is_matrix(other):
        return src.set_value(_applied(src, torch.mul, _along(src, other)))
    if not all(x.has_value() and x.is_coalesced() for x in (src, other)):
        raise ValueError("both sparse factors must be coalesced and have values")
    sizes = _enclosing(src, other)
    a, b = (Pattern(None, x.storage._index(), sizes) for x in (src, other))
    found = calls.locate(b, query=a)
    kept = (found >= 0).nonzero()[:, 0]
    first, second = src._values_or_ones()[kept], other._values_or_ones()[found[kept]]
    if first.shape != second.shape:
        raise RuntimeError(f"shapes {src.sizes()} and {other.sizes()} differ in their values")
    return src._new(a.indices[0, kept], None, a.indices[1, kept], first * second, sizes)


def mul_(src: SparseTensor, other: Tensor) -> SparseTensor:
    """Scale the values by a dense column or row, in place."""
    return src.set_value_(_applied(src, Tensor.mul_, _along(src, other)))


def mul_nnz(src: SparseTensor, other: Tensor, layout: str | None = None) -> SparseTensor:
    """Scale each entry by one item. They are sorted by columns if `layout` is "csc"."""
    return src.set_value(_applied(src, torch.mul, _by_entry(src, other, layout)))


def mul_nnz_(src: SparseTensor, other: Tensor, layout: str | None = None) -> SparseTensor:
    """Do as `mul_nnz`, in place."""
    return src.set_value_(_applied(src, Tensor.mul_, _by_entry(src, other, layout)))


def reduction(src: SparseTensor, dim: int | None = None, reduce: str = "sum") -> Tensor:
    """Reduce the stored entries by "sum", "add", "mean", "min" or "max". None at all give 0."""
    names = {"sum": "sum", "add": "sum", "mean": "mean", "min": "amin", "max": "amax"}
    if reduce not in names:
        raise ValueError(f"reduce must be one of {tuple(names)}, not {reduce!r}")
    value, name = src._values_or_ones(torch.float32), names[reduce]
    dim = None if dim is None else dimension(dim, src.dim())
    if not src.has_value() and name != "sum":
        return value.new_ones(() if dim is None else src.size(1 - dim))
    if dim is None:
        return getattr(value, name)()  # type: ignore[no-any-return]
    if dim > 1:
        return getattr(value, name)(dim - 1)  # type: ignore[no-any-return]
    if value.dim() == 1 and name == "sum":  # a degree, which the compiler can follow
        a: Tensor = src.storage._pattern.with_values(value)
        with _without_autocast(value):
            return ops.spmm(a if dim else a.t(), value.new_ones(src.size(dim)))
    p = src.storage._arrays()
    p, order = (p, torch.arange(p.count, device=value.device)) if dim else p.transposition()
    return _functions.combine(value, order, p.pointers.long(), reduce)


def sum_of(src: SparseTensor, dim: int | None = None) -> Tensor:
    """Sum along `dim`, or everything, into a dense tensor."""
    return reduction(src, dim, "sum")


def mean_of(src: SparseTensor, dim: int | None = None) -> Tensor:
    """Average the stored entries along `dim`, or all of them, into a dense tensor."""
    return reduction(src, dim, "mean")


def min_of(src: SparseTensor, dim: int | None = None) -> Tensor:
    """Find the least stored entry along `dim`, or of all, as a dense tensor."""
    return reduction(src, dim, "min")


def max_of(src: SparseTensor, dim: int | None = None) -> Tensor:
    """Find the greatest stored entry along `dim`, or of all, as a dense tensor."""
    return reduction(src, dim, "max")


def spspmm(src: SparseTensor, other: SparseTensor, reduce: str = "sum") -> SparseTensor:
    """Multiply two sparse matrices. The result has values if either does."""
    if reduce not in ("sum", "add"):
        raise NotImplementedError(f"a product of two sparse matrices has no reduce={reduce!r}")
    if src.size(1) != other.size(0):
        raise RuntimeError(f"shapes {src.sizes()} and {other.sizes()} cannot be multiplied")
    a, b = ((x.storage._index(), x.storage.value()) for x in (src, other))
    index, value = _functions.spspmm(*a, *b, *src.sparse_sizes(), other.size(1))
    return src._new(index[0], None, index[1], value, (src.size(0), other.size(1)))


def spmm(src: SparseTensor, other: Tensor, reduce: str = "sum") -> Tensor:
    """Multiply by a dense tensor, as `matmul` does."""
    if not isinstance(other, Tensor) or is_sparse(other):
        raise TypeError("argument 'other' must be a dense tensor or a SparseTensor")
    value = src._values_or_ones(other.dtype).to(other.dtype)
    reduce = "sum" if reduce == "add" else reduce
    with _without_autocast(value):
        if value.dim() > 1:
            return _by_heads(src, value, other, reduce)
        return ops.spmm(src.storage._pattern.with_values(value), other, reduce)


def _by_heads(src: SparseTensor, value: Tensor, other: Tensor, reduce: str) -> Tensor:
    """Multiply each head of `other` by the matrix that has that head's values."""
    from .._geometric import products

    if other.shape[: value.dim()] != (src.size(1), *value.shape[1:]):
        raise RuntimeError(
            f"a matrix of shape {src.sizes()} needs a factor whose shape starts with "
            f"{src.sizes()[1:]}, not {list(other.shape)}"
        )
    p, operands = src.storage._arrays(), (value.flatten(1), other.flatten(1))
    if reduce in ("min", "max"):
        out = products.extreme(p, *operands, minimum=reduce == "min")
    elif reduce == "mean":
        out = products.spmm(p, *operands) / p.pointers.diff().clamp(min=1)[:, None]
    elif reduce == "sum":
        out = products.spmm(p, *operands)
    else:
        raise ValueError(f"reduce must be 'sum', 'add', 'mean', 'min' or 'max', not {reduce!r}")
    return out.view(src.size(0), *other.shape[1:])


def matmul(src: SparseTensor, other: Tensor | SparseTensor, reduce: str = "sum") -> Any:
    """Multiply a `SparseTensor` by a dense tensor or by another `SparseTensor`.

    Args:
        src: The matrix. Its values take the dtype of a dense `other`.
        other: A `SparseTensor`, or a dense tensor of shape (..., columns, width). If the values of
            `src` are (entries, heads), it is (columns, heads, width) or (columns, heads), and each
            head is multiplied by that head's values.
        reduce: "sum" or "add"; for a dense `other` also "mean", "min" or "max". These range over
            the stored entries, and give 0 for an empty row.

    Returns:
        A dense tensor with the rows of `src`, or a `SparseTensor` if `other` is one.

    Raises:
        TypeError: If `src` is no `SparseTensor`, or `other` is one of torch's sparse tensors.
        RuntimeError: If the shapes do not fit.
        NotImplementedError: If two sparse matrices get another `reduce` than a sum.

    Example:
        >>> a = compat.SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 0.0]]))
        >>> compat.matmul(a, torch.tensor([[5.0], [2.0]]), "max")
        tensor([[5.],
                [0.]])
    """
    if not _is_matrix(src):
        raise TypeError(f"argument 'src' must be a SparseTensor, not {type(src).__name__}")
    if not _is_matrix(other):
        return spmm(src, other, reduce)  # type: ignore[arg-type]
    return spspmm(src, other, reduce)  # type: ignore[arg-type]

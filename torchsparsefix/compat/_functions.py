"""torch_sparse's functions on ``(index, value)`` pairs, where `index` is 2 x entries."""

import torch
from torch import Tensor

from .._autograd.dense import with_dense_gradient
from .._dispatch.promotion import shared
from .._layouts.elements import elements
from .._layouts.parts import COO, Parts
from .._operators.products.sparse_sparse import sparse_sparse
from .._primitives import calls
from .._primitives.facts import VALID
from .._primitives.faults import coordinate_fault
from .._primitives.pattern import Pattern

_OPS = ("add", "sum", "mean", "min", "max", "mul")


def ordinary(index: Tensor) -> Tensor:
    """Copy a wrapper, such as PyTorch Geometric's `EdgeIndex`, into a bare tensor."""
    if type(index) is Tensor or torch.compiler.is_compiling():
        return index
    return torch.empty(index.shape, dtype=index.dtype, device=index.device).copy_(index)


def stacked(index: Tensor | tuple[Tensor, Tensor] | list[Tensor]) -> Tensor:
    """Join rows and columns that are given as a pair, which torch_sparse takes as well."""
    return torch.stack(index) if isinstance(index, (tuple, list)) else index


def checked_pattern(name: str, index: Tensor, value: Tensor | None, m: int, n: int) -> Pattern:
    """Return the pattern of a 2 x entries argument, or say what is wrong with it."""
    index = stacked(index)
    if index.dim() != 2 or index.shape[0] != 2 or index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"argument '{name}' must be int32 or int64 of shape (2, entries), "
            f"not {index.dtype} of shape {tuple(index.shape)}"
        )
    if value is not None and value.shape[:1] != index.shape[1:]:
        raise RuntimeError(
            f"argument '{name}' has {index.shape[1]} entries, "
            f"but their values have shape {tuple(value.shape)}"
        )
    pattern = Pattern(None, ordinary(index).long(), (m, n))
    if not torch.compiler.is_compiling() and not index.is_meta:
        try:
            calls.inspect(pattern)
        except RuntimeError as error:
            fault = coordinate_fault(pattern.indices, (m, n)) or error
            raise RuntimeError(f"argument '{name}' is not valid: {fault}") from None
    return pattern


def spmm(index: Tensor, value: Tensor, m: int, n: int, matrix: Tensor) -> Tensor:
    """Multiply a sparse matrix by a dense one, with no temporary of entries x width.

    It compiles with ``fullgraph=True``.

    Args:
        index: The row and the column of each entry, of shape (2, entries), in any order.
        value: One number for each entry. Its dtype and that of `matrix` promote.
        m: The number of rows.
        n: The number of columns.
        matrix: A dense tensor of shape (..., n, width). A vector counts as one column.

    Returns:
        A dense tensor of shape (..., m, width).

    Raises:
        RuntimeError: If an index is out of bounds, or the shapes do not fit.

    Example:
        >>> index = torch.tensor([[0, 0, 1], [0, 1, 1]])
        >>> compat.spmm(index, torch.tensor([1, 2, 3]), 2, 2, torch.tensor([[10], [1]]))
        tensor([[12],
                [ 3]])
    """
    pattern = checked_pattern("index", index, value, m, n)
    if matrix.dim() == 1:
        matrix = matrix[:, None]
    if matrix.dim() < 2 or matrix.shape[-2] != n or value.dim() != 1:
        raise RuntimeError(
            f"cannot multiply a {m} x {n} matrix with values of shape {tuple(value.shape)} "
            f"by a tensor of shape {tuple(matrix.shape)}"
        )
    dtype = torch.promote_types(value.dtype, matrix.dtype)
    if value.dtype != dtype:  # duplicates are summed in their own dtype
        pattern, value = calls.coalesce(pattern, value)
        value = value.to(dtype)
    columns = matrix.to(dtype).movedim(-2, 0)
    out = calls.spmm(pattern, value, columns.flatten(1))
    if matrix.dim() == 2:
        return out
    out = out.view(m, *columns.shape[1:]).movedim(0, -2).contiguous()
    return out if torch.compiler.is_compiling() else with_dense_gradient(out)


def spspmm(
    indexA: Tensor,
    valueA: Tensor | None,
    indexB: Tensor,
    valueB: Tensor | None,
    m: int,
    k: int,
    n: int,
    coalesced: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Multiply two sparse matrices.

    Args:
        indexA: The positions of the left factor, of shape (2, entries), in any order.
        valueA: One number for each of them, or None for ones.
        indexB: The positions of the right factor.
        valueB: One number for each of them, or None for ones.
        m: The number of rows of the left factor.
        k: The number of its columns, and of the right factor's rows.
        n: The number of columns of the right factor.
        coalesced: Ignored, since the factors may always be unsorted and hold duplicates.

    Returns:
        The sorted positions of the product, and its values, or None if neither factor has any.

    Raises:
        RuntimeError: If an index is out of bounds, or the values do not fit the positions.

    Example:
        >>> swap, value = torch.tensor([[0, 1], [1, 0]]), torch.tensor([2, 3])
        >>> compat.spspmm(swap, value, swap, value, 2, 2, 2)
        (tensor([[0, 1],
                [0, 1]]), tensor([6, 6]))
    """
    given = [value for value in (valueA, valueB) if value is not None]
    if any(value.dim() != 1 for value in given):
        raise RuntimeError("spspmm needs one value for each entry")
    dtype = shared(*given) if given else torch.bool
    operands = []
    for name, index, value, shape in (
        ("indexA", indexA, valueA, (m, k)),
        ("indexB", indexB, valueB, (k, n)),
    ):
        pattern = checked_pattern(name, index, value, *shape)
        value = pattern.indices.new_ones(pattern.count, dtype=dtype) if value is None else value
        operands.append(Parts(COO, shape, pattern, value))
    product = elements(sparse_sparse(*operands))
    return product.pattern.indices, product.values if given else None


def coalesce(
    index: Tensor, value: Tensor | None, m: int, n: int, op: str = "add"
) -> tuple[Tensor, Tensor | None]:
    """Sort the entries by rows, and combine those that share a position.

    Args:
        index: The row and the column of each entry, of shape (2, entries).
        value: A tensor of shape (entries, ...), or None.
        m: The number of rows.
        n: The number of columns.
        op: "add", "sum", "mean", "min", "max" or "mul". A mean of integers rounds down.

    Returns:
        The sorted, unique positions, and their values or None.

    Raises:
        ValueError: If `op` is unknown.
        RuntimeError: If an index is out of bounds, or the values do not fit the positions.

    Example:
        >>> index = torch.tensor([[1, 0, 1], [0, 1, 0]])
        >>> compat.coalesce(index, torch.tensor([2, 3, 4]), 2, 2, "max")
        (tensor([[0, 1],
                [1, 0]]), tensor([3, 4]))
    """
    if op not in _OPS:
        raise ValueError(f"op must be one of {_OPS}, not {op!r}")
    return _coalesced(checked_pattern("index", index, value, m, n), value, op)


def _coalesced(pattern: Pattern, value: Tensor | None, op: str) -> tuple[Tensor, Tensor | None]:
    pattern, order, offsets = calls.sort(pattern)
    return pattern.indices, None if value is None else combine(value, order, offsets, op)


def combine(value: Tensor, order: Tensor, offsets: Tensor, op: str) -> Tensor:
    """Reduce ``value[order]`` from each offset to the next."""
    if op in ("add", "sum"):
        return calls.segment_sum(value, order, offsets)
    runs, tail = offsets.shape[0] - 1, value.shape[1:]
    if op in ("min", "max"):
        if value.is_complex():
            raise RuntimeError(f"op='{op}' needs an order, which {value.dtype} does not have")
        flat, ones = value.reshape(value.shape[0], tail.numel()), value.new_ones(value.shape[0])
        segments = Pattern(offsets, order, (runs, len(order)), VALID)
        best = calls.spmm_extreme(segments, ones, flat, minimum=op == "min")
        return best.view(runs, *tail)
    counts = offsets.diff()
    inexact = value.is_floating_point() or value.is_complex()
    wide = value.to(torch.promote_types(value.dtype, torch.float32 if inexact else torch.int64))
    if op == "mean":  # integers round down, as in torch_scatter
        total, counts = calls.segment_sum(wide, order, offsets), counts.view(-1, *[1] * len(tail))
        counts = counts.clamp(min=1)
        return total.div(counts, rounding_mode=None if inexact else "floor").to(value.dtype)
    slots = torch.repeat_interleave(counts).view(-1, *[1] * len(tail)).expand(wide.shape)
    ones = wide.new_ones(runs, *tail)
    return ones.scatter_reduce(0, slots, calls.gather(wide, order), "prod").to(value.dtype)


def transpose(
    index: Tensor, value: Tensor | None, m: int, n: int, coalesced: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Swap the rows and the columns of a sparse matrix.

    Args:
        index: The row and the column of each entry, of shape (2, entries).
        value: A tensor of shape (entries, ...), or None.
        m: The number of rows before the swap.
        n: The number of columns before the swap.
        coalesced: Whether to sort the result and sum its duplicates. Otherwise the order stays.

    Returns:
        The positions in the `n` x `m` transpose, and their values or None.

    Raises:
        RuntimeError: If an index is out of bounds, or the values do not fit the positions.

    Example:
        >>> compat.transpose(torch.tensor([[0, 1], [2, 0]]), torch.tensor([5, 6]), 2, 3)
        (tensor([[0, 2],
                [1, 0]]), tensor([6, 5]))
    """
    index = checked_pattern("index", index, value, m, n).indices.flip(0)
    flipped = Pattern(None, index, (n, m), VALID)
    return _coalesced(flipped, value, "add") if coalesced else (index, value)

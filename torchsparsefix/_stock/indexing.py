"""The indexing, joining and shape calls that stock serves on every device.

Their results keep stock's entry order and share what stock's share. In `sparse_mode()` a learnable
operand takes our function, whose gradient is sparse. The sources are under aten/src/ATen/native.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import BLOCKED, BY_COLUMNS, COO, DTYPES
from .._layouts.tensors import compressed_arrays, take_apart
from .._primitives import calls
from .._primitives.backends import is_gpu
from .._primitives.pattern import Pattern
from .._torch.state import is_tracked
from .table import serves

_moves = functools.partial(serves, source="TensorShape.cpp", in_mode=True, only_moves=True)


def integers(given: Sequence[Any], named: Any = None) -> list[int]:
    """Read the integers of ``f(2, 3)``, ``f((2, 3))`` or ``f(name=(2, 3))``."""
    given = given if named is None else [named]
    return [int(x) for x in (given[0] if given and isinstance(given[0], Sequence) else given)]


def is_canonical(a: Tensor | Pattern) -> bool | None:
    """Return whether a CPU tensor's entries are sorted and unique, or None for a bad index.

    Our function then runs in stock's place, and its error names the fault.
    """
    if isinstance(a, Tensor) and a.dtype not in DTYPES:
        return True  # only stock takes it
    try:
        return calls.is_canonical(take_apart(a).pattern if isinstance(a, Tensor) else a)
    except RuntimeError:
        return None


def _are_distinct(positions: Tensor) -> bool:
    return len(positions.unique()) == len(positions)


def _selects_line(a: Tensor, dim: int, index: int) -> bool:
    """Return True if stock is right for one row or column of an unbatched compressed tensor.

    It makes a view of the values, and refuses entries that are not evenly spaced there. It follows
    the pointers unchecked, and says that the result is coalesced even if it is not. That is wrong
    for repeats. A row that is only unsorted keeps the view, since programs write through it, and
    the flag, without which `values()` raises.
    """
    pointers, indices, values = compressed_arrays(a)
    height, width = (values.size(1 + dim), values.size(2 - dim)) if a.layout in BLOCKED else (1, 1)
    line, step = index % a.size(dim) // height, 1
    if dim != (a.layout in BY_COLUMNS):
        places = (indices == line).nonzero()[:, 0]
        count, steps = len(places), places.diff()
        if pointers.dtype is not indices.dtype or (count > 2 and (steps != steps[0]).any()):
            return False
        step, is_right = int(steps[0]) if count > 1 else 1, is_gpu(a) or is_canonical(a)
        if is_right is False:
            is_right = _are_distinct(torch.searchsorted(pointers.contiguous(), places, right=True))
    elif is_gpu(a):
        count, is_right = len(indices), True
    else:
        start, end = pointers[line : line + 2].tolist() if line + 1 < len(pointers) else (1, 0)
        if not 0 <= start <= end <= len(indices):
            return False
        across = Pattern(None, indices[None, start:end].long(), (a.size(1 - dim) // width,))
        count, is_right = end - start, is_canonical(across)
        if is_right is False:
            is_right = _are_distinct(across.indices[0])
    is_view = width == 1 or count < 2 or step * values.stride(0) == width * values.stride(2 - dim)
    return bool(is_right and is_view)


@_moves("select", "`a[i]` of COO; of a compressed batch, dense dimension or row without repeats")
def _select(a: Tensor, dim: int, index: int, *, out: None) -> bool:
    if is_tracked(a):
        return False
    dims = a.dim()
    if a.layout is COO or not (-dims <= dim < dims and -a.size(dim) <= index < a.size(dim)):
        return True
    batch_dim = dims - a.dense_dim() - 2
    if not 0 <= dim % dims - batch_dim < 2:
        return True
    return batch_dim == 0 and _selects_line(a, dim % dims, int(index))


@_moves("unbind", "`unbind`, where it serves every `select`")
def _unbind(a: Tensor, dim: int = 0, *, out: None) -> bool:
    count = a.size(dim) if a.dim() and a.layout is not COO else 1
    return not is_tracked(a) and all(_select(a, dim, index, out=out) for index in range(count))


@_moves("getitem", "`a[key]` with integers and None, where it serves each step")
def _getitem(a: Tensor, key: Any, *, out: None) -> bool:
    items = key if type(key) is tuple else (key,)
    steps = [
        (place, x)
        for place, x in enumerate(items)
        if not (x is ... or (type(x) is slice and x == slice(None)))
    ]
    if is_tracked(a) or not steps or not all(x is None or type(x) is int for _, x in steps):
        return False
    if a.layout is COO:
        return True
    if any(x is None or x is ... for x in items):
        return False
    is_of_batches = steps[-1][0] < a.dim() - a.dense_dim() - 2
    return is_of_batches or (len(steps) == 1 and _select(a, *steps[0], out=out))


@_moves("index_select", "`index_select` of COO with an int64 vector, but for a sorted CPU matrix")
def _index_select(a: Tensor, dim: int, index: Tensor, *, out: None) -> bool:
    if a.layout is not COO or is_tracked(a) or not a.dim():
        return False
    if index.layout is not torch.strided or index.dim() != 1 or index.dtype is not torch.int64:
        return False
    if is_gpu(a):
        return index.device == a.device
    if dim % a.dim() >= a.sparse_dim():
        return not (index < 0).any()
    return not (a.sparse_dim() == 2 and a.is_coalesced()) and is_canonical(a) is not None


def _permutes(a: Tensor, order: Sequence[int]) -> bool:
    """Stock keeps sparse dimensions first, and keeps the flag whenever dimension 0 stays."""
    if a.layout is not COO or len(order) != a.dim():
        return False
    leading = [dim % len(order) for dim in order[: a.sparse_dim()]]
    if sorted(leading) != list(range(len(leading))):
        return False
    return leading[:1] != [0] or leading == sorted(leading) or not a.is_coalesced()


@_moves("permute", "`permute` of COO within its sparse and within its dense dimensions")
def _permute(a: Tensor, *order: Any, dims: Sequence[int] | None = None, out: None) -> bool:
    return not is_tracked(a) and _permutes(a, integers(order, dims))


@_moves("reversed_dims", "`.T` of COO without dense dimensions")
def _reversed(a: Tensor, *, out: None) -> bool:
    return _permutes(a, range(a.dim())[::-1])


@_moves("transpose matrix_transpose", "`transpose` of two sparse or two batch dimensions")
def _transpose(a: Tensor, first: int = -2, second: int = -1, *, out: None) -> bool:
    dims, dense_dim = a.dim() or 1, a.dense_dim()
    first, second = first % dims, second % dims
    if a.layout is COO:
        return first == second or max(first, second) < dims - dense_dim
    return not dense_dim and (first < dims - 2) == (second < dims - 2)


@_moves("t", "`t` without dense dimensions")
def _t(a: Tensor, *, out: None) -> bool:
    return not a.dense_dim() or a.dim() > 2


@_moves("unsqueeze", "`unsqueeze` of COO")
def _unsqueeze(a: Tensor, dim: int, *, out: None) -> bool:
    return a.layout is COO and not is_tracked(a)


@_moves("stack", "`stack` of COO tensors with the same sparse and dense dimensions")
def _stack(tensors: Sequence[Tensor], dim: int = 0, *, out: None) -> bool:
    """Stock casts duplicates one by one, which is right only between floating-point types."""
    first = tensors[0]
    if first.layout is not COO:
        return False
    dims, sparse_dim, dtype, is_cast = first.dim(), first.sparse_dim(), first.dtype, False
    for x in tensors:
        if x.layout is not COO or x.dim() != dims or x.sparse_dim() != sparse_dim or is_tracked(x):
            return False
        is_cast = is_cast or x.dtype is not dtype
    return (
        not is_cast
        or all(x.dtype.is_floating_point for x in tensors)
        or all(x.is_coalesced() and (is_gpu(x) or is_canonical(x)) for x in tensors)
    )


@_moves("cat", "`cat` of such tensors, but for the rows of sorted matrices on the CPU")
def _cat(tensors: Sequence[Tensor], dim: int = 0, *, out: None) -> bool:
    """Our kernel is faster for those, and lists the entries in the same order."""
    first = tensors[0]
    if dim in (0, -2) and first.layout is COO and first.dim() == 2 and not is_gpu(first):
        is_sorted = [x.layout is COO and x.is_coalesced() for x in tensors]
        if all(is_sorted) and not first.dense_dim():
            return False
    return _stack(tensors, out=out)

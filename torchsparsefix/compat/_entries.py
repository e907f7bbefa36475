"""Checks of `SparseTensor`'s arguments, and its pattern: sorted by rows, repeats kept apart."""

import operator
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.faults import pattern_fault
from .._primitives.indexing import compress, expand
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import Pattern
from ._functions import checked_pattern, ordinary

Sizes = tuple[int | None, int | None] | None

_LAYOUTS = ("coo", "csr", "csc")


def left_out(feature: str, error: type[Exception] = NotImplementedError) -> NoReturn:
    """Raise for a feature of torch_sparse or torch_scatter that we do not have."""
    raise error(f"{feature} is left out of torchsparsefix's torch_sparse and torch_scatter")


def require_layout(layout: str | None) -> None:
    if layout not in (None, *_LAYOUTS):
        raise ValueError(f"layout must be one of {_LAYOUTS}, not {layout!r}")


def require_values(value: Tensor | None, count: int, device: torch.device) -> None:
    if value is None:
        return
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        raise TypeError("argument 'value' must be a dense tensor or None")
    if value.shape[:1] != (count,) or value.device != device:
        raise RuntimeError(
            f"argument 'value' must hold one item for each of {count} entries on {device}, "
            f"but has shape {tuple(value.shape)} on {value.device}"
        )


def index_vector(name: str, x: Any) -> Tensor:
    """Check that `x` is a vector of indices, and return it as a bare tensor."""
    if not isinstance(x, Tensor) or x.dim() != 1 or x.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"argument '{name}' must be an int32 or int64 vector")
    return ordinary(x)


def require_within(name: str, x: Tensor, start: int, size: int) -> None:
    """Raise unless each element of the vector `x` is from `start` to below `size`."""
    if x.numel() and not x.is_meta:
        least, most = map(int, x.aminmax())
        if least < start or most >= size:
            place = int(((x < start) | (x >= size)).nonzero()[0])
            raise IndexError(f"{name}[{place}] is {int(x[place])}, out of bounds for size {size}")


def _size(given: int | None, index: Tensor) -> int:
    if given is None:
        return max(int(index.max()) + 1, 0) if index.numel() else 0
    if given < 0:
        raise RuntimeError(f"argument 'sparse_sizes' cannot hold {given}")
    return int(given)


def sorted_pattern(
    row: Tensor | None, rowptr: Tensor | None, col: Tensor | None, sizes: Sizes, is_sorted: bool
) -> tuple[OwnedPattern, Tensor | None]:
    """Return the checked pattern, and the order that sorts the entries unless they are sorted."""
    if col is None or (row is None and rowptr is None):
        raise TypeError("SparseTensor needs `col`, and `row` or `rowptr`")
    rows, cols = (None, None) if sizes is None else sizes
    col = index_vector("col", col).long()
    cols = _size(cols, col)
    if rowptr is not None:
        rowptr = index_vector("rowptr", rowptr).long()
        rows = max(len(rowptr) - 1, 0) if rows is None else int(rows)
        given = checked_rows(rowptr, col, (rows, cols))
        if row is None and (is_sorted or col.is_meta or calls.is_canonical(given)):
            return OwnedPattern.copy_of(given), None
        row = expand(rowptr, len(col)) if row is None else row
    row = index_vector("row", row).long()
    if row.shape != col.shape:
        raise RuntimeError(f"argument 'row' has {len(row)} entries, but 'col' has {len(col)}")
    given = checked_pattern("row, col", torch.stack([row, col]), None, _size(rows, row), cols)
    order = None
    if not row.is_meta and not calls.is_canonical(given):
        steps = row.diff()
        is_shuffled = bool((steps < 0).any())
        if is_sorted and is_shuffled:
            message = "is_sorted=True, but 'row' decreases; the entries get sorted"
            warnings.warn(message, stacklevel=4)
        if is_shuffled or (not is_sorted and bool(((steps == 0) & (col.diff() < 0)).any())):
            order = calls.sort(given)[1]
            row, col = calls.gather(row, order), calls.gather(col, order)
    return OwnedPattern.copy_of(Pattern(compress(row, given.shape[0]), col, given.shape)), order


def checked_rows(rowptr: Tensor, col: Tensor, shape: tuple[int, int]) -> Pattern:
    """Return the compressed pattern of these arguments, or say what is wrong with them."""
    pattern = Pattern(rowptr, col, shape)
    try:
        if not col.is_meta:
            calls.inspect(pattern)
    except RuntimeError as error:
        fault = pattern_fault(rowptr, col, shape) or error
        raise RuntimeError(f"arguments 'rowptr' and 'col' are not valid: {fault}") from None
    return pattern


def positions(item: Any, size: int, device: torch.device) -> Tensor:
    """Return the positions that one index selects, in its order, at a cost that follows them."""
    if isinstance(item, slice):
        chosen = range(size)[item]
        return torch.arange(len(chosen), device=device) * chosen.step + chosen.start
    found = torch.as_tensor(item, device=device)
    if found.dtype in (torch.bool, torch.uint8) and found.dim() == 1:
        if len(found) != size:
            raise IndexError(f"a mask of {len(found)} elements cannot index a size of {size}")
        return found.nonzero()[:, 0]
    if found.dim() > 1 or (found.is_floating_point() and found.numel()):
        raise IndexError("an index must be a number, a slice, or a vector of positions or Booleans")
    found = index_vector("index", found.reshape(-1).long())
    require_within("index", found, -size, size)
    return found + (found < 0) * size


def dimension(dim: int, count: int) -> int:
    """Return `dim` as a number from 0."""
    if not -count <= operator.index(dim) < count:
        raise IndexError(f"dim must be from {-count} to {count - 1}, not {dim}")
    return dim % count

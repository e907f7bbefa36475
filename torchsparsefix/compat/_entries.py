"""The arguments of `SparseTensor` as a pattern sorted by rows, with repeated entries kept apart."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import CSR, Parts
from .._prepared.matrix import Prepared, blank
from .._primitives import calls
from .._primitives.faults import pattern_fault
from .._primitives.indexing import compress, expand
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import Pattern
from ._functions import checked_pattern

Sizes = tuple[int | None, int | None] | None


def require_values(value: Tensor | None, count: int, device: torch.device) -> None:
    if value is not None and (value.shape != (count,) or value.device != device):
        raise RuntimeError(
            f"argument 'value' must hold one number for each of {count} entries on {device}, "
            f"but has shape {tuple(value.shape)} on {value.device}"
        )


def _size(given: int | None, index: Tensor) -> int:
    if given is not None:
        return int(given)
    return max(int(index.max()) + 1, 0) if index.numel() else 0


def sorted_pattern(
    row: Tensor | None, rowptr: Tensor | None, col: Tensor | None, sizes: Sizes, is_sorted: bool
) -> tuple[Prepared, Tensor | None]:
    """The checked pattern, and the order that sorts the entries unless they are sorted already."""
    if col is None or (row is None and rowptr is None):
        raise TypeError("SparseTensor needs `col`, and `row` or `rowptr`")
    for name, x in (("row", row), ("rowptr", rowptr), ("col", col)):
        if x is not None and (x.dim() != 1 or x.dtype not in (torch.int32, torch.int64)):
            raise RuntimeError(f"argument '{name}' must be an int32 or int64 vector")
    rows, cols = sizes or (None, None)
    col, cols = col.long(), _size(cols, col)
    if rowptr is not None:
        rows = max(len(rowptr) - 1, 0) if rows is None else rows
        if fault := pattern_fault(rowptr.long(), col, (rows, cols)):
            raise RuntimeError(f"arguments 'rowptr' and 'col' are not valid: {fault}")
        row = expand(rowptr, len(col)) if row is None else row
    assert row is not None
    if row.shape != col.shape:
        raise RuntimeError(f"argument 'row' has {len(row)} entries, but 'col' has {len(col)}")
    given = checked_pattern(
        "row, col", torch.stack([row.long(), col]), None, _size(rows, row), cols
    )
    coords, order = given.indices, None
    if is_sorted and bool((coords[0].diff() < 0).any()):
        warnings.warn("is_sorted=True, but 'row' decreases; the entries get sorted", stacklevel=3)
        is_sorted = False
    if not is_sorted and not calls.is_canonical(given):
        order = calls.sort(given)[1]
        if torch.equal(order, torch.arange(len(order), device=order.device)):
            order = None
        else:
            coords = coords[:, order]
    pattern = Pattern(compress(coords[0], given.shape[0]), coords[1], given.shape)
    return blank(Parts(CSR, given.shape, OwnedPattern.copy_of(pattern), coords[1])), order


def positions(item: Any, size: int, device: torch.device) -> Tensor:
    """The rows or columns that one index selects, in its order."""
    every = torch.arange(size, device=device)
    found = every[item].reshape(-1) if isinstance(item, int) else every[item]
    if found.dim() != 1:
        raise IndexError("an index must be a number, a slice, or a vector of positions or Booleans")
    return found

"""Keeps some slices of one dimension, which is what ranges, index tensors and masks all do.

A matrix on the CPU goes to the row kernels. The compositions below them are their references, and
serve every other shape and device.
"""

import torch
from torch import Tensor

from ..._layouts.parts import BLOCKED, CSC, CSR, Parts
from ..._primitives import calls, rows
from ..._primitives.facts import VALID
from ..._primitives.indexing import ranges
from ..._primitives.pattern import Pattern
from .entries import filtered, listed, picked, replaced, result_of, sparse_dim, with_coordinate

_FEW_ENTRIES = 1 << 12  # sorting so many costs less than the Python of a composition
_MANY_ENTRIES = 1 << 17  # checking so many costs more than the Python of a selection


def has_rows(a: Parts) -> bool:
    """Return True if the row kernels take `a`: two sparse dimensions, and no blocks."""
    is_matrix = len(a.shape) - a.values.dim() == 1 and a.layout not in BLOCKED
    return is_matrix and rows.serves(a.pattern)


def has_modest_rows(a: Parts) -> bool:
    """As `has_rows`, for a kernel that needs a pointer for every row, which COO has yet to get."""
    return has_rows(a) and rows.is_modest(a.pattern.shape[0], a.pattern)


def take_by_kernel(a: Parts, dim: int, choice: rows.Choice) -> Parts | None:
    """Select rows or columns natively. Return None for other operands, and for a bad choice."""
    if dim > 1 or not has_rows(a):
        return None
    axis, p, is_range = dim ^ (a.layout is CSC), a.pattern, isinstance(choice, range)
    if not rows.is_modest(max(p.shape) if axis else len(choice) * is_range, p):
        return None
    found = rows.select(p, a.values, axis, choice)
    if found is None and (axis or p.pointers is None):
        if is_range and p.count > _FEW_ENTRIES:
            return None  # it is cheaper to filter first, and to sort what is left
        a = a.canonical()
        found = rows.select(a.pattern, a.values, axis, choice)
    if found is None:
        return None
    return Parts(a.layout, replaced(a.shape, dim, found[0].shape[axis]), *found).canonical()


def take(a: Parts, dim: int, choice: range | Tensor) -> Parts:
    """Return the chosen slices of one dimension, as a result in the layout of `a`.

    The choice is a rising range or an int64 vector, and lies within bounds.
    """
    return take_by_kernel(a, dim, choice) or result_of(take_entries(a, dim, choice), [a], a.format)


def take_entries(a: Parts, dim: int, choice: range | Tensor) -> Parts:
    """Select as `take` does, but leave the entries in any layout and order."""
    key = slice(choice.start, choice.stop, choice.step) if isinstance(choice, range) else choice
    if dim >= sparse_dim(a):
        along = dim - a.dim()
        if isinstance(key, slice):
            values = a.values.movedim(along, -1)[..., key].movedim(-1, along)
        else:
            values = a.values.index_select(along, key)
        return Parts(a.layout, replaced(a.shape, dim, len(choice)), a.pattern, values)
    if a.layout in (CSR, CSC) and not a.batch and dim == (a.layout is CSC):
        return _compressed_lines(a, dim, key)
    if isinstance(choice, range):
        return _within_range(listed(a), dim, choice)
    return _at_index(listed(a), dim, choice.contiguous())


def _compressed_lines(a: Parts, dim: int, chosen: Tensor | slice) -> Parts:
    """Select rows of CSR or columns of CSC. Only those are read and checked."""
    pointers, indices = a.pattern.pointers, a.pattern.indices
    assert pointers is not None
    if pointers.shape != (a.shape[dim] + 1,):
        a.validated()
    starts, ends = pointers[:-1][chosen].long(), pointers[1:][chosen].long()
    counts = ends - starts
    if ((counts < 0) | (starts < 0) | (ends > a.count)).any():
        raise RuntimeError("the pointers of a compressed tensor do not span its entries")
    positions = ranges(starts, counts)[1]
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    grid = counts.shape[0], a.pattern.shape[1]
    pattern = Pattern(offsets, indices.index_select(0, positions).long(), grid, 0, True)
    shape = replaced(a.shape, dim, grid[0])
    return Parts(a.layout, shape, pattern, calls.gather(a.values, positions))


def _within_range(a: Parts, dim: int, chosen: range) -> Parts:
    along = a.pattern.indices[dim]
    mask = (along >= chosen.start) & (along < chosen.stop)
    if chosen.step > 1:
        mask &= along % chosen.step == chosen.start % chosen.step
    a = filtered(a, mask)
    along = (a.pattern.indices[dim] - chosen.start) // chosen.step
    return with_coordinate(a, dim, [along], (len(chosen),))


def _at_index(a: Parts, dim: int, index: Tensor) -> Parts:
    along = a.pattern.indices[dim].contiguous()
    if dim == 0 and calls.is_canonical(a.pattern):
        labels, positions = _matches(index, along)
    else:
        wanted, order = index.sort(stable=True)
        positions, slots = _matches(along, wanted)
        labels = order[slots]
    return with_coordinate(picked(a, positions), dim, [labels], (index.shape[0],))


def _matches(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions of every pair of a query and an equal one of the sorted `keys`."""
    first = torch.searchsorted(keys, queries)
    return ranges(first, torch.searchsorted(keys, queries, right=True) - first)


def elements_at(a: Parts, coords: list[Tensor]) -> Tensor:
    """Return what `a` holds at coordinates within bounds, one vector for each sparse dimension."""
    if not has_modest_rows(a):
        a = (a if a.layout is CSR and not a.batch else listed(a)).canonical()
        query = Pattern(None, torch.stack(coords), a.pattern.shape, VALID)
        return calls.sample(a.pattern, a.values, query=query)
    dim = int(a.layout is CSC)
    lines, across = coords[dim], coords[1 - dim]
    pointers = a.pattern.pointers
    if pointers is not None and a.count > _MANY_ENTRIES and len(lines) < a.shape[dim] // 8:
        touched = int((pointers[1:][lines] - pointers[lines]).sum())
        if touched < a.count // 4:  # so it is cheaper to copy those rows than to check all
            a, lines = take(a, dim, lines), torch.arange(len(lines), device=lines.device)
    a = a.canonical()
    return calls.gather(a.values, rows.find(a.pattern, lines, across))

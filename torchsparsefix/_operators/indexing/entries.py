"""The ways of moving entries that indexing, joining and the changes of shape are made of.

They gather rows, filter entries and relabel coordinates. Values move only by differentiable calls.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.promotion import Array
from ..._layouts.convert import convert
from ..._layouts.elements import elements
from ..._layouts.parts import COO, CSC, CSR, Format, Parts, Shape, from_coordinates
from ..._primitives import calls
from ..._primitives.facts import VALID
from ..._primitives.indexing import ranges, ravel, unravel
from ..._primitives.pattern import COALESCED, Pattern, packed_copy
from ..._torch.state import is_tracked


def is_constant(tensor: Tensor, *args: Any, **options: Any) -> bool:
    """A `stock_first` rule. It holds below autograd; in the mode, our gradient goes first."""
    return not is_tracked(tensor)


def is_constant_coo(tensor: Tensor, *args: Any, **options: Any) -> bool:
    return tensor.layout is COO and not is_tracked(tensor)


def wrapped(dim: int, dims: int) -> int:
    """`dim` counted from the front. A tensor with no dimensions takes 0 and -1."""
    bound = max(dims, 1)
    if not -bound <= dim < bound:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], "
            f"but got {dim})"
        )
    return dim % bound


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position + 1 :])


def sparse_dim(a: Parts) -> int:
    return a.dim() - a.dense_dim


def listed(a: Array, through: int = -1) -> Parts:
    """Valid COO parts whose dimensions up to `through` are sparse. A dense tensor stores all."""
    if isinstance(a, Parts):
        return elements(a, min(a.dense_dim, a.dim() - 1 - through))
    coords = unravel(torch.arange(a.numel(), device=a.device), a.shape)
    return from_coordinates(coords, a.flatten(), tuple(a.shape), COALESCED)


def relabelled(a: Parts, coords: Sequence[Tensor], sizes: Sequence[int]) -> Parts:
    """The values of COO parts at other coordinates, which must be within `sizes`."""
    stacked = torch.stack(list(coords)) if len(coords) else a.pattern.indices[:0]
    return from_coordinates(stacked, a.values, tuple(sizes), VALID)


def with_coordinate(a: Parts, dim: int, coords: Sequence[Tensor], sizes: Shape) -> Parts:
    """COO parts with any number of dimensions in place of one."""
    old = a.pattern.indices.unbind()
    return relabelled(a, replaced(old, dim, *coords), replaced(a.pattern.shape, dim, *sizes))


def inserted(a: Parts, dim: int, position: int, size: int) -> Parts:
    """COO parts as the slice `position` of a new dimension."""
    old, sizes = a.pattern.indices.unbind(), a.pattern.shape
    new = a.pattern.indices.new_full((a.count,), position)
    return relabelled(a, [*old[:dim], new, *old[dim:]], (*sizes[:dim], size, *sizes[dim:]))


def reshaped(a: Parts, shape: Sequence[int]) -> Parts:
    """COO parts of the same elements in row-major order. A dense tail that fits stays."""
    tail = a.shape[sparse_dim(a) :]
    a = listed(a, -1 if tuple(shape[len(shape) - len(tail) :]) == tail else a.dim() - 1)
    sizes = tuple(shape[: len(shape) - a.dense_dim])
    coords = unravel(ravel(a.pattern.indices, a.pattern.shape), sizes)
    return from_coordinates(coords, a.values, sizes, VALID)


def permuted(a: Parts, order: Sequence[int]) -> Parts:
    """COO parts with their dimensions in `order`. Dense ones stay so if they stay last."""
    first = sparse_dim(a)
    while sorted(order[first:]) != list(range(first, a.dim())):
        first += 1
    a = listed(a, first - 1)
    values = a.values.permute(0, *(dim - first + 1 for dim in order[first:])).contiguous()
    coords = a.pattern.indices[list(order[:first])]
    return from_coordinates(coords, values, tuple(a.shape[dim] for dim in order[:first]), VALID)


def picked(a: Parts, positions: Tensor) -> Parts:
    """The entries of COO parts at these positions of their list."""
    coords = a.pattern.indices.index_select(1, positions)
    return from_coordinates(coords, calls.gather(a.values, positions), a.pattern.shape, VALID)


def filtered(a: Parts, mask: Tensor) -> Parts:
    return picked(a, mask.nonzero()[:, 0])


def stored_as(a: Parts, like: Format | None) -> Parts:
    """Canonical, and in the layout `like` if it has two sparse dimensions; otherwise COO.

    Blocks shrink to what tiles the result.
    """
    if like is None or like.layout is COO or sparse_dim(a) < 2:
        return elements(a).canonical()
    matrix = a.shape[sparse_dim(a) - 2 :]
    block = tuple(map(math.gcd, like.block, matrix))
    return convert(a, Format(like.layout, block, a.dense_dim, like.index_dtype)).canonical()


def result_of(a: Parts, operands: Sequence[Array], like: Format | None) -> Parts:
    """As `stored_as`, on values that no operand uses."""
    a = stored_as(a, like)
    storage = a.values.untyped_storage()
    arrays = (x.values if isinstance(x, Parts) else x for x in operands)
    is_own = a.values.is_contiguous() and all(x.untyped_storage() is not storage for x in arrays)
    return a.with_values(a.values if is_own else packed_copy(a.values))


def _on_values(a: Parts, dim: int, values: Tensor) -> Parts:
    """With other values, whose size differs in the dense dimension `dim`."""
    size = values.shape[dim - a.dim()]
    return Parts(a.layout, replaced(a.shape, dim, size), a.pattern, values)


def _compresses(a: Parts, dim: int) -> bool:
    return a.layout in (CSR, CSC) and not a.batch and dim == (a.layout is CSC)


def _lines(a: Parts, dim: int, chosen: Tensor | slice) -> Parts:
    """Rows of CSR or columns of CSC. It reads and checks only those, and sorts nothing."""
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


def take_range(a: Parts, dim: int, chosen: range) -> Parts:
    """The slices `chosen` of one dimension, in any layout. The range rises and is in bounds."""
    key = slice(chosen.start, chosen.stop, chosen.step)
    if dim >= sparse_dim(a):
        last = a.values.movedim(dim - a.dim(), -1)
        return _on_values(a, dim, last[..., key].movedim(-1, dim - a.dim()))
    if _compresses(a, dim):
        return _lines(a, dim, key)
    a = listed(a)
    along = a.pattern.indices[dim]
    mask = (along >= chosen.start) & (along < chosen.stop)
    if chosen.step > 1:
        mask &= along % chosen.step == chosen.start % chosen.step
    a = filtered(a, mask)
    along = (a.pattern.indices[dim] - chosen.start) // chosen.step
    return with_coordinate(a, dim, [along], (len(chosen),))


def take(a: Parts, dim: int, index: Tensor) -> Parts:
    """The slices `index` of one dimension, in any layout. It is an int64 vector, in bounds."""
    if dim >= sparse_dim(a):
        return _on_values(a, dim, a.values.index_select(dim - a.dim(), index))
    if _compresses(a, dim):
        return _lines(a, dim, index)
    a = listed(a)
    along, index = a.pattern.indices[dim].contiguous(), index.contiguous()
    if dim == 0 and calls.is_canonical(a.pattern):
        labels, positions = _matches(index, along)
    else:
        wanted, order = index.sort(stable=True)
        positions, slots = _matches(along, wanted)
        labels = order[slots]
    return with_coordinate(picked(a, positions), dim, [labels], (index.shape[0],))


def _matches(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of every pair of a query and an equal one of the sorted `keys`."""
    first = torch.searchsorted(keys, queries)
    return ranges(first, torch.searchsorted(keys, queries, right=True) - first)

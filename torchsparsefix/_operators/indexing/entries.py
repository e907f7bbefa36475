"""The steps that indexing, joining and the changes of shape share, on lists of coordinates.

They filter entries and relabel coordinates. Values move only by differentiable calls.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.promotion import Array
from ..._layouts.convert import convert
from ..._layouts.elements import elements
from ..._layouts.parts import COO, Format, Parts, Shape, from_coordinates
from ..._primitives import calls
from ..._primitives.facts import VALID
from ..._primitives.indexing import ravel, unravel
from ..._primitives.pattern import COALESCED, packed_copy


def wrapped(dim: int, dims: int) -> int:
    """Return `dim` counted from the front. A tensor with no dimensions takes 0 and -1."""
    bound = max(dims, 1)
    if not -bound <= dim < bound:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], "
            f"but got {dim})"
        )
    return dim % bound


def extent(index: Tensor) -> Sequence[int]:
    """Return the least and the greatest number in an index, or (0, -1) if it is empty."""
    if not index.numel():
        return 0, -1
    bounds = index.aminmax()
    return [int(x) for x in bounds] if index.is_cpu else torch.stack(bounds).tolist()  # one wait


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    """Return `items` with any number of `new` ones in place of one."""
    return (*items[:position], *new, *items[position + 1 :])


def sparse_dim(a: Parts) -> int:
    """Count the dimensions that are not dense, batches included."""
    return a.dim() - a.dense_dim


def listed(a: Array, through: int = -1) -> Parts:
    """Return checked COO parts whose dimensions up to `through` are sparse.

    Every element of a dense tensor becomes an entry.
    """
    if isinstance(a, Parts):
        return elements(a, min(a.dense_dim, a.dim() - 1 - through))
    coords = unravel(torch.arange(a.numel(), device=a.device), a.shape)
    return from_coordinates(coords, a.flatten(), tuple(a.shape), COALESCED)


def relabelled(a: Parts, coords: Sequence[Tensor], sizes: Sequence[int]) -> Parts:
    """Put the values of COO parts at other coordinates, which must be within `sizes`."""
    stacked = torch.stack(list(coords)) if len(coords) else a.pattern.indices[:0]
    return from_coordinates(stacked, a.values, tuple(sizes), VALID)


def with_coordinate(a: Parts, dim: int, coords: Sequence[Tensor], sizes: Shape) -> Parts:
    """Replace one dimension of COO parts by any number of new ones, with these coordinates."""
    old = a.pattern.indices.unbind()
    return relabelled(a, replaced(old, dim, *coords), replaced(a.pattern.shape, dim, *sizes))


def inserted(a: Parts, dim: int, position: int, size: int) -> Parts:
    """Make COO parts the slice `position` of a new dimension."""
    old, sizes = a.pattern.indices.unbind(), a.pattern.shape
    new = a.pattern.indices.new_full((a.count,), position)
    return relabelled(a, [*old[:dim], new, *old[dim:]], (*sizes[:dim], size, *sizes[dim:]))


def reshaped(a: Parts, shape: Sequence[int]) -> Parts:
    """Reshape in row-major order, into COO parts. Dense dimensions that fit stay dense."""
    tail = a.shape[sparse_dim(a) :]
    a = listed(a, -1 if tuple(shape[len(shape) - len(tail) :]) == tail else a.dim() - 1)
    sizes = tuple(shape[: len(shape) - a.dense_dim])
    coords = unravel(ravel(a.pattern.indices, a.pattern.shape), sizes)
    return from_coordinates(coords, a.values, sizes, VALID)


def permuted(a: Parts, order: Sequence[int]) -> Parts:
    """Put the dimensions in `order`, in COO parts. Dense ones stay so if they stay last."""
    first = sparse_dim(a)
    while sorted(order[first:]) != list(range(first, a.dim())):
        first += 1
    a = listed(a, first - 1)
    values = a.values.permute(0, *(dim - first + 1 for dim in order[first:])).contiguous()
    coords = a.pattern.indices[list(order[:first])]
    return from_coordinates(coords, values, tuple(a.shape[dim] for dim in order[:first]), VALID)


def picked(a: Parts, positions: Tensor) -> Parts:
    """Keep the entries of COO parts at these positions of their list."""
    coords = a.pattern.indices.index_select(1, positions)
    return from_coordinates(coords, calls.gather(a.values, positions), a.pattern.shape, VALID)


def filtered(a: Parts, mask: Tensor) -> Parts:
    """Keep the entries of COO parts where `mask` is true."""
    return picked(a, mask.nonzero()[:, 0])


def stored_as(a: Parts, like: Format | None) -> Parts:
    """Sort the entries into the layout `like`, or COO if that cannot hold them.

    Blocks shrink to what tiles the result.
    """
    if like is None or like.layout is COO or sparse_dim(a) < 2:
        return elements(a).canonical()
    matrix = a.shape[sparse_dim(a) - 2 :]
    block = tuple(map(math.gcd, like.block, matrix))
    return convert(a, Format(like.layout, block, a.dense_dim, like.index_dtype)).canonical()


def result_of(a: Parts, operands: Sequence[Array], like: Format | None) -> Parts:
    """Finish a result: store it as `like`, and copy its values if an operand uses them."""
    a = stored_as(a, like)
    storage = a.values.untyped_storage()
    arrays = (x.values if isinstance(x, Parts) else x for x in operands)
    is_own = a.values.is_contiguous() and all(x.untyped_storage() is not storage for x in arrays)
    return a.with_values(a.values if is_own else packed_copy(a.values))

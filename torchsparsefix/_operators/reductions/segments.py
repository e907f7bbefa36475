"""Groups the stored elements of a tensor by the element of a reduction that they go to.

Such a group is a *segment*. Every reduction is written once, with the methods of `Segments`, and
`grouped` picks the quickest of three ways to carry those out.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd.dense import LARGE_GRADIENT_BYTES, stand_in
from ..._dispatch.promotion import Array
from ..._layouts.convert import convert
from ..._layouts.elements import elements
from ..._layouts.parts import BLOCKED, COO, CSC, HALVES, Parts, from_coordinates
from ..._primitives import calls, rows
from ..._primitives.backends import is_gpu
from ..._primitives.facts import VALID
from ..._primitives.indexing import ravel, unravel
from ..._primitives.pattern import COALESCED, Pattern
from ..._primitives.rows import Reduction
from ..._stock.reductions import SERIAL_ELEMENTS
from ..._torch.arrays import unmarked_view
from ..._torch.state import is_tracked

Dims = int | Sequence[int] | None
_EXTREMES = {"amax": Reduction.MAXIMUM, "amin": Reduction.MINIMUM}


@functools.lru_cache(maxsize=256, typed=True)
def _dense_dtype(function: Any, shape: Any, own: torch.dtype, *args: Any, **options: Any) -> Any:
    return function(torch.zeros(shape, dtype=own, device="cpu"), *args, **options).dtype


def result_dtype(function: Callable[..., Tensor], a: Parts, *args: Any, **options: Any) -> Any:
    """Return the dtype of a dense reduction, and raise what that raises for bad arguments."""
    shape = tuple([1 if size else 0 for size in a.shape])
    hashable = [tuple(x) if isinstance(x, list) else x for x in args]
    return _dense_dtype(function, shape, a.dtype, *hashable, **options)


def reduced_dims(dim: Dims, dims: int) -> list[int]:
    """List the dimensions that a valid `dim` argument names. None and () name all."""
    named = [dim] if isinstance(dim, int) else dim
    return sorted([x % dims for x in named]) if named and dims else list(range(dims))


def widened(values: Tensor) -> Tensor:
    """Return half-precision values as float32, in which they are summed."""
    return values.float() if values.dtype in HALVES else values


def require_modest_gradient(like: Tensor) -> None:
    """Raise if a dense gradient of this tensor's shape would be huge."""
    if like.numel() * like.itemsize > LARGE_GRADIENT_BYTES:
        raise RuntimeError(
            f"PyTorch's gradient of this call is a dense {tuple(like.shape)} tensor. Call it "
            "inside `with torchsparsefix.sparse_mode():` for a sparse one, or detach() the operand."
        )


def refuse_huge_gradient(a: Tensor, *args: Any, **options: Any) -> None:
    """Refuse a huge learnable operand of a call whose formula in PyTorch has a dense gradient."""
    if a.requires_grad and torch.is_grad_enabled():
        require_modest_gradient(a)


def compacted(keys: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the distinct keys below `size` in order, and where each of `keys` is among them."""
    pattern = Pattern(None, keys[None], (size,), VALID)
    distinct = calls.sort(pattern)[0]
    return distinct.indices[0], calls.locate(distinct, query=pattern)


def sum_by_slot(terms: Tensor, slots: Tensor, count: int) -> Tensor:
    """Add each term into its slot, one of `count`."""
    return calls.to_dense(Pattern(None, slots[None], (count,), VALID), terms)


def in_chunks(reduce: Callable[..., Tensor], values: Tensor) -> Tensor:
    """Apply a sum or a norm to all of `values`, with the same bits on any number of threads.

    PyTorch cuts one long reduction by the number of threads, but never one of several. So the
    values are reduced in chunks of a fixed size first.
    """
    values, size = values.flatten(), SERIAL_ELEMENTS // 2
    while values.shape[0] >= SERIAL_ELEMENTS and not is_gpu(values):
        chunks, rest = values.tensor_split([values.shape[0] // size * size])
        values = torch.cat([reduce(chunks.view(-1, size), dim=1), rest])
    return reduce(values)


class Segments:
    """Any segments, in primitives and dense calls. This is the reference of the other two ways.

    `values` has every stored element, `count` is the number of segments, and `length` the number
    of elements in each, stored or not. The result is dense when at most one sparse dimension is
    left, unless `is_sparse` is given. With `keeps_tail`, which only sums take, the dense dimensions
    stay in `values`; those that are reduced must have size 1.
    """

    keys: Tensor | None = None  # the position of each segment in a sparse result
    tail = 0

    def __init__(
        self, a: Parts, dim: Dims, keepdim: bool, is_sparse: bool = False, keeps_tail: bool = False
    ) -> None:
        self._describe(a, reduced_dims(dim, a.dim()), keepdim)
        self.tail = a.dense_dim * keeps_tail
        flat = elements(a, self.tail)
        self.coords, self.values = flat.pattern.indices, flat.values
        kept = [d for d in self.kept if d < a.dim() - self.tail]
        self.slots = ravel(self.coords, a.shape, kept)
        self.count = math.prod(a.shape[d] for d in kept)
        if is_sparse or sum(d < a.dim() - a.dense_dim for d in kept) > 1:
            self.keys, self.slots = compacted(self.slots, self.count)
            self.count = self.keys.shape[0]

    def _describe(self, a: Parts, reduced: list[int], keepdim: bool) -> None:
        self.operand, self.reduced, self.keepdim = a, reduced, keepdim
        self.kept = [d for d in range(len(a.shape)) if d not in reduced]
        self.length = math.prod([a.shape[d] for d in reduced])

    def sum(self, terms: Tensor) -> Tensor:
        """Sum one term for each stored element, by segment."""
        return sum_by_slot(terms, self.slots, self.count)

    def spread(self, vector: Tensor) -> Tensor:
        """Give each stored element its segment's element of `vector`."""
        return calls.gather(vector, self.slots)

    def positions(self) -> Tensor:
        """Return where each stored element lies in its segment."""
        return ravel(self.coords, self.operand.shape, self.reduced)

    def unstored(self) -> Tensor:
        """Count the elements of each segment that are not stored. There must be no duplicates."""
        return self.length - self.sum(torch.ones_like(self.slots))

    def nonzeros(self) -> Tensor:
        """Count the nonzero elements of each segment."""
        return self.sum(self.values.bool().long())

    def powers(self, values: Tensor, order: float) -> Tensor:
        """Sum ``abs(values) ** order`` by segment. Zeros are left out, where it may be singular."""
        if order == 2:
            return self.sum((values * values.conj()).real)
        sizes = values.abs()
        if order == 1:
            return self.sum(sizes)
        return self.sum(sizes.where(is_nonzero := sizes != 0, 1).pow(order) * is_nonzero)

    def extreme(self, values: Tensor, kind: str) -> Tensor:
        """Return the "amax" or "amin" of each segment, unstored zeros included. No gradient."""
        terms = values.byte() if values.dtype is torch.bool else values.detach()  # as CUDA needs
        top = terms.new_zeros(self.count)
        top.scatter_reduce_(0, self.slots, terms, kind, include_self=False)
        bound = (torch.maximum if kind == "amax" else torch.minimum)(top, top.new_zeros(()))
        return torch.where(self.unstored() > 0, bound, top).to(values.dtype)

    def reaches(self, values: Tensor, top: Tensor) -> Tensor:
        """Return which values equal their segment's extreme. A NaN always does."""
        return (values == self.spread(top)) | values.isnan()

    def first_extreme(self, kind: str) -> tuple[Tensor, Tensor]:
        """Return each segment's extreme and the first position that has it. No gradient."""
        slots, length, positions = self.slots, self.length, self.positions()
        top = self.extreme(self.values, kind)
        # In sorted order, the entries before a segment's first gap are those at their own rank.
        both = Pattern(None, torch.stack([slots, positions]), (self.count, length), VALID)
        order, counts = calls.sort(both)[1], length - self.unstored()
        ranks = torch.arange(len(order), device=top.device)
        ranks = torch.empty_like(order).scatter_(0, order, ranks)
        gap = self.sum((positions == ranks - (counts.cumsum(0) - counts)[slots]).long())
        candidates = positions.where(self.reaches(self.values, top), length)
        return top, gap.where(top == 0, length).scatter_reduce_(0, slots, candidates, "amin")

    def result(self, reduced: Tensor) -> Array:
        """Build the tensor that has `reduced` at the segments, and 0 where there is none."""
        a = self.operand
        dims = range(len(a.shape)) if self.keepdim else self.kept
        shape = tuple([a.shape[d] if d in self.kept else 1 for d in dims])
        if self.keys is None:
            return unmarked_view(reduced, shape)  # type: ignore[no-any-return]
        sparse_dim = a.dim() - a.dense_dim
        leading = shape[: sum(d < a.dim() - self.tail for d in dims)]
        values = reduced.reshape(self.count, *shape[len(leading) :])
        parts = from_coordinates(unravel(self.keys, leading), values, leading, COALESCED)
        target = a.format._replace(dense_dim=sum(d >= sparse_dim for d in dims))
        has_matrix = {sparse_dim - 2, sparse_dim - 1} <= {*self.kept}
        if not (has_matrix or (self.keepdim and not a.block)):
            target = target._replace(layout=COO, block=())
        return convert(parts, target).canonical()


class Everything(Segments):
    """The one segment of a reduction over all dimensions, which follows no index."""

    def __init__(self, a: Parts, keepdim: bool) -> None:
        self._describe(a, list(range(a.dim())), keepdim)
        self.values, self.count = a.values.flatten(), 1

    def sum(self, terms: Tensor) -> Tensor:
        return in_chunks(functools.partial(torch.sum, dtype=terms.dtype), terms)

    def spread(self, vector: Tensor) -> Tensor:
        return vector

    def unstored(self) -> Tensor:
        return torch.full((), self.length - len(self.values), device=self.values.device)

    def nonzeros(self) -> Tensor:
        return self.values.count_nonzero()

    def extreme(self, values: Tensor, kind: str) -> Tensor:
        if not len(values):
            return values.new_zeros(())
        top = getattr(values.detach(), kind)()
        bound = torch.maximum if kind == "amax" else torch.minimum
        return bound(top, top.new_zeros(())) if len(values) < self.length else top  # type: ignore[no-any-return]


class Lines(Segments):
    """The rows or the columns of a real matrix, reduced by the CPU's row kernels."""

    def __init__(self, a: Parts, dim: int, keepdim: bool) -> None:
        self._describe(a, [dim], keepdim)
        self.values, self.count = a.values, a.shape[1 - dim]
        self.pattern, self.axis = a.pattern, dim ^ (a.layout is not CSC)

    def reduce(
        self, values: Tensor, how: Reduction, details: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Run `rows.reduce` along these lines."""
        return rows.reduce(self.pattern, values, self.axis, how, details=details)

    def sum(self, terms: Tensor) -> Tensor:
        return rows.total(self.pattern, terms, self.axis)

    def spread(self, vector: Tensor) -> Tensor:
        return rows.spread(self.pattern, vector, self.axis)

    def positions(self) -> Tensor:
        return elements(self.operand).pattern.indices[self.reduced[0]]

    def unstored(self) -> Tensor:
        return self.length - self.reduce(self.values, Reduction.ENTRIES)[0]

    def nonzeros(self) -> Tensor:
        return self.reduce(self.values, Reduction.NONZEROS)[0]

    def powers(self, values: Tensor, order: float) -> Tensor:
        if order not in (1, 2):
            return super().powers(values, order)
        totals = self.reduce(values, Reduction.MAGNITUDES if order == 1 else Reduction.SQUARES)[0]
        return stand_in(super().powers(values, order), totals) if is_tracked(values) else totals

    def extreme(self, values: Tensor, kind: str) -> Tensor:
        return self.reduce(values, _EXTREMES[kind])[0].to(values.dtype)

    def first_extreme(self, kind: str) -> tuple[Tensor, Tensor]:
        a = self.operand.with_values(self.values.detach()).canonical()
        top, first = rows.reduce(a.pattern, a.values, self.axis, _EXTREMES[kind], details=True)
        return top.to(self.values.dtype), first


def has_lines(a: Parts) -> bool:
    """Return True if the row kernels can reduce `a` along one dimension."""
    return (
        a.is_matrix
        and a.layout not in BLOCKED
        and not a.values.dtype.is_complex
        and rows.serves(a.pattern)
        and (a.pattern.pointers is not None or rows.is_modest(a.shape[0], a.pattern))
    )


def grouped(a: Parts, dim: Dims, keepdim: bool) -> Segments:
    """Return the segments of a reduction of `a` over `dim`."""
    reduced = reduced_dims(dim, len(a.shape))
    if len(reduced) == len(a.shape):
        return Everything(a, keepdim)
    return Lines(a, reduced[0], keepdim) if has_lines(a) else Segments(a, dim, keepdim)

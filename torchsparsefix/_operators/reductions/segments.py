"""The stored elements of a tensor, grouped by the element of a reduction that they go to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd.dense import LARGE_GRADIENT_BYTES
from ..._dispatch.promotion import Array
from ..._layouts.convert import convert
from ..._layouts.elements import elements
from ..._layouts.parts import COO, Parts, from_coordinates
from ..._primitives import calls
from ..._primitives.facts import VALID
from ..._primitives.indexing import ravel, unravel
from ..._primitives.pattern import COALESCED, Pattern
from ..._torch.arrays import unmarked_view

Dims = int | Sequence[int] | None


def result_dtype(function: Callable[..., Tensor], a: Parts, *args: Any, **options: Any) -> Any:
    """The dtype of a dense reduction. It raises what that raises for bad arguments."""
    sample = torch.zeros([min(size, 1) for size in a.shape], dtype=a.dtype, device="cpu")
    return function(sample, *args, **options).dtype


def reduced_dims(dim: Dims, dims: int) -> list[int]:
    """The dimensions that a valid `dim` argument names. None and () name all."""
    named = [dim] if isinstance(dim, int) else dim
    return sorted(x % dims for x in named) if named and dims else list(range(dims))


def require_modest_gradient(like: Tensor) -> None:
    if like.numel() * like.itemsize > LARGE_GRADIENT_BYTES:
        raise RuntimeError(
            f"PyTorch's gradient of this reduction is a dense {tuple(like.shape)} tensor. Call it "
            "in `with torchsparsefix.sparse_mode():` for a sparse one, or detach() the operand."
        )


def refuse_huge_gradient(a: Tensor, *args: Any, **options: Any) -> None:
    """For the reductions whose formula in PyTorch forms a dense gradient."""
    if a.requires_grad and torch.is_grad_enabled():
        require_modest_gradient(a)


def compacted(keys: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The distinct keys below `size` in order, and where each of `keys` is among them."""
    pattern = Pattern(None, keys[None], (size,), VALID)
    distinct = calls.sort(pattern)[0]
    return distinct.indices[0], calls.locate(distinct, query=pattern)


def sum_by_slot(terms: Tensor, slots: Tensor, count: int) -> Tensor:
    return calls.to_dense(Pattern(None, slots[None], (count,), VALID), terms)


class Segments:
    """`values` has every stored element, and `slots` says to which of `count` results it goes.

    The result is dense when at most one sparse dimension is left, unless `is_sparse` is given.
    """

    def __init__(self, a: Parts, dim: Dims, keepdim: bool, is_sparse: bool = False) -> None:
        self.operand, self.keepdim = a, keepdim
        self.reduced = reduced_dims(dim, a.dim())
        self.kept = [d for d in range(a.dim()) if d not in self.reduced]
        self.length = math.prod(a.shape[d] for d in self.reduced)
        self.sparse_dim = a.dim() - a.dense_dim
        flat = elements(a, 0)
        self.coords, self.values = flat.pattern.indices, flat.values
        self.slots = ravel(self.coords, a.shape, self.kept)
        self.count = math.prod(a.shape[d] for d in self.kept)
        self.keys: Tensor | None = None
        if is_sparse or sum(d < self.sparse_dim for d in self.kept) > 1:
            self.keys, self.slots = compacted(self.slots, self.count)
            self.count = self.keys.shape[0]

    def sum(self, terms: Tensor) -> Tensor:
        return sum_by_slot(terms, self.slots, self.count)

    def unstored(self) -> Tensor:
        """How many elements of each segment are not stored. The operand must have no repeats."""
        return self.length - self.sum(torch.ones_like(self.slots))

    def extreme(self, values: Tensor, kind: str) -> Tensor:
        """The "amax" or "amin" of each segment, its unstored zeros included. No gradient."""
        top = values.new_zeros(self.count)
        top.scatter_reduce_(0, self.slots, values.detach(), kind, include_self=False)
        bound = (torch.maximum if kind == "amax" else torch.minimum)(top, top.new_zeros(()))
        return torch.where(self.unstored() > 0, bound, top)

    def result(self, reduced: Tensor) -> Array:
        """The tensor that has `reduced` at the segments, and 0 where there is none."""
        a = self.operand
        dims = list(range(a.dim())) if self.keepdim else self.kept
        shape = tuple(a.shape[d] if d in self.kept else 1 for d in dims)
        if self.keys is None:
            return unmarked_view(reduced, shape)  # type: ignore[no-any-return]
        parts = from_coordinates(unravel(self.keys, shape), reduced, shape, COALESCED)
        target = a.format._replace(dense_dim=sum(d >= self.sparse_dim for d in dims))
        has_matrix = {self.sparse_dim - 2, self.sparse_dim - 1} <= {*self.kept}
        if not (has_matrix or (self.keepdim and not a.block)):
            target = target._replace(layout=COO, block=())
        return convert(parts, target).canonical()

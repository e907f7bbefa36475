"""The primitives as Python callables, and the small compositions that every layer needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .facts import CANONICAL
from .recording import differentiable

_ops = torch.ops.sparsefix
sort = _ops._sort.default
transpose = _ops._transpose.default
locate = _ops._locate.default
scatter_add = _ops._scatter_add.default
gather = differentiable("_gather")
segment_sum = differentiable("_segment_sum")
merge = differentiable("_merge")
to_dense = differentiable("_to_dense")
spmm = differentiable("_spmm")
spmm_extreme = differentiable("_spmm_extreme")
sddmm = differentiable("_sddmm")
spgemm = differentiable("_spgemm")
sparse_dot = differentiable("_sparse_dot")


def check(pointers: Tensor | None, indices: Tensor, shape: tuple[int, ...]) -> bool:
    return _ops._check.default(pointers, indices, shape) & CANONICAL == CANONICAL


def packed_copy(array: Tensor) -> Tensor:
    """With contiguous strides even for a single element, where PyTorch's checker looks too."""
    return array.clone(memory_format=torch.contiguous_format)


class Pattern(NamedTuple):
    """The three arguments that stand for a pattern: see ``schemas.py``."""

    pointers: Tensor | None
    indices: Tensor
    shape: tuple[int, ...]

    def like(self, pointers: Tensor, indices: Tensor) -> "Pattern":
        """A pattern of this form and shape, from the arrays that a primitive returned."""
        return Pattern(None if self.pointers is None else pointers, indices, self.shape)

    def copy(self) -> "Pattern":
        pointers = None if self.pointers is None else packed_copy(self.pointers)
        return Pattern(pointers, packed_copy(self.indices), self.shape)


def coalesced(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    """The canonical pattern and its sums, in new arrays."""
    pointers, indices, order, offsets = sort(*pattern)
    return pattern.like(pointers, indices), segment_sum(values, order, offsets)


def canonical(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    """As `coalesced`, but hands back its arguments when they are canonical already."""
    has_data = type(pattern.indices) is Tensor  # a traced pattern cannot be looked at
    return (pattern, values) if has_data and check(*pattern) else coalesced(pattern, values)


def transposed(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    pointers, indices, order = transpose(*pattern)
    return Pattern(pointers, indices, pattern.shape[::-1]), gather(values, order)


def sample(pattern: Pattern, values: Tensor, query: Pattern) -> Tensor:
    """What a canonical pattern holds at each entry of `query`; zero where it stores nothing."""
    return gather(values, locate(*pattern, *query))

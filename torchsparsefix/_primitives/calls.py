"""The primitives as Python callables, and the small compositions that every layer needs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import schemas  # noqa: F401  (defines the operators)

_ops = torch.ops.sparsefix
check = _ops._check.default
sort = _ops._sort.default
transpose = _ops._transpose.default
locate = _ops._locate.default
gather = _ops._gather.default
segment_sum = _ops._segment_sum.default
merge = _ops._merge.default
to_dense = _ops._to_dense.default
scatter_add = _ops._scatter_add.default
spmm = _ops._spmm.default
spmm_extreme = _ops._spmm_extreme.default
sddmm = _ops._sddmm.default
spgemm = _ops._spgemm.default
sparse_dot = _ops._sparse_dot.default

_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd records what is done with `tensor`. Inside a backend kernel it does not."""
    return tensor.requires_grad and torch.is_grad_enabled() and not _is_excluded(_AUTOGRAD)


class Pattern(NamedTuple):
    """The three arguments that stand for a pattern: see ``schemas.py``."""

    pointers: Tensor | None
    indices: Tensor
    shape: Sequence[int]

    def like(self, pointers: Tensor, indices: Tensor) -> "Pattern":
        """A pattern of this form and shape, from the arrays that a primitive returned."""
        return Pattern(None if self.pointers is None else pointers, indices, self.shape)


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

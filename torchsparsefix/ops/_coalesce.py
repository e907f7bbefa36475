"""The canonical form of a sparse tensor, with or without its stored zeros."""

from torch import Tensor

from .._layouts.autograd import unwrap, wrap
from .._layouts.parts import COO, Parts
from .._primitives import calls
from .._primitives.calls import Pattern


def coalesce(a: Tensor) -> Tensor:
    parts = unwrap(a)
    if a.layout is not COO or a.is_coalesced():  # likely to be canonical, so worth a look
        parts = parts.validated()
    if parts.is_canonical:
        return wrap(parts.with_values(calls.packed_copy(parts.values)).with_own_pattern())
    return wrap(parts.coalesced())


def eliminate_zeros(a: Tensor) -> Tensor:
    parts = unwrap(a).canonical()
    nonzero = parts.values != 0
    if nonzero.dim() > 1:
        nonzero = nonzero.flatten(1).any(1)
    kept = nonzero.nonzero()[:, 0]
    pointers, indices, shape = parts.pattern
    if pointers is not None:
        kept_before = pointers.new_zeros(nonzero.shape[0] + 1)
        kept_before[1:] = nonzero.cumsum(0)
        pointers = kept_before[pointers]
    pattern = Pattern(pointers, indices.index_select(-1, kept), shape)
    return wrap(Parts(parts.layout, parts.shape, pattern, calls.gather(parts.values, kept), True))

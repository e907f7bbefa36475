"""Batched compressed layouts store one count for all batches, so shorter ones get zeros."""

import math
import warnings

import torch

from .._primitives import calls
from .._primitives.indexing import compress, coordinates, expand, ranges, ravel
from .parts import Parts


def padded(parts: Parts) -> Parts:
    """Store zeros at the first free positions of each shorter canonical batch, and warn."""
    pointers, indices, shape = parts.pattern.pointers, parts.pattern.indices, parts.pattern.shape
    if pointers is None or len(parts.shape) == 2 or indices.shape[0] == 0:
        return parts
    if not parts.is_flagged:  # it keeps an operand's entries, whose counts are equal
        return parts
    rows = shape[0] // math.prod(parts.batch)
    starts = pointers[::rows].long()
    counts = starts.diff()
    missing = counts.max() - counts
    if not missing.any():
        return parts
    warnings.warn(  # from one place, so that Python shows it once
        "The matrices of this compressed batch store different numbers of entries, so the shorter "
        "ones were padded with stored zeros. Softmax, attention and reduce= count those. "
        "A COO batch needs no padding: call to_sparse() on the operands first.",
        stacklevel=1,
    )
    # Counted from its batch's first position, an entry's position less its rank is the number of
    # free positions before it. A search in those finds how many entries precede each free one.
    count = indices.shape[0]
    rank = torch.arange(count, device=indices.device) - starts[expand(starts, count)]
    free_before = ravel(coordinates(pointers, indices), shape) - rank
    origins = torch.arange(counts.shape[0], device=indices.device) * (rows * shape[1])
    batch, wanted = ranges(origins, missing)
    keys = wanted + torch.searchsorted(free_before, wanted, right=True) - starts[batch]
    arrays = compress(keys // shape[1], shape[0]), keys % shape[1]
    extra = parts.pattern.like(arrays[0].to(indices.dtype), arrays[1].to(indices.dtype))
    zeros = parts.values.new_zeros(keys.shape[0], *parts.values.shape[1:])
    merged = calls.merge(parts.pattern, parts.values, extra, zeros, intersect=False)
    return parts.with_entries(*merged)

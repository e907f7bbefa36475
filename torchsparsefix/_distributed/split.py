"""A matrix as consecutive row shards that hold about equally many entries."""

import itertools

import torch
from torch import Tensor

from .._dispatch.direct import direct, require_tensors
from .._dispatch.promotion import Array
from .._dispatch.record import Operator
from .._layouts.parts import CSR, Parts
from .._primitives.pattern import COALESCED, Pattern
from .product import as_csr


def _cuts(pointers: Tensor, count: int) -> Tensor:
    """For each multiple of entries / `count`, the row boundary that is nearest to it."""
    scaled = pointers.long() * count
    targets = torch.arange(count + 1, device=pointers.device) * pointers[-1]
    above = torch.searchsorted(scaled, targets)
    below = (above - 1).clamp_min(0)
    cuts = torch.where(targets - scaled[below] < scaled[above] - targets, below, above)
    cuts[-1] = pointers.shape[0] - 1  # any empty rows at the end
    return cuts


def _shards(a: Array, count: int) -> list[Parts]:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"argument 'shards' must be a positive integer, not {count!r}")
    parts = as_csr(a).canonical()
    pointers, columns, width = parts.pattern.pointers, parts.pattern.indices, parts.shape[1]
    assert pointers is not None
    cuts = _cuts(pointers, count)
    sizes = pointers[cuts].diff().tolist()
    shards = []
    for (first, last), indices, values in zip(
        itertools.pairwise(cuts.tolist()),
        columns.split(sizes),
        parts.values.split(sizes),
        strict=True,
    ):
        shape = (last - first, width)
        pattern = Pattern(pointers[first : last + 1] - pointers[first], indices, shape, COALESCED)
        shards.append(Parts(CSR, shape, pattern, values.clone()))
    return shards


_split = direct(Operator("split_rows", _shards, sorts=True), ("a",))


def row_shards(a: Tensor, count: int) -> list[Tensor]:
    require_tensors(a=a)
    return _split(a, count)  # type: ignore[no-any-return]

"""Index arithmetic on patterns, in dense torch calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def expand(offsets: Tensor, count: int) -> Tensor:
    """Return the segment of each of `count` entries, from valid segment offsets."""
    return torch.repeat_interleave(offsets.diff().long(), output_size=count)


def compress(segments: Tensor, count: int) -> Tensor:
    """Return the offsets of `count` segments, from the sorted segment of each entry."""
    bounds = torch.arange(count + 1, device=segments.device)
    return torch.searchsorted(segments.contiguous(), bounds)


def coordinates(pointers: Tensor | None, indices: Tensor) -> Tensor:
    """Return a valid pattern's coordinates, in the order of its entries."""
    if pointers is None:
        return indices
    return torch.stack([expand(pointers, indices.shape[0]), indices.long()])


def ravel(coords: Any, shape: Sequence[int], dims: Sequence[int] | None = None) -> Tensor:
    """Turn coordinates into row-major positions within `dims`, by default all. They fit int64."""
    dims = range(len(shape)) if dims is None else dims
    if not dims:
        return coords.new_zeros(coords.shape[1])
    keys = coords[dims[0]]
    for dim in dims[1:]:
        keys = torch.add(coords[dim], keys, alpha=shape[dim])
    return keys


def unravel(keys: Tensor, shape: Sequence[int]) -> Tensor:
    """Turn row-major positions into coordinates."""
    coords = keys.new_empty(len(shape), keys.shape[0])
    if keys.shape[0]:
        for dim in range(len(shape) - 1, 0, -1):
            coords[dim] = keys % shape[dim]
            keys = keys // shape[dim]
        coords[:1] = keys
    return coords


def find(keys: Tensor, queries: Tensor) -> Tensor:
    """Return where each query is among the sorted `keys`, or -1."""
    slots = torch.searchsorted(keys, queries)
    found = torch.cat([keys, keys.new_full((1,), -1)])[slots] == queries
    return slots.where(found, -1)


def concatenated(arrays: Sequence[Tensor]) -> Tensor:
    """Concatenate values. `torch.cat` would cut an empty vector's gradient out of the graph."""
    return torch.cat([x[None] for x in arrays], 1)[0]


def ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """List ranges in turn: each number's range ``i``, and ``starts[i]``, ``starts[i] + 1``, ..."""
    owner = torch.repeat_interleave(counts)
    shift = starts - (counts.cumsum(0) - counts)
    return owner, torch.arange(owner.shape[0], device=owner.device) + shift[owner]

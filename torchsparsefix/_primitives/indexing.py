"""Index arithmetic on patterns, in dense torch calls."""

from collections.abc import Sequence

import torch
from torch import Tensor


def expand(offsets: Tensor, count: int) -> Tensor:
    """The segment of each of `count` entries, from valid segment offsets."""
    return torch.repeat_interleave(offsets.diff().long(), output_size=count)


def compress(segments: Tensor, count: int) -> Tensor:
    """The offsets of `count` segments, from the sorted segment of each entry."""
    bounds = torch.arange(count + 1, device=segments.device)
    return torch.searchsorted(segments.contiguous(), bounds)


def coordinates(pointers: Tensor | None, indices: Tensor) -> Tensor:
    """A valid pattern's coordinates, in its own order."""
    if pointers is None:
        return indices
    return torch.stack([expand(pointers, indices.shape[0]), indices.long()])


def ravel(coords: Tensor, shape: Sequence[int]) -> Tensor:
    """Row-major positions. They fit int64, because torch refuses larger shapes."""
    if not shape:
        return coords.new_zeros(coords.shape[1])
    keys = coords[0]
    for dim in range(1, len(shape)):
        keys = torch.add(coords[dim], keys, alpha=shape[dim])
    return keys


def unravel(keys: Tensor, shape: Sequence[int]) -> Tensor:
    coords = keys.new_empty(len(shape), keys.shape[0])
    if keys.shape[0]:
        for dim in range(len(shape) - 1, 0, -1):
            coords[dim] = keys % shape[dim]
            keys = keys // shape[dim]
        coords[:1] = keys
    return coords


def ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each ``i`` repeated ``counts[i]`` times, beside ``starts[i]``, ``starts[i] + 1``, ..."""
    owner = torch.repeat_interleave(counts)
    shift = starts - (counts.cumsum(0) - counts)
    return owner, torch.arange(owner.shape[0], device=owner.device) + shift[owner]

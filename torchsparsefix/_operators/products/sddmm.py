"""``x @ y`` at the positions that a sparse pattern stores."""

from typing import Any

import torch
from torch import Tensor

from ..._dispatch.promotion import Array, always, require_same_device, shared
from ..._dispatch.record import operator
from ..._layouts.convert import convert
from ..._layouts.elements import broadcast, broadcast_shapes, elements, with_dims
from ..._layouts.parts import CSC, Parts, Shape
from ..._primitives import calls
from ..._primitives.facts import VALID
from ..._primitives.indexing import ravel
from ..._primitives.pattern import Pattern
from ..conversion.layouts import require_sparse


@operator(
    "sddmm",
    schemas=["sddmm(Tensor pattern, Tensor x, Tensor y)"],
    autocast=always,
    has_masks=True,
    title="`ops.sddmm`",
)
def sddmm(pattern: Parts, x: Array, y: Array) -> Parts:
    """Return ``x @ y`` on the coalesced pattern, which broadcasts with their batches."""
    require_sparse("pattern", pattern)
    shape = sampled_shape(pattern, x, y)
    parts = convert(broadcast(pattern, shape), pattern.format).canonical()
    return parts.with_values(samples(parts, x, y))


def sampled_shape(pattern: Parts, x: Array, y: Array) -> Shape:
    """Return the shape of ``x @ y`` with the pattern's batches, or refuse the operands."""
    if isinstance(x, Parts) or isinstance(y, Parts):
        raise NotImplementedError("x and y must be dense")
    require_same_device(pattern, x)
    shared(x, y)
    if (
        min(pattern.dim(), x.dim(), y.dim()) < 2
        or x.shape[-1] != y.shape[-2]
        or pattern.shape[-2:] != (x.shape[-2], y.shape[-1])
    ):
        raise RuntimeError(
            f"x of shape {tuple(x.shape)} times y of shape {tuple(y.shape)} "
            f"does not give the pattern's shape {tuple(pattern.shape)}"
        )
    batch = broadcast_shapes(broadcast_shapes(x.shape[:-2], y.shape[:-2]), pattern.shape[:-2])
    return (*batch, *pattern.shape[-2:])


def samples(parts: Parts, x: Any, y: Any) -> Tensor:
    """Return ``x @ y`` at each stored element of `parts`, in the shape of its values."""
    y = y.mT
    if parts.is_matrix:
        return calls.sddmm(parts.pattern, *((y, x) if parts.layout is CSC else (x, y)))
    *batch_coords, rows, cols = elements(parts, 0).pattern.indices
    lines = torch.stack([_lines(batch_coords, rows, x), _lines(batch_coords, cols, y)])
    x, y = x.flatten(0, -2), y.flatten(0, -2)
    values = calls.sddmm(Pattern(None, lines, (x.shape[0], y.shape[0]), VALID), x, y)
    return values.reshape(parts.values.shape)


def _lines(batch_coords: list[Tensor], line: Tensor, dense: Tensor) -> Tensor:
    """Return each entry's row of `dense` with the batches stacked."""
    sizes = with_dims(dense.shape[:-1], len(batch_coords) + 1)
    varying = [dim for dim in range(len(batch_coords)) if sizes[dim] != 1]
    coords = torch.stack([*(batch_coords[dim] for dim in varying), line])
    return ravel(coords, [*(sizes[dim] for dim in varying), sizes[-1]])

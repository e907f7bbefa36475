"""``x @ y`` at the positions that a sparse pattern stores."""

import torch
from torch import Tensor

from ..._dispatch.promotion import Array, always, require_same_device, shared
from ..._dispatch.record import operator
from ..._layouts.convert import convert
from ..._layouts.elements import broadcast, broadcast_shapes, elements, with_dims
from ..._layouts.parts import COO, CSC, CSR, Parts
from ..._primitives import calls
from ..._primitives.facts import VALID
from ..._primitives.indexing import ravel
from ..._primitives.pattern import Pattern
from ..conversion.layouts import require_sparse


@operator(
    "sddmm",
    schemas=["sddmm(Tensor pattern, Tensor x, Tensor y)"],
    autocast=always,
    masks=1,
    title="`ops.sddmm`",
)
def sddmm(pattern: Parts, x: Array, y: Array) -> Parts:
    require_sparse("pattern", pattern)
    if isinstance(x, Parts) or isinstance(y, Parts):
        raise RuntimeError("x and y must be dense")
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
    parts = convert(broadcast(pattern, (*batch, *pattern.shape[-2:])), pattern.format).canonical()
    y = y.mT
    if not batch and parts.values.dim() == 1 and parts.layout in (COO, CSR, CSC):
        values = calls.sddmm(parts.pattern, *((y, x) if parts.layout is CSC else (x, y)))
    else:
        *batch_coords, rows, cols = elements(parts, 0).pattern.indices
        lines = torch.stack([_lines(batch_coords, rows, x), _lines(batch_coords, cols, y)])
        x, y = x.flatten(0, -2), y.flatten(0, -2)
        values = calls.sddmm(Pattern(None, lines, (x.shape[0], y.shape[0]), VALID), x, y)
        values = values.reshape(parts.values.shape)
    return parts.with_values(values)


def _lines(batch_coords: list[Tensor], line: Tensor, dense: Tensor) -> Tensor:
    """For each entry, its row of `dense` with the batches stacked."""
    sizes = with_dims(dense.shape[:-1], len(batch_coords) + 1)
    own = [dim for dim in range(len(batch_coords)) if sizes[dim] != 1]
    coords = torch.stack([*(batch_coords[dim] for dim in own), line])
    return ravel(coords, [*(sizes[dim] for dim in own), sizes[-1]])

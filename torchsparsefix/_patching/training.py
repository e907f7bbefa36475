"""What gradient clipping and PyTorch's broadcasting formulas ask of a sparse tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._layouts.parts import (
    Unsupported,
    from_coordinates,
    put_together,
    stored_values,
    take_apart,
)
from .._primitives import calls
from ..ops._operands import Number
from .destination import overlaps_itself, store
from .table import COO_KEYS, override


@override("linalg_vector_norm")
def vector_norm(
    a: Tensor,
    order: Number = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if dim is not None:
        raise Unsupported
    values = take_apart(a).canonical().values.flatten()
    if values.numel() < a.numel():
        values = torch.nn.functional.pad(values, (0, 1))  # one zero stands for all the unstored
    norm = torch.linalg.vector_norm(values, order, dtype=dtype)
    return norm.reshape([1] * a.dim()) if keepdim else norm


@override("clamp_", "clamp_min_")
def clamp_(a: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    """Keeps the entries, so that ``grad.data.clamp_()`` reaches ``grad``."""
    if not ((low or 0) <= 0 <= (high or 0)):
        raise RuntimeError(f"clamping to [{low}, {high}] would change a sparse tensor's zeros")
    parts = take_apart(a)
    *_, order, offsets = calls.sort(*parts.pattern)
    values = parts.values.new_zeros(parts.values.shape)
    values[order[offsets[:-1]]] = calls.segment_sum(parts.values, order, offsets).clamp_(low, high)
    own = stored_values(a)
    if overlaps_itself(own):
        return store(a, put_together(parts.with_values(values).with_own_pattern()))
    own.copy_(values.view(own.shape))
    return a


@override("clamp_max_")
def clamp_max_(a: Tensor, high: float) -> Tensor:
    return clamp_(a, None, high)


@override("view", keys=COO_KEYS)
def view(a: Tensor, shape: Sequence[int]) -> Tensor:
    """Drops leading dimensions of size 1, as the gradient of a broadcast operand needs."""
    dropped = a.dim() - len(shape)
    if not 0 <= dropped <= a.sparse_dim() or a.shape != (*[1] * dropped, *shape):
        raise Unsupported
    _, _, (_, coords, sizes), values, is_canonical = take_apart(a).validated()
    return put_together(from_coordinates(coords[dropped:], values, sizes[dropped:], is_canonical))

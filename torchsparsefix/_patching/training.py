"""What gradient clipping and PyTorch's broadcasting formulas ask of a sparse tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._layouts.elements import regroup
from .._layouts.parts import Unsupported, put_together, stored_values, take_apart
from .._primitives import calls
from ..ops._operands import Number
from ..ops._to_dense import densify
from .destination import overlaps_itself, store
from .table import override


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


@override("view")
def view(a: Tensor, shape: Sequence[int]) -> Tensor:
    """Drops leading dimensions of size 1 from the gradient of a broadcast operand.

    The result is no true view, so outside a backward pass the call stays refused. A vector's
    gradient comes out dense, which every optimizer and formula takes.
    """
    dropped = a.dim() - len(shape)
    in_backward = torch._C._current_graph_task_id() >= 0
    if not in_backward or dropped < 1 or a.shape != (*[1] * dropped, *shape):
        raise Unsupported
    parts = regroup(take_apart(a), [[dim] for dim in range(dropped, a.dim())])
    return densify(parts) if len(shape) < 2 else put_together(parts)

"""What clipping, loss scaling and PyTorch's broadcasting formulas ask of a sparse gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._layouts.elements import regroup
from .._layouts.parts import Unsupported, put_together, take_apart
from .._primitives import calls
from ..ops._operands import Number, require_plain
from ..ops._to_dense import densify
from .destination import store, writable_values
from .table import AUTOGRAD_KEYS, override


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
    own, parts = writable_values(a), take_apart(a)
    *_, order, offsets = calls.sort(*parts.pattern)
    values = parts.values.new_zeros(parts.values.shape)
    values[order[offsets[:-1]]] = calls.segment_sum(parts.values, order, offsets).clamp_(low, high)
    if own is None:
        return store(a, put_together(parts.with_values(values).with_own_pattern()))
    own.copy_(values.view(own.shape))
    return a


@override("clamp_max_")
def clamp_max_(a: Tensor, high: float) -> Tensor:
    return clamp_(a, None, high)


@override("embedding_sparse_backward", keys=AUTOGRAD_KEYS, takes_stock=True)
def embedding_gradient(stock: Callable[[], Tensor], grad: Tensor, *args: Any) -> Tensor:
    """Stock's values are a view of `grad`, which two tables whose outputs are added both get.

    `GradScaler` and clipping write into the values, and would change those shared ones twice.
    """
    require_plain(grad)
    return stock().clone()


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

"""Where dense tensors meet sparse gradients, and sparse tensors dense ones."""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import is_sparse
from .._stock import formulas
from .._torch.state import is_transforming
from .node import Rule, record

LARGE_GRADIENT_BYTES = 1 << 30
_warned = threading.Event()


def warn_of_dense_gradient(*arguments: Tensor, **options: Any) -> None:
    """Warn once if PyTorch's formula will give a sparse factor a huge gradient."""
    a, b = arguments[-2:]
    if not (a.requires_grad or b.requires_grad) or _warned.is_set() or not torch.is_grad_enabled():
        return
    for operand, other in ((a, b), (b, a)):
        size = operand.numel() * operand.itemsize
        dense_gradient = operand.requires_grad and is_sparse(operand) and not is_sparse(other)
        if dense_gradient and size > LARGE_GRADIENT_BYTES:
            _warned.set()
            warnings.warn(
                f"The gradient of this product's sparse {tuple(operand.shape)} operand will be a "
                f"dense tensor of {size / 2**30:.1f} GiB. For a gradient at the stored entries "
                "only, use torch.sparse.mm, torchsparsefix.ops.spmm or "
                "`with torchsparsefix.sparse_mode():`.",
                stacklevel=formulas.stack_level(),
            )


def _stand_in(ctx: Any, linked: Tensor, data: Tensor) -> Tensor:
    ctx.shape = linked.shape
    return data.detach()


_STAND_IN = Rule(_stand_in, lambda ctx, grad: (grad.reshape(ctx.shape),))


def stand_in(linked: Tensor, data: Tensor) -> Tensor:
    """Return `data`, and send its gradient to `linked`, a dense tensor with as many elements."""
    return record(_STAND_IN, linked, data)  # type: ignore[no-any-return]


def with_dense_gradient(result: Tensor) -> Tensor:
    """Let a dense result be handed a sparse gradient, as by an embedding lookup in it.

    Our node converts such a gradient itself; the dense calls that may follow it do not.
    """
    node = result.grad_fn
    if node is None or result.layout is not torch.strided or is_transforming():
        return result
    if type(node).__name__.startswith("Sparsefix"):
        return result
    return stand_in(result, result.detach())

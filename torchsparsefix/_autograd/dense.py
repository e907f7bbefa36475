"""Where dense tensors meet sparse gradients, and sparse tensors dense ones."""

import itertools
import sys
import threading
import traceback
import warnings
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import is_sparse
from .._torch.state import hide_from_compiler, is_transforming

LARGE_GRADIENT_BYTES = 1 << 30
_warned = threading.Event()


def _own_frames() -> int:
    """How deep the caller is in this package, which depends on the path that the call took."""
    frames = traceback.walk_stack(sys._getframe(1))
    callers = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return len(list(itertools.takewhile(lambda name: name.startswith("torchsparsefix."), callers)))


def warn_of_dense_gradient(*arguments: Tensor, **options: Any) -> None:
    """Warns once if PyTorch's formula will give a sparse factor a huge gradient."""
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
                stacklevel=_own_frames() + 1,
            )


class StandIn(torch.autograd.Function):
    """`data`, whose gradient goes to `linked`, a tensor with as many elements."""

    @staticmethod
    def forward(ctx: Any, linked: Tensor, data: Tensor) -> Tensor:
        ctx.shape = linked.shape
        ctx.set_materialize_grads(False)
        return data.detach()

    @staticmethod
    @hide_from_compiler
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.to_dense().reshape(ctx.shape), None


def with_dense_gradient(result: Tensor) -> Tensor:
    """Lets a dense result be handed a sparse gradient, as by an embedding lookup in it.

    A primitive sees to that itself; the dense calls that may follow one do not.
    """
    node = result.grad_fn
    if node is None or type(node).__name__.startswith("Sparsefix") or is_transforming():
        return result
    return StandIn.apply(result, result.detach())  # type: ignore[no-any-return]

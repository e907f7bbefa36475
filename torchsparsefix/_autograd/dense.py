"""Where dense tensors meet sparse gradients, and sparse tensors dense ones."""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._layouts.elements import elements
from .._layouts.parts import Parts, from_coordinates, is_sparse
from .._layouts.sampling import sample_dense
from .._primitives.facts import VALID
from .._torch.library import is_overridden
from .._torch.state import expanded_shape, is_tracked
from .saving import save
from .tensors import StandIn, wrap

# Up to this many elements, an expanded tensor may as well have a dense gradient.
_SMALL = 1 << 22

_LARGE_GRADIENT_BYTES = 1 << 30
_warned = threading.Event()


def warn_of_dense_gradient(arguments: Sequence[Tensor]) -> None:
    """Warns once if PyTorch's formula will give a sparse factor, of the last two, a huge gradient."""
    a, b = arguments[-2:]
    if not (a.requires_grad or b.requires_grad) or _warned.is_set() or not torch.is_grad_enabled():
        return
    for operand, other in ((a, b), (b, a)):
        size = operand.numel() * operand.itemsize
        dense_gradient = operand.requires_grad and is_sparse(operand) and not is_sparse(other)
        if dense_gradient and size > _LARGE_GRADIENT_BYTES:
            _warned.set()
            warnings.warn(
                f"The gradient of this product's sparse {tuple(operand.shape)} operand will be a "
                f"dense tensor of {size / 2**30:.1f} GiB. For a gradient at the stored entries "
                "only, use torch.sparse.mm, torchsparsefix.ops.spmm or "
                "`with torchsparsefix.sparse_mode():`.",
                stacklevel=4,
            )


def with_dense_gradient(result: Tensor) -> Tensor:
    """Lets a dense result be handed a sparse gradient, as by an embedding lookup in it.

    A primitive sees to that itself; the dense calls that may follow one do not.
    """
    node = result.grad_fn
    if node is None or type(node).__name__.startswith("Sparsefix"):
        return result
    return StandIn.apply(result, result.detach())  # type: ignore[no-any-return]


class _Pick(torch.autograd.Function):
    """``dense[coords]``, with a COO gradient."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, coords: Tensor) -> Tensor:
        save(ctx, coords)
        ctx.sparse_shape = tuple(dense.shape[: coords.shape[0]])
        return dense[tuple(coords)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        parts = from_coordinates(ctx.saved_tensors[0], grad, ctx.sparse_shape, VALID)
        return wrap(parts.coalesced()), None


def _densify_gradients(grads: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else grad.to_dense() for grad in grads)


def sample_factor(dense: Tensor, parts: Parts) -> Tensor:
    """As `sample_dense`, but a huge expanded tensor gets a sparse gradient, as in stock's `mul`.

    Its hooks see that gradient. `expand` sums it, and the tensor that was expanded gets it dense.
    """
    node, missing = dense.grad_fn, parts.dim() - dense.dim()
    sparse_dim = dense.dim() - parts.dense_dim
    if (
        node is None
        or dense.numel() <= _SMALL
        or node.name() != "ExpandBackward0"
        or sparse_dim < 1
        or not is_tracked(dense)
        # To drop leading dimensions, `expand`'s formula needs our `view`.
        or not (is_overridden("aten::view") or len(expanded_shape(node)) == dense.dim())
    ):
        return sample_dense(dense, parts)
    if "sparsefix" not in node.metadata:
        node.metadata["sparsefix"] = node.register_hook(_densify_gradients).id
    rows = zip(elements(parts).pattern.indices[missing:], dense.shape, strict=False)
    coords = torch.stack([row if size != 1 else torch.zeros_like(row) for row, size in rows])
    found = _Pick.apply(dense, coords)
    return found.reshape(parts.count, *parts.block, *dense.shape[sparse_dim:])  # type: ignore[no-any-return]

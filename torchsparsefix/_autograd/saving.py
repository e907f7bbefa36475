"""Saving tensors and patterns for a backward pass."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._primitives.backends import is_gpu
from .._primitives.facts import CANONICAL, FLAGGED
from .._torch.state import without_autograd

_NOTHING = contextlib.nullcontext()


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """As `save_for_backward`, and no gradient in gives none out.

    A sparse tensor may be built on arrays from inference mode, which have to be copied.
    """
    ctx.save_for_backward(
        *[x.clone() if x is not None and x.is_inference() else x for x in tensors]
    )
    ctx.set_materialize_grads(False)


def lasting(facts: int, indices: Tensor) -> int:
    """The facts to rely on in backward, by when NumPy may have written to the indices unseen.

    The CPU looks again. A GPU would have to wait, so it keeps a claim that its kernels assert.
    """
    is_in_order = facts & FLAGGED or facts & CANONICAL == CANONICAL
    return FLAGGED if is_in_order and is_gpu(indices) else 0


def backward_context() -> contextlib.AbstractContextManager[Any]:
    """Skips autograd's layers, unless the backward pass is itself recorded."""
    return _NOTHING if torch.is_grad_enabled() else without_autograd()

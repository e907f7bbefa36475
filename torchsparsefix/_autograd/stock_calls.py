"""Gradients for constructors and conversions, whose forward pass is PyTorch's own call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._layouts.convert import convert
from .._layouts.parts import COO, Format, from_coordinates
from .._layouts.tensors import take_apart
from .._primitives.indexing import unravel
from .._primitives.pattern import COALESCED
from .._torch.state import is_tracked
from .dense import stand_in
from .leaves import let_leaf_accumulate
from .node import Rule, record
from .tensors import gradient_of_values, save_outline, sum_of, wrap


def _construct(ctx: Any, values: Tensor, constructor: Callable[[], Tensor]) -> Tensor:
    tensor = constructor()
    save_outline(ctx, take_apart(tensor.detach()))
    ctx.given_shape = values.shape
    return tensor


def _convert(ctx: Any, tensor: Tensor, conversion: Callable[[], Tensor]) -> Tensor:
    ctx.format = take_apart(tensor).format
    return conversion()


_CONSTRUCT = Rule(
    _construct, lambda ctx, *args: (gradient_of_values(ctx, *args).reshape(ctx.given_shape),)
)
_CONVERT = Rule(_convert, lambda ctx, grad: (_in_format(grad, ctx.format),))


def construct(values: Tensor, constructor: Callable[[], Tensor]) -> Tensor:
    """Run a stock constructor on `values`, with a gradient that costs O(entries)."""
    tensor = record(_CONSTRUCT, values, constructor)
    if tensor.layout is not COO:  # for `with_separate_repeats`; it keeps no memory alive
        outline = values.new_empty(()).expand(values.shape)
        tensor.grad_fn.given_values = stand_in(values, outline)
    return tensor  # type: ignore[no-any-return]


def _in_format(grad: Tensor, target: Format) -> Tensor:
    """Convert all of `grad` to the operand's format. As in stock, it is not masked."""
    if grad.layout is not torch.strided:
        same = grad.layout is target.layout
        return (
            grad if same else grad.to_sparse(layout=target.layout, blocksize=target.block or None)
        )
    sparse_shape = tuple(grad.shape[: grad.dim() - target.dense_dim])
    if is_tracked(grad):  # an element that happens to be 0 has a derivative of its own
        values = grad.flatten(0, len(sparse_shape) - 1).clone()
        coords = unravel(torch.arange(values.shape[0], device=grad.device), sparse_shape)
        parts = from_coordinates(coords, values, sparse_shape, COALESCED)
    else:
        parts = take_apart(grad.to_sparse(len(sparse_shape)))
    return wrap(convert(parts, target))


def converted(tensor: Tensor, conversion: Callable[[], Tensor]) -> Tensor:
    """Run a stock conversion of the sparse `tensor`, differentiably to any order."""
    result = record(_CONVERT, tensor, conversion)
    let_leaf_accumulate(result.grad_fn, sum_of)
    return result  # type: ignore[no-any-return]

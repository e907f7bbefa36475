"""Where gradients pass between sparse tensors and their values.

Between `unwrap` and `wrap` everything is dense tensors and primitives, which autograd follows.
"""

from typing import Any

import torch
from torch import Tensor

from .._layouts.merge import accumulated
from .._layouts.padding import padded
from .._layouts.parts import COO, SPARSE, Parts
from .._layouts.sampling import sample_sparse
from .._layouts.tensors import put_together, take_apart, with_own_pattern
from .._primitives import calls
from .._primitives.backends import is_gpu
from .._primitives.facts import DISORDERED
from .._primitives.pattern import packed_copy
from .._torch.state import is_tracked, without_autograd
from .dense import stand_in
from .expanded import sample_factor
from .leaves import let_leaf_accumulate
from .node import Rule, record
from .saving import savable, save_with_pattern, saved_with_pattern


def save_outline(ctx: Any, parts: Parts) -> None:
    """Save all of `parts` but the values."""
    save_with_pattern(ctx, parts.pattern)
    ctx.outline, ctx.values_shape = (parts.layout, parts.shape), parts.values.shape


def _restored(ctx: Any, saved: Any, values: Tensor) -> Parts:
    layout, shape = ctx.outline
    return Parts(layout, shape, saved_with_pattern(ctx, saved)[0], values)


def gradient_of_values(ctx: Any, grad: Tensor, *saved: Any) -> Tensor:
    """Read `grad` at the entries that `save_outline` saved, into memory that a leaf may keep."""
    outline = torch.empty((), dtype=grad.dtype, device=grad.device).expand(ctx.values_shape)
    parts = _restored(ctx, saved, outline)
    if grad.layout in SPARSE:
        return sample_sparse(unwrap(grad), parts)
    found = sample_factor(grad, parts.validated())
    is_view = found.untyped_storage().data_ptr() == grad.untyped_storage().data_ptr()
    if is_view or found.shape != outline.shape:
        return packed_copy(found.expand(outline.shape))
    return found


def _unwrap(ctx: Any, tensor: Tensor, parts: Parts) -> Tensor:
    save_outline(ctx, parts)
    ctx.sums_repeats = False
    # As in stock, a GPU does not wait to learn whether a compressed matrix repeats a column.
    pattern = parts.pattern
    is_trusted = pattern.pointers is not None and not pattern.facts & DISORDERED
    ctx.is_trusted = is_trusted and is_gpu(parts.values)
    return parts.values.detach()


def _gradient_of_tensor(ctx: Any, grad: Tensor, *saved: Any) -> Parts:
    """Put the gradient of a tensor's values on its pattern, with one entry for each position."""
    parts = _restored(ctx, saved, grad.contiguous())
    if ctx.is_trusted:
        return parts
    if calls.is_canonical(parts.pattern):
        return parts.canonical()
    pattern, order, offsets = calls.sort(parts.pattern)
    if parts.layout is not COO and pattern.count == parts.count:
        return parts  # PyTorch's formulas pair such values by position
    if ctx.sums_repeats:
        values = calls.segment_sum(grad, order, offsets)
    else:  # repeats mean their sum, so each of them has the gradient of their position
        values = calls.gather(grad, calls.gather(order, offsets[:-1]))
    return parts.with_entries(pattern, values)


def _wrap(ctx: Any, values: Tensor, parts: Parts) -> Tensor:
    save_outline(ctx, parts)
    # The result may be changed in place, so it does not get the arrays that were saved.
    with without_autograd():
        return put_together(parts.with_entries(calls.copy(parts.pattern), values.detach()))


_UNWRAP = Rule(_unwrap, lambda *args: (wrap(_gradient_of_tensor(*args)),))
_WRAP = Rule(_wrap, lambda *args: (gradient_of_values(*args),))


def link(tensor: Tensor, parts: Parts) -> Parts:
    """Return `parts`, with values whose gradient reaches `tensor` in its own layout and pattern."""
    values = record(_UNWRAP, tensor, parts)
    if tensor.layout is not COO:
        let_leaf_accumulate(values.grad_fn, sum_of)
    return Parts(parts.layout, parts.shape, parts.pattern, values, parts.source)


def unwrap(tensor: Tensor) -> Parts:
    """Take `tensor` apart, into values whose gradient leads back to it."""
    parts = take_apart(tensor)
    return link(tensor, parts) if is_tracked(tensor) else parts


def wrap(parts: Parts) -> Tensor:
    """Build a tensor that takes over the values, and whose gradient leads back to them."""
    if len(parts.shape) > 2:
        parts = padded(parts)
    if is_tracked(parts.values):
        return record(_WRAP, parts.values, parts)  # type: ignore[no-any-return]
    return put_together(with_own_pattern(parts))


def sum_of(a: Tensor, b: Tensor) -> Tensor:
    """Add two sparse gradients, whether or not PyTorch is patched."""
    return wrap(accumulated(unwrap(a), unwrap(b)))


def with_copied_pattern(operand: Any) -> Any:
    """Relink a learnable sparse operand to a copy of its indices.

    This is for an operand that stock does not save, so that a program may change it before the
    backward pass. Our gradient needs its pattern.
    """
    tensor = operand.source if isinstance(operand, Parts) else None
    if tensor is None or not is_tracked(operand.values):
        return operand
    parts = take_apart(tensor)
    parts.pattern = calls.copy(operand.pattern)
    parts = link(tensor, savable(parts))
    parts.values = parts.values.to(operand.dtype)  # as autocast left it
    return parts


def with_separate_repeats(parts: Parts) -> Parts:
    """Relink a compressed operand for an operation that gives each repeat a separate gradient.

    A sparse gradient has one value for each position. So those gradients go straight to the values
    that the operand was constructed from, and a leaf gets their sum.
    """
    tensor = parts.source
    if tensor is None or not is_tracked(parts.values):
        return parts
    if parts.with_values(parts.values.detach()).without_repeats().count == parts.count:
        return parts
    if tensor.is_leaf:
        node: Any = parts.values.grad_fn
        while not hasattr(node, "sums_repeats"):  # behind an autocast
            node = node.next_functions[0][0]
        node.sums_repeats, node.is_trusted = True, False
        return parts
    given = getattr(tensor.grad_fn, "given_values", None)
    if given is None:
        raise RuntimeError(
            "the gradient of amax and amin over repeated columns needs a matrix that is a leaf "
            "or comes straight from its constructor; coalesce it first"
        )
    return parts.with_values(stand_in(given, parts.values.detach()))

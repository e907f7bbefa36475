"""Where gradients pass between sparse tensors and their values.

Between `unwrap` and `wrap` everything is dense tensors and primitives, which autograd follows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.calls import Pattern
from .._primitives.recording import is_tracked, save
from .leaves import let_leaf_accumulate
from .padding import padded
from .parts import COO, SPARSE, Parts, put_together, take_apart
from .sampling import sample_dense, sample_sparse


def _save(ctx: Any, parts: Parts) -> None:
    save(ctx, *parts.pattern[:2])
    ctx.description = parts.layout, parts.shape, parts.pattern.shape, parts.is_canonical
    ctx.values_shape = parts.values.shape


def _saved(ctx: Any, values: Tensor) -> Parts:
    layout, shape, grid, is_canonical = ctx.description
    pointers, indices = ctx.saved_tensors
    return Parts(layout, shape, Pattern(pointers, indices, grid), values, is_canonical)


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, parts: Parts, sum_repeats: bool) -> Tensor:
        _save(ctx, parts)
        ctx.sum_repeats = sum_repeats
        return parts.values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        parts = _saved(ctx, grad).validated()
        if parts.is_canonical:
            return wrap(parts.with_values(grad.contiguous()).with_own_pattern()), None, None
        if ctx.sum_repeats:
            return wrap(parts.coalesced()), None, None
        # Duplicates mean their sum, so each of them has the gradient of their position.
        *arrays, order, offsets = calls.sort(*parts.pattern)
        values = calls.gather(grad, calls.gather(order, offsets[:-1]))
        pattern = parts.pattern.like(*arrays)
        return wrap(Parts(parts.layout, parts.shape, pattern, values, True)), None, None


def _gradient_of_values(grad: Tensor, parts: Parts) -> Tensor:
    """Never a view of `grad`, since a leaf may keep it and add to it."""
    if grad.layout in SPARSE:
        return sample_sparse(unwrap(grad), parts)
    found = sample_dense(grad, parts.validated())
    is_view = found.untyped_storage().data_ptr() == grad.untyped_storage().data_ptr()
    if is_view or found.shape != parts.values.shape:
        return calls.packed_copy(found.expand(parts.values.shape))
    return found


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, parts: Parts) -> Tensor:
        _save(ctx, parts)
        # The result may be changed in place, so it does not get the arrays that were saved.
        return put_together(parts.with_values(values.detach()).with_own_pattern())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        outline = torch.empty((), dtype=grad.dtype, device=grad.device).expand(ctx.values_shape)
        return _gradient_of_values(grad, _saved(ctx, outline)), None


class _Construct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, constructor: Callable[[], Tensor]) -> Tensor:
        tensor = constructor()
        save(ctx, tensor)
        ctx.values_shape = values.shape
        ctx.source_values = None if tensor.layout is COO else values
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        parts = take_apart(ctx.saved_tensors[0])
        return _gradient_of_values(grad, parts).reshape(ctx.values_shape), None


def unwrap(tensor: Tensor, *, keep_entries: bool = False) -> Parts:
    """The parts, with values that lead back to `tensor`.

    Their gradient reaches it in its own layout and coalesced pattern. That takes a sort, which is
    done at once, for the forward pass to gain by, unless `keep_entries` is set.
    """
    parts = take_apart(tensor)
    if not is_tracked(tensor):
        return parts
    return _linked(tensor, parts if keep_entries else parts.canonical(), False)


def unwrap_repeats(tensor: Tensor) -> Parts:
    """As `unwrap`, for an operation in which repeated entries have gradients of their own."""
    parts = take_apart(tensor)
    if not is_tracked(tensor):
        return parts
    parts = parts.validated()
    if parts.is_canonical or parts.coalesced().values.shape == parts.values.shape:
        return _linked(tensor, parts, False)
    if tensor.is_leaf:
        return _linked(tensor, parts, True)
    # A sparse gradient has one value for each position, so go straight to the values it came from.
    source = getattr(tensor.grad_fn, "source_values", None)
    if source is None:
        raise RuntimeError(
            "the gradient of amax and amin over repeated columns needs a matrix that is a leaf "
            "or comes straight from its constructor; coalesce it first"
        )
    return parts.with_values(source.reshape(parts.values.shape))


def _linked(tensor: Tensor, parts: Parts, sum_repeats: bool) -> Parts:
    values = _Unwrap.apply(tensor, parts, sum_repeats)
    if tensor.layout is not COO:
        let_leaf_accumulate(values.grad_fn)
    return parts.with_values(values)


def wrap(parts: Parts) -> Tensor:
    """A tensor that takes over these arrays, and whose gradient leads back to the values."""
    parts = padded(parts)
    return _Wrap.apply(parts.values, parts) if is_tracked(parts.values) else put_together(parts)


def construct(values: Tensor, constructor: Callable[[], Tensor]) -> Tensor:
    """What a stock constructor builds from `values`, with a gradient in O(entries)."""
    return _Construct.apply(values, constructor)

"""Any elementwise function of sparse and dense operands, computed at the stored positions alone.

That is all of the result if the function gives 0 wherever no sparse operand stores anything.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd.expanded import sample_factor
from ..._dispatch.promotion import Array, require_same_device
from ..._layouts.convert import convert
from ..._layouts.dense import densify
from ..._layouts.elements import broadcast, broadcast_shapes
from ..._layouts.merge import aligned, intersection, union
from ..._layouts.parts import COO, Parts, Shape, is_inexact
from ..._layouts.sampling import sample_broadcast, sample_sparse, spread
from ..._layouts.tensors import with_own_pattern
from ..._primitives import calls
from ..._torch.state import is_below_autograd, without_tracers

OnValues = Callable[..., Tensor]

_CONSTANTS = frozenset((bool, int, float, complex, type(None)))


def is_vector(shape: Shape) -> bool:
    """Return True if at most one dimension is longer than 1, so that the dense form is small."""
    return sum(size > 1 for size in shape) <= 1


def summed(a: Parts) -> Parts:
    """Sum the duplicates. As in stock, COO comes out coalesced and the others keep their order."""
    return a.canonical() if a.layout is COO else a.without_repeats()


def for_result(a: Parts) -> Parts:
    """Copy the pattern that a result will need, since the CPU checks its order in the same pass."""
    may_be_sorted = a.layout is not COO or a.is_flagged
    is_copied = may_be_sorted and is_below_autograd() and not a.pattern.is_owned
    return with_own_pattern(a) if is_copied else a


def map_in_place(a: Parts, function_: OnValues) -> None:
    """Apply an in-place function to what `a` stores, and leave its entries where they are."""
    if calls.is_canonical(a.pattern):
        function_(a.values)
        return
    _, order, offsets = calls.sort(a.pattern)
    sums = function_(calls.segment_sum(a.values, order, offsets))
    each = function_(a.values.clone())  # stock's way, if it is right
    is_right = torch.equal(calls.segment_sum(each, order, offsets), sums)
    a.values.copy_(each if is_right else spread(sums, order, offsets))


def marks(a: Parts) -> Parts:
    """Return Boolean parts that are True at every stored element."""
    return a.with_values(torch.ones(a.values.shape, dtype=torch.bool, device=a.device))


def as_dense(operand: Any) -> Any:
    """Return the dense form of a sparse operand, and any other operand as it is."""
    return densify(operand) if isinstance(operand, Parts) else operand


def enlarged(a: Parts, shape: Shape) -> Parts:
    """Broadcast `a` to `shape`, and keep its format."""
    return a if a.shape == shape else convert(broadcast(a, shape), a.format).canonical()


def _is_cheaper_dense(a: Parts, lookups: int) -> bool:
    """Return True if the dense form of `a` costs no more than so many searches in it."""
    return math.prod(a.shape) <= 8 * (lookups + a.values.numel()) + 4096


def sampled(operand: Any, parts: Parts) -> Any:
    """Return what an operand that broadcasts to these parts holds at their entries."""
    if isinstance(operand, Parts):
        if operand.shape == parts.shape:
            return sample_sparse(operand, parts)
        if not _is_cheaper_dense(operand, parts.values.numel()):
            return sample_broadcast(operand, parts)
        operand = densify(operand)
    is_array = isinstance(operand, Tensor) and operand.dim()
    return sample_factor(operand, parts) if is_array else operand


def result_shape(operands: Sequence[Any]) -> Shape:
    """Return the shape that the operands broadcast to. Refuse those of different devices."""
    arrays = [x for x in operands if isinstance(x, Array)]
    placed = [x for x in arrays if isinstance(x, Parts) or x.dim() or not x.is_cpu]
    for other in placed[1:]:
        require_same_device(placed[0], other)
    return functools.reduce(broadcast_shapes, (tuple(x.shape) for x in arrays))


def zeros_error(name: str, may_learn: bool = False) -> NotImplementedError:
    """Return the refusal of a call that would fill a sparse tensor. Stock raises this type too."""
    when = ", now or once a learnable operand leaves 0" * may_learn
    return NotImplementedError(
        f"{name} would change a sparse tensor's zeros{when}. "
        "Call to_dense() first for the dense result. "
        "For the stored entries alone, apply it to coalesce().values() and build a tensor on the "
        "same indices. If a backward pass made this call, run the forward pass in "
        "`with torchsparsefix.sparse_mode():`, whose gradients are sparse."
    )


def _learns(operand: Any) -> bool:
    """Return True if autograd wants a gradient for this operand, from us or from its formula."""
    if isinstance(operand, Parts):
        return _learns(operand.values) or _learns(operand.source)
    return isinstance(operand, Tensor) and operand.requires_grad and torch.is_grad_enabled()


def _moves_zeros(
    function: OnValues, operands: Sequence[Any], spread: Collection[int], inert: Collection[int]
) -> bool:
    """Return True if the result is not 0 at some position that the pattern does not store.

    A learnable operand's zeros count as about to change. If that would fill the result, the
    unstored positions have a share in its gradient, which a sparse result would lose.
    """
    read = [
        slot
        for slot, x in enumerate(operands)
        if (isinstance(x, Tensor) or slot in spread) and slot not in inert
    ]
    # The CPU answers, unless the answer depends on a tensor that is elsewhere.
    device = next((operands[i].device for i in read if operands[i].device.type != "cpu"), "cpu")
    has_one_array = sum(operands[slot].dim() > 0 for slot in read) == 1

    def stand_in(slot: int, x: Any, fill: int, step: int) -> Any:
        """Return the elements of `x` that an unstored position may meet, with `step` for zeros."""
        if not isinstance(x, Array):
            return x
        if slot not in read:
            fill *= isinstance(x, Tensor) or slot in spread
            return torch.full([1] * x.dim(), fill, dtype=x.dtype, device=device)
        if isinstance(x, Tensor):
            x = x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]
            return x.masked_fill(x == 0, step) if step else x
        x = x.with_values(x.values.detach()).without_repeats()
        values = x.values.masked_fill(x.values == 0, step) if step else x.values
        if not (has_one_array and x.shape):
            return densify(x.with_values(values))
        has_unstored = values.numel() < math.prod(x.shape)
        return torch.cat([values.flatten(), values.new_zeros(int(has_unstored))])

    trials = [
        (-1, 0),
        *((slot, step) for slot in read if _learns(operands[slot]) for step in (1, -1)),
    ]
    with contextlib.nullcontext() if read else without_tracers():
        for (changed, step), fill in itertools.product(trials, range(1 + bool(inert))):
            given = (stand_in(i, x, fill, step * (i == changed)) for i, x in enumerate(operands))
            if (found := function(*given)).any():
                return True
            if not (inert or is_inexact(found.dtype)):  # it has no gradient
                return False
    return False


def on_entries(
    function: OnValues,
    operands: Sequence[Any],
    *,
    intersect: bool = False,
    spread: Collection[int] = (),
) -> Parts:
    """Apply `function` on the union, or the intersection, of the sparse operands' patterns.

    Those at the positions `spread` are read as dense ones are, and add nothing to the pattern.
    """
    shape = result_shape(operands)
    sparse = [x for i, x in enumerate(operands) if isinstance(x, Parts) and i not in spread]
    laid_out: Sequence[Parts] = ()  # the sparse operands, on the result's pattern
    if len(sparse) == 1:
        laid_out = [summed(enlarged(sparse[0], shape))]
    elif len(sparse) == 2 and sparse[0].shape == shape and not intersect:
        laid_out = aligned(*sparse) or ()
    if laid_out:
        parts = laid_out[0]
    else:
        merged = functools.reduce(intersection if intersect else union, map(marks, sparse))
        parts = enlarged(merged, shape)
    known = {id(x): y.values for x, y in zip(sparse, laid_out, strict=False)}
    arrays = [known[id(x)] if id(x) in known else sampled(x, parts) for x in operands]
    return parts.with_values(function(*arrays).contiguous())


def pointwise(
    name: str,
    function: OnValues,
    *operands: Any,
    inert: Collection[int] = (),
    intersect: bool = False,
    masks: bool = False,
) -> Array:
    """Compute ``function(*operands)``: sparse if it keeps zeros, else dense if small, or refused.

    Beside a dense operand of the result's shape it is dense, as a sum is. `inert` gives the
    positions of the dense operands that only select or scale, and so do not count for that.
    With `masks`, a call that would be refused is computed at the stored entries alone.
    """
    a, *others = operands
    if isinstance(a, Parts) and _CONSTANTS.issuperset(map(type, others)):
        shape, full = a.shape, set()
        with without_tracers():
            zero = torch.zeros([1] * len(shape), dtype=a.dtype, device="cpu")
            keeps_zeros = not function(zero, *others)
        if keeps_zeros:
            parts = summed(for_result(a))
            return parts.with_values(function(parts.values, *others).contiguous())
    else:
        shape = result_shape(operands)
        has_full = any(isinstance(x, Array) and x.shape == shape for x in operands)
        # A 0-d sparse tensor promotes as a number does, and its values do not.
        operands = tuple(
            as_dense(x) if isinstance(x, Parts) and not x.shape else x for x in operands
        )
        sparse = {i: x for i, x in enumerate(operands) if isinstance(x, Parts)}
        # A sparse row or column would fill the pattern, so it is read as a dense one.
        spread = {
            i for i, x in sparse.items() if has_full and x.shape != shape and is_vector(x.shape)
        }
        full = {i for i, x in enumerate(operands) if isinstance(x, Tensor) and x.shape == shape}
        if len(sparse) == len(spread) or not full <= {*inert}:
            return function(*map(as_dense, operands)).contiguous()
        if not _moves_zeros(function, operands, spread, inert):
            return on_entries(function, operands, intersect=intersect, spread=spread)
    if full or is_vector(shape) or 0 in shape:
        return function(*map(as_dense, operands)).contiguous()
    if not masks:
        raise zeros_error(name, any(isinstance(x, Tensor) and _learns(x) for x in operands))
    return on_entries(function, operands)

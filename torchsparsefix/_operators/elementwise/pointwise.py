"""Any elementwise function of sparse and dense operands, computed at the stored positions alone.

That is the whole result if the function gives 0 wherever no sparse operand stores anything.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd.expanded import sample_factor
from ..._dispatch.promotion import Array, require_same_device
from ..._layouts.convert import convert
from ..._layouts.dense import densify
from ..._layouts.elements import broadcast, broadcast_shapes
from ..._layouts.merge import intersection, union
from ..._layouts.parts import COO, Parts, Shape
from ..._layouts.sampling import sample_sparse, spread
from ..._primitives import calls

OnValues = Callable[..., Tensor]


def is_vector(shape: Shape) -> bool:
    """Whether at most one dimension is longer than 1, so that the dense form is small."""
    return sum(size > 1 for size in shape) <= 1


def summed(a: Parts) -> Parts:
    """Without repeats. As in stock, COO comes out coalesced and the others keep their order."""
    return a.canonical() if a.layout is COO else a.without_repeats()


def map_in_place(a: Parts, function_: OnValues) -> None:
    """Applies an in-place function to what `a` stores, and leaves its entries where they are."""
    if calls.is_canonical(a.pattern):
        function_(a.values)
        return
    _, order, offsets = calls.sort(a.pattern)
    sums = function_(calls.segment_sum(a.values, order, offsets))
    each = function_(a.values.clone())  # stock's way, if it is right
    is_right = torch.equal(calls.segment_sum(each, order, offsets), sums)
    a.values.copy_(each if is_right else spread(sums, order, offsets))


def marks(a: Parts) -> Parts:
    """True at every stored element."""
    return a.with_values(torch.ones(a.values.shape, dtype=torch.bool, device=a.device))


def as_dense(operand: Any) -> Any:
    return densify(operand) if isinstance(operand, Parts) else operand


def enlarged(a: Parts, shape: Shape) -> Parts:
    """Broadcast to `shape`, in its own format."""
    return a if a.shape == shape else convert(broadcast(a, shape), a.format).canonical()


def sampled(operand: Any, parts: Parts) -> Any:
    """What an operand that broadcasts to these parts holds at their entries."""
    if isinstance(operand, Parts):
        if operand.shape == parts.shape or not is_vector(operand.shape):
            return sample_sparse(broadcast(operand, parts.shape), parts)
        operand = densify(operand)
    is_array = isinstance(operand, Tensor) and operand.dim()
    return sample_factor(operand, parts) if is_array else operand


def result_shape(operands: Sequence[Any]) -> Shape:
    """The shape that the operands broadcast to. Refuses those of different devices."""
    arrays = [x for x in operands if isinstance(x, Array)]
    placed = [x for x in arrays if isinstance(x, Parts) or x.dim() or not x.is_cpu]
    for other in placed[1:]:
        require_same_device(placed[0], other)
    return functools.reduce(broadcast_shapes, (tuple(x.shape) for x in arrays))


def zeros_error(name: str) -> NotImplementedError:
    """Return the refusal of a call that would fill a sparse tensor. Stock raises this type too."""
    return NotImplementedError(
        f"{name} would change a sparse tensor's zeros. Call to_dense() first for the dense result. "
        "For the stored entries alone, apply it to coalesce().values() and build a tensor on the "
        "same indices. If a backward pass made this call, run the forward pass in "
        "`with torchsparsefix.sparse_mode():`, whose gradients are sparse."
    )


def _moves_zeros(function: OnValues, operands: Sequence[Any], inert: Collection[int]) -> bool:
    """Asks the CPU, unless the answer depends on a tensor that is elsewhere."""
    read = [x for slot, x in enumerate(operands) if isinstance(x, Tensor) and slot not in inert]
    device = next((x.device for x in read if not x.is_cpu), "cpu")

    def stand_in(slot: int, x: Any, fill: int) -> Any:
        if isinstance(x, Parts) or (isinstance(x, Tensor) and slot in inert):
            fill = 0 if isinstance(x, Parts) else fill
            return torch.full([1] * x.dim(), fill, dtype=x.dtype, device=device)
        if isinstance(x, Tensor):
            return x.detach()[tuple(slice(None if step else 1) for step in x.stride())]
        return x

    return any(
        function(*(stand_in(slot, x, fill) for slot, x in enumerate(operands))).any()
        for fill in range(1 + bool(inert))
    )


def on_entries(function: OnValues, operands: Sequence[Any], *, intersect: bool = False) -> Parts:
    """`function` on the union, or the intersection, of the sparse operands' patterns."""
    shape = result_shape(operands)
    sparse = [x for x in operands if isinstance(x, Parts)]
    if len(sparse) == 1:
        parts = summed(enlarged(sparse[0], shape))
        arrays = [parts.values if x is sparse[0] else sampled(x, parts) for x in operands]
    else:
        merged = functools.reduce(intersection if intersect else union, map(marks, sparse))
        parts = enlarged(merged, shape)
        arrays = [sampled(x, parts) for x in operands]
    return parts.with_values(function(*arrays).contiguous())


def pointwise(
    name: str,
    function: OnValues,
    *operands: Any,
    inert: Collection[int] = (),
    intersect: bool = False,
    masks: bool = False,
) -> Array:
    """``function(*operands)``: sparse if it keeps zeros, else dense if that is small, or refused.

    Beside a dense operand of the result's shape it is dense, as a sum is. `inert` gives the
    positions of the dense operands that only select or scale, and so do not count for that.
    With `masks`, a call that would be refused is computed at the stored entries alone.
    """
    shape = result_shape(operands)
    has_whole = any(isinstance(x, Array) and x.shape == shape for x in operands)

    def is_spread(x: Any) -> bool:
        """A sparse row or column would fill the pattern, so it is read as a dense one."""
        is_small = isinstance(x, Parts) and x.shape != shape and is_vector(x.shape)
        return is_small and (has_whole or not x.shape)

    operands = tuple(densify(x) if is_spread(x) else x for x in operands)
    whole = {i for i, x in enumerate(operands) if isinstance(x, Tensor) and x.shape == shape}
    is_lone = sum(isinstance(x, Array) for x in operands) == 1
    has_pattern = any(isinstance(x, Parts) for x in operands) and (shape or is_lone)
    if has_pattern and whole <= {*inert}:
        if not _moves_zeros(function, operands, inert):
            return on_entries(function, operands, intersect=intersect)
        if not (whole or is_vector(shape) or 0 in shape):
            if not masks:
                raise zeros_error(name)
            return on_entries(function, operands)
    return function(*map(as_dense, operands)).contiguous()

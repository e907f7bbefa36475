"""Puts a finished result into the destination of an in-place or ``out=`` call.

Every refusal and allocation comes before the first write, so a failed call leaves its destination
unchanged.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._autograd.tensors import wrap
from .._layouts.convert import convert
from .._layouts.dense import densify
from .._layouts.padding import padded
from .._layouts.parts import (
    BLOCKED,
    BY_COLUMNS,
    COO,
    DTYPES,
    Format,
    Parts,
    Shape,
    Unsupported,
    is_sparse,
)
from .._layouts.sampling import spread
from .._layouts.tensors import compressed_arrays, take_apart
from .._primitives import calls
from .._torch.arrays import base_of, coo_indices, coo_values, is_expanded, is_shared, set_coalesced
from . import writes
from .promotion import Array, require_same_device
from .writes import step, uninterrupted


class Destination:
    """The tensor that a call writes to, and which of its arrays another tensor uses."""

    __slots__ = ("tensor", "is_shared")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.is_shared: Sequence[bool] = ()
        if tensor.layout is COO:
            self.is_shared = [is_shared(x(tensor).detach()) for x in (coo_indices, coo_values)]
        elif tensor.layout is not torch.strided:
            self.is_shared = [is_shared(array) for array in compressed_arrays(tensor)]

    def is_(self, operand: object) -> bool:
        return (operand.source if isinstance(operand, Parts) else operand) is self.tensor

    def is_same_view(self, operand: object) -> bool:
        """Return True if a dense operand is the destination, or an identical view of it."""
        out = self.tensor
        return operand is out or (
            isinstance(operand, Tensor)
            and out.layout is torch.strided
            and (operand.dtype, operand.device) == (out.dtype, out.device)
            and (operand.is_neg(), operand.is_conj()) == (out.is_neg(), out.is_conj())
            and operand.is_set_to(out)
        )

    def holds(self, own: Parts) -> bool:
        """Return True if writing to the values of `own`, its parts, changes the destination.

        It is False for a batched tensor whose values had to be copied to stack the batches.
        """
        is_stacked = own.layout is not COO and own.batch
        is_copy = is_stacked and not writes.intersect(own.values, compressed_arrays(self.tensor)[2])
        return not (is_copy or writes.overlaps_itself(own.values))

    def may_write(self, values: Tensor) -> bool:
        """Return True if a call that keeps the pattern may overwrite the destination's `values`.

        That lets ``grad.data.mul_(2)`` reach ``grad``. As in stock, a COO tensor leaves alone the
        values that a dense tensor shares.
        """
        is_held = self.tensor.layout is COO and self.is_shared[1]
        return not (is_held or writes.overlaps_itself(values))

    def release_indices(self, own: Parts) -> None:
        """Give a COO destination a copy of indices that it shares, as stock's add and mul do."""
        if own.layout is COO and self.is_shared[0]:
            writes.own_indices(self.tensor, own)

    def require_fit(self, operands: Sequence[object], shape: Shape, dtype: torch.dtype) -> None:
        """Raise if dense PyTorch would not write a result of this shape and dtype here."""
        out = self.tensor
        if out.dtype is not dtype:
            if out.dtype not in DTYPES:
                raise Unsupported(f"results of {out.dtype} are not supported")
            if not torch.can_cast(dtype, out.dtype):
                raise RuntimeError(
                    f"result type {dtype} can't be cast to the output type {out.dtype}"
                )
        if out.shape != shape and any(map(self.is_, operands)):
            raise RuntimeError(
                f"output with shape {list(out.shape)} doesn't match "
                f"the result's shape {list(shape)}"
            )
        if out.layout is torch.strided and is_expanded(out):
            raise RuntimeError(writes.OVERLAP)

    def store(
        self, result: Array, operands: Sequence[object], *, is_elementwise: bool, keeps_order: bool
    ) -> None:
        """Write `result`, whose values nothing else uses, into the destination.

        With `keeps_order`, an uncoalesced operand whose positions stay keeps its entries.
        """
        out = self.tensor
        self.require_fit(operands, result.shape, result.dtype)
        require_same_device(out, result)
        if out.layout is torch.strided:
            if is_elementwise:
                _require_no_partial_overlap(out, operands)
            dense = densify(result) if isinstance(result, Parts) else result
            resizing = [step(out.resize_, dense.shape)] if out.shape != dense.shape else []
            uninterrupted(*resizing, step(out.copy_, dense))
        elif not isinstance(result, Parts):
            raise NotImplementedError(
                f"a dense result cannot be written into a {out.layout} tensor"
            )
        else:
            own = next(iter([x for x in operands if isinstance(x, Parts) and self.is_(x)]), None)
            result = result.to(out.dtype)
            if keeps_order and own and own.layout is COO is result.layout and not own.is_flagged:
                values = _in_order_of(own, result, keeps_repeats=True)
                result = result if values is None else own.with_values(values)
            store = self._store_coo if out.layout is COO else self._store_compressed
            store(result, own)

    def _store_coo(self, result: Parts, own: Parts | None) -> None:
        out = self.tensor
        if result.layout is not COO:
            result = convert(result, Format(COO, (), result.dense_dim)).canonical()
        own = own or take_apart(out)
        if (
            own.values.shape == result.values.shape
            and self.may_write(own.values)
            and own.pattern.has_arrays_of(result.validated().pattern)
        ):
            flag = step(set_coalesced, out, result.is_flagged)
            uninterrupted(step(own.values.copy_, result.values), flag)
            self.release_indices(own.with_entries(result.pattern, own.values))
        elif not own.count and (own.dense_dim, own.shape) == (result.dense_dim, result.shape):
            writes.fill_coo(out, result)
        else:
            writes.replace_coo(out, result)

    def _store_compressed(self, result: Parts, own: Parts | None) -> None:
        out, is_operand = self.tensor, own is not None
        result = _in_format_of(out, result)
        try:
            own = (own or take_apart(out, True)).validated() if out.shape == result.shape else None
        except RuntimeError:  # the destination of `out=` may hold anything
            own = None
        keeps_repeats = self.is_shared[1] or not compressed_arrays(out)[2].is_contiguous()
        values = None if own is None else _in_order_of(own, result, keeps_repeats=keeps_repeats)
        if values is not None:
            return uninterrupted(*writes.values_steps(out, values))
        grows = is_operand and own is not None and result.count > own.count
        is_unsorted = grows and own is not None and not calls.is_canonical(own.pattern)
        tensor, steps = wrap(result), []
        base = base_of(out)
        if is_sparse(base) and writes.intersect(_first_array(base), _first_array(out)):
            if base.dim() != out.dim():
                raise RuntimeError("one matrix of a batch cannot change its pattern in place")
            # A transposed view, whose base would not learn of a new length.
            rows = out.dim() - out.dense_dim() - 2
            flipped = (base.layout in BY_COLUMNS) != (out.layout in BY_COLUMNS)
            for_base = tensor.transpose(rows, rows + 1) if flipped else tensor
            steps = writes.pattern_steps(base, for_base, self.is_shared, is_unsorted)
        uninterrupted(*steps, *writes.pattern_steps(out, tensor, self.is_shared, is_unsorted))


def _require_no_partial_overlap(out: Tensor, operands: Sequence[object]) -> None:
    for operand in operands:
        if (
            isinstance(operand, Tensor)
            and operand.is_contiguous()
            and out.is_contiguous()
            and writes.extent(operand) != writes.extent(out)
            and writes.intersect(operand, out)
        ):
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to "
                "tensor refer to a single memory location. Please clone() the tensor first."
            )


def _first_array(tensor: Tensor) -> Tensor:
    return coo_indices(tensor) if tensor.layout is COO else compressed_arrays(tensor)[0]


def _in_format_of(out: Tensor, result: Parts) -> Parts:
    pointers, indices, values = compressed_arrays(out)
    block: Shape = ()
    if out.layout in BLOCKED:
        resized = out.shape != result.shape and result.block
        block = result.block if resized else values.shape[indices.dim() : indices.dim() + 2]
    dense_dim = max(0, min(result.dense_dim, result.dim() - 2))
    index_dtype = pointers.dtype if indices.dtype is torch.int64 else indices.dtype
    target = Format(out.layout, tuple(block), dense_dim, index_dtype)
    if target[:3] != result.format[:3]:
        result = convert(result, target).canonical()
    return padded(convert(result, target))


def _in_order_of(own: Parts, result: Parts, *, keeps_repeats: bool) -> Tensor | None:
    """Return the result's values in the entry order of `own`, or None if the patterns differ."""
    if own.values.shape[1:] != result.values.shape[1:]:
        return None
    if own.pattern.has_arrays_of(result.pattern):
        return result.values
    if calls.is_canonical(own.pattern):
        return None
    pattern, order, offsets = calls.sort(own.pattern)
    result = convert(result.canonical(), own.format)
    if not (pattern.has_arrays_of(result.pattern) and (keeps_repeats or result.count == own.count)):
        return None
    return spread(result.values, order, offsets)

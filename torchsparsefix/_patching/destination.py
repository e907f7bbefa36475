"""Puts a finished result into the destination of an in-place or ``out=`` call.

Every refusal comes before the first write, so a failed call leaves its destination unchanged.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._layouts.autograd import wrap
from .._layouts.convert import convert
from .._layouts.parts import (
    BLOCKED,
    BY_COLUMNS,
    COO,
    DTYPES,
    Format,
    Shape,
    Unsupported,
    compressed_arrays,
    is_sparse,
    stored_values,
    take_apart,
)
from ..ops._operands import require_same_device
from ..ops._to_dense import to_dense
from .table import call_stock

_OVERLAP = (
    "unsupported operation: more than one element of the written-to tensor refers to a single "
    "memory location. Please clone() the tensor before performing the operation."
)

# A storage that only a sparse tensor uses is held by it, by our view and by the Python object.
_PRIVATE_USE_COUNT = 3


def require_fit(
    out: Tensor, operands: Sequence[object], shape: Shape, dtype: torch.dtype, sparse: bool
) -> None:
    """Refuses what dense PyTorch refuses of an elementwise result's destination."""
    if out.dtype not in DTYPES:
        raise Unsupported(f"results of {out.dtype} are not supported")
    if out.dtype is not dtype and not torch.can_cast(dtype, out.dtype):
        raise RuntimeError(f"result type {dtype} can't be cast to the output type {out.dtype}")
    if out.shape != shape and any(out is operand for operand in operands):
        raise RuntimeError(
            f"output with shape {list(out.shape)} doesn't match the result's shape {list(shape)}"
        )
    for operand in operands:
        if is_sparse(operand):
            require_same_device(out, operand)
    if is_sparse(out):
        if not sparse:
            raise RuntimeError(f"a dense result cannot be written into a {out.layout} tensor")
    elif not out.is_contiguous() and torch._debug_has_internal_overlap(out) == 1:
        raise RuntimeError(_OVERLAP)


def require_no_partial_overlap(out: Tensor, operands: Sequence[object]) -> None:
    for operand in operands:
        if (
            isinstance(operand, Tensor)
            and operand.layout is out.layout is torch.strided
            and operand.is_contiguous()
            and out.is_contiguous()
            and _extent(operand) != _extent(out)
            and _intersect(operand, out)
        ):
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to "
                "tensor refer to a single memory location. Please clone() the tensor first."
            )


def store(out: Tensor, result: Tensor) -> Tensor:
    """`result` shares no memory with anything, and `require_fit` has passed."""
    if not is_sparse(out):
        result = to_dense(result)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    if out.layout is COO:
        if result.layout is not COO or result.dtype is not out.dtype:
            parts = take_apart(result).to(out.dtype)
            if parts.layout is not COO:
                parts = convert(parts, Format(COO, (), parts.dense_dim)).canonical()
            result = wrap(parts)
        out.sparse_resize_and_clear_(result.shape, result.sparse_dim(), result.dense_dim())
        return out.copy_(result)
    result = _in_format_of(out, result)
    base = out._base
    if is_sparse(base) and _intersect(_first_array(base), _first_array(out)):
        if base.dim() != out.dim():
            if not _has_pattern_of(out, result):
                raise RuntimeError("one matrix of a batch cannot change its pattern in place")
        else:  # a transposed view, whose base would not learn of a new length
            rows = out.dim() - out.dense_dim() - 2
            flipped = (base.layout in BY_COLUMNS) != (out.layout in BY_COLUMNS)
            _overwrite(base, result.transpose(rows, rows + 1) if flipped else result)
    _overwrite(out, result)
    return out


def _first_array(tensor: Tensor) -> Tensor:
    return tensor._indices() if tensor.layout is COO else compressed_arrays(tensor)[0]


def _in_format_of(out: Tensor, result: Tensor) -> Tensor:
    parts = take_apart(result)
    _, indices, values = compressed_arrays(out)
    block: Shape = ()
    if out.layout in BLOCKED:
        resized = out.shape != result.shape and parts.block
        block = parts.block if resized else values.shape[indices.dim() : indices.dim() + 2]
    dense_dim = max(0, min(parts.dense_dim, result.dim() - 2))
    target = Format(out.layout, tuple(block), dense_dim, indices.dtype)
    if target == parts.format and out.dtype is result.dtype:
        return result
    return wrap(convert(parts.to(out.dtype), target).canonical().with_own_pattern())


def _has_pattern_of(out: Tensor, result: Tensor) -> bool:
    old, new = compressed_arrays(out), compressed_arrays(result)
    return (
        out.shape == result.shape
        and old[2].shape == new[2].shape
        and all(map(torch.equal, old[:2], new[:2]))
    )


def _overwrite(out: Tensor, result: Tensor) -> None:
    """A compressed destination keeps its arrays. Only those that change are written."""
    first = 2 if _has_pattern_of(out, result) else 0
    must_move = _must_move(compressed_arrays(out), compressed_arrays(result), first)
    if must_move or (first == 0 and _would_reorder_anothers_indices(out)):
        # Stock's sum of a tensor with itself is the one call that gives `out` other arrays.
        own = wrap(take_apart(result).with_own_pattern())
        key = f"SparseCsr{out.device.type.upper()}"
        call_stock("add.out", key, None, own, own, alpha=0, out=out)
    elif first == 0:
        out.resize_as_sparse_(result)
    for old, new in zip(
        compressed_arrays(out)[first:], compressed_arrays(result)[first:], strict=True
    ):
        old.copy_(new)


def _would_reorder_anothers_indices(out: Tensor) -> bool:
    """Sorting columns that SciPy or another tensor also uses would scramble its values."""
    if not _is_shared(compressed_arrays(out)[1]):
        return False
    try:
        return not take_apart(out).validated().is_canonical
    except RuntimeError:  # the destination of `out=` may hold anything
        return False


def _is_shared(array: Tensor) -> bool:
    """Whether memory of a sparse tensor is visibly another's too. `array` is our one view of it."""
    storage = array.untyped_storage()
    return (
        torch._C._storage_Use_Count(storage._cdata) > _PRIVATE_USE_COUNT or not storage.resizable()
    )


def _must_move(arrays: Sequence[Tensor], results: Sequence[Tensor], first: int) -> bool:
    """Whether a resized array would run over memory that another tensor uses.

    Raises if the arrays from `first` on cannot be written at all.
    """
    must_move = False
    for position in range(first, len(arrays)):
        old, new = arrays[position], results[position]
        if _overlaps_itself(old) or any(_intersect(old, other) for other in arrays[:position]):
            raise RuntimeError(_OVERLAP)
        if old.shape == new.shape:
            continue
        storage = old.untyped_storage()
        old_end, new_end = ((old.storage_offset() + x.numel()) * x.itemsize for x in (old, new))
        if new_end > storage.nbytes() and not storage.resizable():
            raise RuntimeError(
                f"the destination needs arrays of {new.numel()} elements, but its own have "
                f"{old.numel()} and cannot be resized; clone() it first"
            )
        spreads = not old.is_contiguous() or old_end < min(new_end, storage.nbytes())
        must_move |= spreads and _is_shared(old)
    return must_move


def writable_values(out: Tensor) -> Tensor | None:
    """The values, if a call that keeps the pattern may write into them.

    That lets ``grad.data.mul_(2)`` reach ``grad``. As in stock, a COO tensor never writes into
    values that it shares, as two sparse gradients may.
    """
    values = stored_values(out)
    return (
        None if _overlaps_itself(values) or (out.layout is COO and _is_shared(values)) else values
    )


def _overlaps_itself(array: Tensor) -> bool:
    if array.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(array.stride(), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _extent(array: Tensor) -> tuple[int, int]:
    steps = sum(s * (size - 1) for s, size in zip(array.stride(), array.shape, strict=True))
    start = array.data_ptr()
    return start, start + ((steps + 1) * array.itemsize if array.numel() else 0)


def _intersect(a: Tensor, b: Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return max(a_start, b_start) < min(a_end, b_end)

"""Tests of how an operand is stored. Stock's kernels ignore most strides and sign bits."""

import torch
from torch import Tensor

from ..._layouts.parts import BLOCKED, COO, INT32_MAX
from ..._layouts.tensors import compressed_arrays
from ..._primitives.backends import lacks_cpu_library
from ..._torch.arrays import coo_indices, coo_values, entry_count


def is_dense(tensor: Tensor) -> bool:
    """Return True for a strided tensor with no pending conjugation or negation."""
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _is_packed(values: Tensor) -> bool:
    """Return True if the entries follow each other in memory.

    One entry is contiguous with any first stride, and stock takes that stride for its size.
    """
    if not values.is_contiguous() or values.is_conj() or values.is_neg():
        return False
    return values.dim() == 1 or values.stride(0) * values.size(0) == values.numel()


def packed_values(a: Tensor) -> Tensor | None:
    """Return a sparse tensor's values if stock can read all its arrays as they are.

    Blocks come back row-major. They may be stored column-major, as a transposition leaves them.
    """
    layout = a.layout
    if layout is COO:
        values = coo_values(a)
        return values if _is_packed(values) and coo_indices(a).is_contiguous() else None
    pointers, indices, values = compressed_arrays(a)
    if layout in BLOCKED and values.dim() == 3 and not values.is_contiguous():
        values = values.mT
    is_alike = pointers.dtype is indices.dtype and pointers.is_contiguous()
    return values if is_alike and indices.is_contiguous() and _is_packed(values) else None


def sums_repeats(a: Tensor) -> bool:
    """Return True if stock sums the repeats of a COO tensor well. Its CPU kernels drift."""
    return packed_values(a) is not None and not lacks_cpu_library(a)


def is_packed_matrix(a: Tensor) -> bool:
    """Return True for a sparse matrix without dense dimensions whose arrays stock can read."""
    return a.dim() == 2 and a.dense_dim() == 0 and packed_values(a) is not None


def fits_int32(a: Tensor) -> bool:
    """Return True if no index is lost where stock narrows them, which it does unchecked."""
    return max(entry_count(a), *a.shape) <= INT32_MAX

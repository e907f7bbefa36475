"""Brings results to one form and compares them, with dense torch calls only."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .matrices import Matrix

_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 2e-4,
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
}
_CHUNK = 1 << 18


class Entries(NamedTuple):
    """A sparse result: the sorted row-major positions of its non-zeros, and their values."""

    keys: Tensor
    values: Tensor


def entries(keys: Tensor, values: Tensor) -> Entries:
    """Sums duplicates and drops zeros, so that libraries may differ in order and stored zeros."""
    if not (keys[1:] > keys[:-1]).all():
        keys, positions = keys.unique(return_inverse=True)
        values = values.new_zeros(len(keys), *values.shape[1:]).index_add_(0, positions, values)
    stored = values != 0 if values.dim() == 1 else (values != 0).any(1)
    return Entries(keys, values) if stored.all() else Entries(keys[stored], values[stored])


def compressed(pointers: Tensor, columns: Tensor, values: Tensor, width: int) -> Entries:
    return entries(torch.repeat_interleave(pointers.diff().long()) * width + columns, values)


def of_torch(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(of_torch, result))
    result = result.detach()
    if result.layout is torch.sparse_csr:
        arrays = result.crow_indices(), result.col_indices(), result.values()
        return compressed(*arrays, result.shape[1])
    if result.is_sparse:
        keys, *columns = result._indices()
        return entries(keys * result.shape[1] + columns[0] if columns else keys, result._values())
    return result


def product(matrix: Matrix, dense: Tensor, values: Tensor | None = None) -> Tensor:
    """``matrix @ dense`` in float32 or wider, by a route that no contender takes."""
    dtype = torch.promote_types(dense.dtype, torch.float32)
    return F.embedding_bag(
        matrix.columns,
        dense.to(dtype).contiguous(),
        matrix.pointers[:-1],
        mode="sum",
        per_sample_weights=(matrix.values if values is None else values).to(dtype),
    )


@dataclass(frozen=True)
class Reference:
    """A matrix whose `@` is `product`, with a dense matrix or a vector."""

    matrix: Matrix

    def __matmul__(self, dense: Tensor) -> Tensor:
        return product(self.matrix, dense.reshape(len(dense), -1)).view(-1, *dense.shape[1:])


def difference(
    actual: Any, expected: Any, tolerance: float | None = None, cancels: bool = False
) -> str | None:
    """What is wrong with `actual`, if anything.

    The tolerance is relative to each element, or to the largest one if the work `cancels` terms.
    """
    if isinstance(expected, tuple):
        if not isinstance(actual, tuple) or len(actual) != len(expected):
            return "it is not the expected kind of result"
        found = (
            difference(a, b, tolerance, cancels) for a, b in zip(actual, expected, strict=True)
        )
        return next(filter(None, found), None)
    if not isinstance(actual, Tensor):
        return "it is not a dense array"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return (
            f"{actual.dtype} {tuple(actual.shape)} in place of "
            f"{expected.dtype} {tuple(expected.shape)}"
        )
    tolerance = tolerance or _TOLERANCES.get(expected.dtype)
    largest = expected.abs().max() if cancels and tolerance and expected.numel() else None
    for a, b in zip(*(t.reshape(-1).split(_CHUNK) for t in (actual, expected)), strict=True):
        if tolerance is None:
            right = a == b
        else:
            right = (a - b).abs_() <= tolerance * (b.abs() if largest is None else largest)
        if not right.all():
            first = right.logical_not().nonzero()[0, 0]
            return f"{a[first].item():.7g} in place of {b[first].item():.7g}"
    return None

"""The shapes and dtypes that the primitives return, for tracing without data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Shape = Sequence[int]


def _unknown_size() -> Any:
    return torch.library.get_ctx().new_dynamic_size()


def _pattern(pointers: Tensor | None, indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if pointers is None:
        return indices.new_empty(0), indices.new_empty(indices.shape[0], count)
    return pointers.new_empty(pointers.shape), indices.new_empty(count)


def _per_entry(indices: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return indices.new_empty(indices.shape[-1], dtype=dtype)


def _check(pointers: Tensor | None, indices: Tensor, shape: Shape) -> Tensor:
    return indices.new_empty((), dtype=torch.bool)


def _sort(pointers: Tensor | None, indices: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    count = _unknown_size()
    order = _per_entry(indices)
    return *_pattern(pointers, indices, count), order, order.new_empty(count + 1)


def _transpose(pointers: Tensor, indices: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    return pointers.new_empty(shape[1] + 1), _per_entry(indices, indices.dtype), _per_entry(indices)


def _locate(*args: Any) -> Tensor:
    return _per_entry(args[4])


def _gather(values: Tensor, positions: Tensor) -> Tensor:
    return values.new_empty(positions.shape[0], *values.shape[1:])


def _segment_sum(values: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, *values.shape[1:])


def _merge(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    count = _unknown_size()
    return values.new_empty(count, *values.shape[1:]), *_pattern(pointers, indices, count)


_spgemm = _merge


def _to_dense(pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor) -> Tensor:
    return values.new_empty((*shape, *values.shape[1:]))


def _scatter_add(*args: Any) -> None:
    return None


def _spmm(*args: Any) -> Tensor:
    _, _, shape, _, dense, transpose = args
    return dense.new_empty(shape[transpose], dense.shape[1])


def _spmm_extreme(*args: Any) -> Tensor:
    _, _, shape, _, dense, _, positions = args
    return dense.new_empty(shape[0], dense.shape[1], dtype=torch.int64 if positions else None)


def _sddmm(pointers: Tensor | None, indices: Tensor, shape: Shape, x: Tensor, y: Tensor) -> Tensor:
    return _per_entry(indices, x.dtype)


def _sparse_dot(pointers: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    return _per_entry(indices, rest[-1].dtype)

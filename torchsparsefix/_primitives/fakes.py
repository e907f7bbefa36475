"""The shapes and dtypes that the primitives return, for tracing without data.

`_check` and `_copy` have none: they return what they find in the data.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.library import parameters

Shape = Sequence[int]
Arrays = tuple[Tensor, ...]


def register_fake(name: str, fake: Callable[..., Any]) -> None:
    """Register the shape function `fake`, which takes the operator's arguments by name."""
    name = f"sparsefix::{name}"
    names = [parameter.name for parameter in parameters(name)]
    torch.library.register_fake(name, lambda *args: fake(**dict(zip(names, args, strict=False))))


def _unknown_size() -> Any:
    return torch.library.get_ctx().new_dynamic_size()


def _pattern(pointers: Tensor | None, indices: Tensor, count: int) -> Arrays:
    if pointers is None:
        return indices.new_empty(0), indices.new_empty(indices.shape[0], count)
    return pointers.new_empty(pointers.shape), indices.new_empty(count)


def _per_entry(indices: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return indices.new_empty(indices.shape[-1], dtype=dtype)


def _sort(pointers: Tensor | None, indices: Tensor, **others: Any) -> Arrays:
    count = _unknown_size()
    order = _per_entry(indices)
    return *_pattern(pointers, indices, count), order, order.new_empty(count + 1)


def _coalesce(pointers: Tensor | None, indices: Tensor, values: Tensor, **others: Any) -> Arrays:
    count = _unknown_size()
    return values.new_empty(count, *values.shape[1:]), *_pattern(pointers, indices, count)


def _merge(a_pointers: Tensor | None, a_indices: Tensor, a_values: Tensor, **others: Any) -> Arrays:
    return _coalesce(a_pointers, a_indices, a_values)


def _transpose(pointers: Tensor, indices: Tensor, shape: Shape, **others: Any) -> Arrays:
    return pointers.new_empty(shape[1] + 1), _per_entry(indices, indices.dtype), _per_entry(indices)


def _gather(values: Tensor, positions: Tensor) -> Tensor:
    return values.new_empty(positions.shape[0], *values.shape[1:])


def _segment_sum(values: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, *values.shape[1:])


def _spmm(shape: Shape, dense: Tensor, transpose: bool, **others: Any) -> Tensor:
    return dense.new_empty(shape[transpose], dense.shape[1])


def _spmm_extreme(shape: Shape, dense: Tensor, positions: bool, **others: Any) -> Tensor:
    return dense.new_empty(shape[0], dense.shape[1], dtype=torch.int64 if positions else None)


FAKES: dict[str, Callable[..., Any]] = {
    "_sort": _sort,
    "_coalesce": _coalesce,
    "_transpose": _transpose,
    "_locate": lambda query_indices, **others: _per_entry(query_indices),
    "_gather": _gather,
    "_segment_sum": _segment_sum,
    "_merge": _merge,
    "_to_dense": lambda shape, values, **others: values.new_empty((*shape, *values.shape[1:])),
    "_scatter_add": lambda **others: None,
    "_spmm": _spmm,
    "_spmm_add": lambda **others: None,
    "_spmm_extreme": _spmm_extreme,
    "_sddmm": lambda indices, x, **others: _per_entry(indices, x.dtype),
    "_spgemm": _merge,
    "_sparse_dot": lambda indices, a_values, **others: _per_entry(indices, a_values.dtype),
}

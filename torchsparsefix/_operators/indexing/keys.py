"""Indexing by tensors and masks, and every form of ``a[key]`` for `sparse_mode()`."""

import operator as builtin
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._dispatch.promotion import Array
from ..._dispatch.record import operator
from ..._layouts.dense import densify
from ..._layouts.parts import CSR, Parts, Shape, Unsupported
from ..._layouts.tensors import take_apart
from ..._primitives import fast_paths
from ..._primitives.indexing import ravel
from ..._stock import formulas
from .entries import (
    extent,
    filtered,
    listed,
    permuted,
    relabelled,
    reshaped,
    result_of,
    sparse_dim,
    wrapped,
)
from .selection import elements_at, take, take_by_kernel, take_entries
from .shape import unsqueeze
from .slicing import alias, select, slice_

_MASKS, _INTEGERS = (torch.bool, torch.uint8), (torch.int32, torch.int64)


@operator("nonzero", aten=["nonzero"], mode=["nonzero"], title="`nonzero`")
def nonzero(input: Parts, *, as_tuple: bool = False) -> Any:
    a = listed(input, input.dim() - 1)
    a = a.with_values(a.values.detach()).canonical()
    if a.values.count_nonzero() < a.count:
        a = filtered(a, a.values != 0)
    coords = a.pattern.indices
    if not a.shape:
        return (coords.new_zeros(a.count),) if as_tuple else coords.new_zeros(a.count, 0)
    return (
        (coords if a.pattern.is_fresh else coords.clone()).unbind()
        if as_tuple
        else torch.stack(coords.unbind(), 1)
    )


def _in_bounds(index: Tensor, size: int, dim: int) -> Tensor:
    """Check an index, and return it as int64 with negative numbers counted from the end."""
    index = index.long()
    low, high = extent(index)
    if high >= size or low < -size:
        bad = high if high >= size else low
        raise IndexError(f"index {bad} is out of bounds for dimension {dim} with size {size}")
    return index % size if low < 0 else index


class _Lookup(NamedTuple):
    """Index tensors that are broadcast together, checked and flattened."""

    dims: list[int]
    indices: list[Tensor]
    shape: Shape
    start: int  # where that shape stands in the result's


def _lookup(a: Array, indices: Sequence[Array | None]) -> _Lookup:
    found: dict[int, Tensor] = {}
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in _MASKS
        width = index.dim() if index is not None and is_mask else 1
        if dim + width > a.dim():
            raise IndexError(f"too many indices for tensor of dimension {a.dim()}")
        if index is not None and is_mask:
            if not width:
                raise Unsupported
            if index.shape != a.shape[dim : dim + width]:
                raise IndexError(
                    f"The shape of the mask {list(index.shape)} does not match the shape of the "
                    f"indexed tensor {list(a.shape)} at index {dim}"
                )
            coords = nonzero(index) if isinstance(index, Parts) else index.nonzero()
            found.update(enumerate(coords.to(a.device).unbind(1), dim))
        elif isinstance(index, Tensor) and index.dtype in _INTEGERS:
            found[dim] = _in_bounds(index, a.shape[dim], dim).to(a.device)
        elif index is not None:
            raise IndexError("tensors used as indices must be masks, or dense int64 or int32")
        dim += width
    if not found:
        raise Unsupported
    try:
        alike = torch.broadcast_tensors(*found.values())
    except RuntimeError:
        shapes = ", ".join(str(list(x.shape)) for x in found.values())
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    dims = list(found)
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    return _Lookup(dims, [x.flatten() for x in alike], tuple(alike[0].shape), start)


def _as_key(lookup: _Lookup) -> tuple[Any, ...]:
    by_dim = {d: x.view(lookup.shape) for d, x in zip(lookup.dims, lookup.indices, strict=True)}
    return tuple(by_dim.get(dim, slice(None)) for dim in range(lookup.dims[-1] + 1))


def _scattered(zeros: Parts, lookup: _Lookup, grad: Array) -> Parts:
    """Put a lookup's gradient where it was read from, in a tensor shaped like `zeros`."""
    a = grad if isinstance(grad, Parts) else take_apart(grad.to_sparse())
    a = listed(a, a.dim() - 1)
    end = lookup.start + len(lookup.shape)
    slots = ravel(a.pattern.indices[lookup.start : end], lookup.shape)
    coords = [row for dim, row in enumerate(a.pattern.indices) if not lookup.start <= dim < end]
    for dim, index in zip(lookup.dims, lookup.indices, strict=True):
        coords.insert(dim, index[slots])
    like = zeros.format if zeros.layout is CSR else None
    return result_of(relabelled(a, coords, zeros.shape), [grad], like)


def _refuse_assignment(*args: Any) -> NoReturn:
    raise NotImplementedError(
        "assignment by index is not supported with a sparse tensor; build the new entries "
        "with torch.sparse_coo_tensor and add them, or use masked_fill or torch.where"
    )


def _index_gradient(
    zeros: Array, indices: Sequence[Array | None], grad: Array, accumulate: bool = False
) -> Array:
    """Serve the `index_put` of PyTorch's formula, which adds the gradient into zeros."""
    if not accumulate or (isinstance(zeros, Parts) and zeros.count):
        _refuse_assignment()
    lookup = _lookup(zeros, indices)
    if isinstance(zeros, Parts):
        return _scattered(zeros, lookup, grad)
    key = [None if isinstance(x, slice) else x for x in _as_key(lookup)]
    dense = densify(grad) if isinstance(grad, Parts) else grad
    return torch.ops.aten.index_put(zeros, key, dense, True)  # type: ignore[no-any-return]


def _only_index(indices: Sequence[Array | None]) -> Tensor | None:
    """Return the index of ``a[index]`` or ``a[:, index]``, if the row kernels can read it."""
    index = indices[-1] if len(indices) == 1 or (len(indices) == 2 and indices[0] is None) else None
    if not isinstance(index, Tensor) or index.layout is not torch.strided or index.dim() != 1:
        return None
    return index if index.is_cpu and index.dtype in (torch.int64, torch.bool) else None


def _take_rows(a: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    index = _only_index(indices)
    return None if index is None else fast_paths.take(a, len(indices) - 1, index)


@operator(
    "index",
    aten=["index.Tensor"],
    fast={"index.Tensor": _take_rows},
    gradient={
        "index_put": formulas.only_in(formulas.INDEXING, _index_gradient),
        "_index_put_impl_": _refuse_assignment,
    },
    title="`a[rows]`, `a[mask]`, `a[rows, cols]`",
)
def index(input: Array, indices: Sequence[Array | None]) -> Array:
    only = _only_index(indices)
    if isinstance(input, Parts) and only is not None:
        taken = take_by_kernel(input, len(indices) - 1, only)  # which checks the index too
        if taken is not None:
            return taken
    lookup = _lookup(input, indices)
    dims, shape, start = lookup.dims, lookup.shape, lookup.start
    if not isinstance(input, Parts):
        return input[_as_key(lookup)]
    if len(dims) == len(shape) == 1:
        return take(input, dims[0], lookup.indices[0])
    a = listed(input, dims[-1]) if dims[-1] >= sparse_dim(input) else input
    if len(dims) == sparse_dim(a) > 1:
        found = elements_at(a, lookup.indices)
        return found.reshape((*shape, *found.shape[1:]))
    others = [dim for dim in range(a.dim()) if dim not in dims]
    before, after = ([a.shape[dim] for dim in side] for side in (others[:start], others[start:]))
    sizes = [a.shape[dim] for dim in dims]
    if len(dims) > 1:  # they become one dimension
        a = permuted(a, [*others[:start], *dims, *others[start:]])
        a = reshaped(a, (*before, torch.Size(sizes).numel(), *after))
    a = take_entries(a, start, ravel(lookup.indices, sizes))
    return result_of(reshaped(a, (*before, *shape, *after)), [input], None)


@operator(
    "index_select",
    aten=["index_select"],
    fast={"index_select": fast_paths.take},
    mode=["index_select"],
    title="`index_select`",
)
def index_select(input: Parts, dim: int, index: Tensor) -> Parts:
    """Select slices. Negative indices count from the end, as in stock's kernel for COO."""
    if not (isinstance(input, Parts) and isinstance(index, Tensor) and input.shape):
        raise Unsupported
    if index.dim() > 1 or index.dtype not in _INTEGERS:
        raise IndexError("index_select(): index must be a vector of int64 or int32")
    dim = wrapped(dim, input.dim())
    if _only_index([index]) is not None and (taken := take_by_kernel(input, dim, index)):
        return taken
    return take(input, dim, _in_bounds(index.flatten(), input.shape[dim], dim).to(input.device))


@operator("embedding", mode=["embedding"], title="`F.embedding` of a sparse table, in the mode")
def embedding(
    input: Tensor,
    weight: Parts,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """Look up rows as ``weight[input]`` does, whose gradient is sparse."""
    if not (isinstance(weight, Parts) and isinstance(input, Tensor) and input.dtype in _INTEGERS):
        raise Unsupported
    if padding_idx is not None or max_norm is not None or scale_grad_by_freq:
        raise Unsupported
    return index(weight, [input])


def _item(item: Any) -> Any:
    """Return one part of a key as None, ``...``, a slice, an integer or a tensor."""
    if item is None or item is ... or isinstance(item, slice | Parts):
        return item
    if isinstance(item, bool):
        raise Unsupported
    if not isinstance(item, Tensor | int):
        is_empty = isinstance(item, Sequence) and not item
        item = torch.as_tensor(item, dtype=torch.int64 if is_empty else None, device="cpu")
    if isinstance(item, Tensor) and item.dim() == 0:
        if item.dtype in _MASKS:
            raise Unsupported
        return builtin.index(item)
    return item


def _items(key: Any) -> list[Any]:
    """Split a key into its parts. As in PyTorch, a list that holds more than numbers is a tuple."""
    nested = Array | Sequence | slice | type(...) | None
    is_several = isinstance(key, list) and len(key) < 32 and any(isinstance(x, nested) for x in key)
    return [_item(x) for x in (key if is_several or isinstance(key, tuple) else [key])]


def _width(item: Any) -> int:
    if isinstance(item, Array) and item.dtype in _MASKS:
        return item.dim()
    return int(item is not None and item is not ...)


def _is_basic(input: Tensor, key: Any) -> bool:
    return not any(isinstance(item, Tensor) for item in _items(key))


@operator("getitem", mode=["__getitem__"], view=_is_basic)
def getitem(input: Array, key: Any) -> Array:
    """Apply integers, slices and None in turn, and then all index tensors at once."""
    items = _items(key)
    spare = input.dim() - sum(map(_width, items))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {input.dim()}")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    a, dim, seen = input, 0, 0
    indices: list[Array | None] = []
    for item in items:
        if isinstance(item, int):
            a = select(a, dim, item) if isinstance(a, Parts) else a.select(dim, item)
            continue
        if item is None:
            a = unsqueeze(a, dim) if isinstance(a, Parts) else a.unsqueeze(dim)
        elif isinstance(item, Array):
            indices += [*[None] * (dim - seen), item]
            seen = dim + _width(item)
        elif isinstance(a, Tensor) and isinstance(item, slice):
            a = a[(*[slice(None)] * dim, item)]
        elif isinstance(a, Parts) and isinstance(item, slice):
            start, end, step = item.indices(a.shape[dim])
            if step < 0:
                raise ValueError("step must be greater than zero")
            a = (
                a
                if (start, end, step) == (0, a.shape[dim], 1)
                else slice_(a, dim, start, end, step)
            )
        dim += spare if item is ... else 1 if item is None else _width(item)
    if indices:
        return index(a, indices)
    return alias(a) if a is input and isinstance(a, Parts) else a

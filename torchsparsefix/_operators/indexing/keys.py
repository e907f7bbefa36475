"""Index tensors and masks, and the whole of ``a[key]`` for `sparse_mode()`."""

import operator as builtin
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._dispatch.destinations import Destination
from ..._dispatch.promotion import Array
from ..._dispatch.record import operator
from ..._layouts.dense import densify
from ..._layouts.parts import CSR, Parts, Shape, Unsupported
from ..._layouts.tensors import take_apart
from ..._primitives import calls, fast_paths
from ..._primitives.facts import VALID
from ..._primitives.indexing import ravel
from ..._primitives.pattern import Pattern
from ..._torch.state import is_in_backward
from .. import short_paths
from .entries import (
    is_constant,
    is_constant_coo,
    listed,
    permuted,
    relabelled,
    reshaped,
    result_of,
    sparse_dim,
    take,
    wrapped,
)
from .shape import unsqueeze
from .slicing import alias, select, slice_

_MASKS, _INTEGERS = (torch.bool, torch.uint8), (torch.int32, torch.int64)


@operator("nonzero", aten=["nonzero"], mode=["nonzero"], title="`nonzero`")
def nonzero(input: Parts, *, as_tuple: bool = False) -> Any:
    a = listed(input, input.dim() - 1)
    a = a.with_values(a.values.detach()).canonical()
    found = a.pattern.indices.t()[a.values != 0].contiguous()
    if as_tuple:
        return found.unbind(1) if a.shape else (found.new_zeros(found.shape[0]),)
    return found


def _in_bounds(index: Tensor, size: int, dim: int) -> Tensor:
    """As int64, with negative indices counted from the end."""
    index = index.long()
    low, high = torch.stack(index.aminmax()).tolist() if index.numel() else (0, -1)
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
    """The adjoint of a lookup, given the empty tensor that PyTorch's formula has made for it."""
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
    if not (accumulate and is_in_backward()) or (isinstance(zeros, Parts) and zeros.count):
        _refuse_assignment()
    lookup = _lookup(zeros, indices)
    if isinstance(zeros, Parts):
        return _scattered(zeros, lookup, grad)
    key = [None if isinstance(x, slice) else x for x in _as_key(lookup)]
    dense = densify(grad) if isinstance(grad, Parts) else grad
    return torch.ops.aten.index_put(zeros, key, dense, True)  # type: ignore[no-any-return]


def _elements_at(a: Parts, lookup: _Lookup) -> Tensor:
    a = (a if a.layout is CSR and not a.batch else listed(a)).canonical()
    query = Pattern(None, torch.stack(lookup.indices), a.pattern.shape, VALID)
    found = calls.sample(a.pattern, a.values, query=query)
    return found.reshape((*lookup.shape, *a.values.shape[1:]))


@operator(
    "index",
    aten=["index.Tensor"],
    short={"index.Tensor": short_paths.index},
    gradient={"index_put": _index_gradient, "_index_put_impl_": _refuse_assignment},
    title="`a[rows]`, `a[mask]`, `a[rows, cols]`",
)
def index(input: Array, indices: Sequence[Array | None]) -> Array:
    lookup = _lookup(input, indices)
    dims, shape, start = lookup.dims, lookup.shape, lookup.start
    if not isinstance(input, Parts):
        return input[_as_key(lookup)]
    if len(dims) == len(shape) == 1:
        return result_of(take(input, dims[0], lookup.indices[0]), [input], input.format)
    a = listed(input, dims[-1]) if dims[-1] >= sparse_dim(input) else input
    if len(dims) == sparse_dim(a) > 1:
        return _elements_at(a, lookup)
    others = [dim for dim in range(a.dim()) if dim not in dims]
    before, after = ([a.shape[dim] for dim in side] for side in (others[:start], others[start:]))
    sizes = [a.shape[dim] for dim in dims]
    if len(dims) > 1:  # they become one dimension
        a = permuted(a, [*others[:start], *dims, *others[start:]])
        a = reshaped(a, (*before, torch.Size(sizes).numel(), *after))
    a = take(a, start, ravel(lookup.indices, sizes))
    return result_of(reshaped(a, (*before, *shape, *after)), [input], None)


def _index_select_gradient(
    zeros: Array, dim: int, index: Tensor, grad: Array, *, alpha: Any = 1
) -> Parts:
    """PyTorch's formula adds into an empty tensor in place."""
    is_empty = isinstance(zeros, Parts) and zeros.shape and not zeros.count
    if not (is_empty and alpha == 1 and is_in_backward()):
        _refuse_assignment()
    assert isinstance(zeros, Parts) and zeros.source is not None
    lookup = _lookup(zeros, [*[None] * wrapped(dim, zeros.dim()), index.flatten()])
    Destination(zeros.source).store(
        _scattered(zeros, lookup, grad), [zeros], is_elementwise=True, keeps_order=True
    )
    return zeros


@operator(
    "index_select",
    aten=["index_select"],
    short={"index_select": fast_paths.take},
    mode=["index_select"],
    gradient={"index_add_": _index_select_gradient},
    stock_first=is_constant_coo,
    title="`index_select`",
)
def index_select(input: Parts, dim: int, index: Tensor) -> Parts:
    """As stock's kernel for COO does, it takes negative indices too."""
    if not (isinstance(input, Parts) and isinstance(index, Tensor) and input.shape):
        raise Unsupported
    if index.dim() > 1 or index.dtype not in _INTEGERS:
        raise IndexError("index_select(): index must be a vector of int64 or int32")
    dim = wrapped(dim, input.dim())
    index = _in_bounds(index.flatten(), input.shape[dim], dim).to(input.device)
    return result_of(take(input, dim, index), [input], input.format)


def _item(item: Any) -> Any:
    """One part of a key, as None, ``...``, a slice, an integer or a tensor."""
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
    """As in PyTorch, a list that holds more than numbers stands for a tuple."""
    nested = Array | Sequence | slice | type(...) | None
    is_several = isinstance(key, list) and len(key) < 32 and any(isinstance(x, nested) for x in key)
    return [_item(x) for x in (key if is_several or isinstance(key, tuple) else [key])]


def _width(item: Any) -> int:
    if isinstance(item, Array) and item.dtype in _MASKS:
        return item.dim()
    return int(item is not None and item is not ...)


def _is_basic(input: Tensor, key: Any) -> bool:
    return not any(isinstance(item, Tensor) for item in _items(key))


@operator("getitem", mode=["__getitem__"], stock_first=is_constant, view=_is_basic)
def getitem(input: Array, key: Any) -> Array:
    """Applies integers, slices and None in turn, and then all index tensors at once."""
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

"""Constructors, conversions between layouts, `to_dense` and `coalesce`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._autograd.node import Rule, record
from ..._autograd.stock_calls import construct, converted
from ..._dispatch.promotion import Array
from ..._dispatch.record import AUTOGRAD_KEYS, COO_KEYS, SPARSE_KEYS, declare, operator
from ..._layouts.convert import convert, require_storable
from ..._layouts.dense import densify, require_room_for_gradient
from ..._layouts.padding import padded
from ..._layouts.parts import (
    BLOCKED,
    BSC,
    BSR,
    COO,
    CSC,
    CSR,
    DTYPES,
    SPARSE,
    Format,
    Parts,
    Unsupported,
)
from ..._layouts.tensors import put_together, take_apart
from ..._primitives import calls, fast_paths
from ..._primitives.backends import is_gpu
from ..._primitives.pattern import COALESCED, packed_copy
from ..._stock import formulas
from ..._torch.arrays import coalesce_unmasked
from ..._torch.state import is_tracked

Stock = Callable[..., Tensor]

_ALL_KEYS = AUTOGRAD_KEYS + SPARSE_KEYS


def require_sparse(name: str, value: Array) -> None:
    """Refuse a dense tensor for the argument `name`."""
    if not isinstance(value, Parts):
        raise RuntimeError(f"argument '{name}' must be a sparse tensor, not {value.layout}")


def _dense_for_gradient(input: Array, *args: Any) -> Tensor:
    """Do as `to_dense` does for a derivative formula, unless memory cannot hold the result."""
    require_room_for_gradient(input.shape, input.dtype, input.device)
    return to_dense(input, *args)


@operator(
    "to_dense",
    aten=["_to_dense"],
    fast={"_to_dense": lambda a, dtype=None, *_, **__: None if dtype else fast_paths.to_dense(a)},
    keys=_ALL_KEYS,
    mode=["to_dense"],
    schemas=["to_dense(Tensor a)"],
    sorts=True,
    in_formulas={formulas.LOG1P: _dense_for_gradient},
    title="`to_dense`",
)
def to_dense(
    input: Array, dtype: torch.dtype | None = None, masked_grad: bool | None = None
) -> Tensor:
    if not isinstance(input, Parts):
        return input
    if masked_grad is False and is_tracked(input.values):
        raise Unsupported
    dense = densify(input)
    return dense if dtype is None else dense.to(dtype)


@operator("coalesce_kernel", aten=["_coalesce"], keys=COO_KEYS)
def _new_canonical(a: Parts) -> Parts:
    """Sort the entries and sum the duplicates, into new values even if there are none."""
    require_sparse("a", a)
    if (a.layout is COO and not a.is_flagged) or not calls.is_canonical(a.pattern):
        return a.coalesced()
    return a.with_values(packed_copy(a.values))


def _recorded_coalesce(stock: Stock, a: Tensor) -> Tensor | None:
    """Coalesce COO under autograd. As in stock, a dense gradient passes through it unmasked."""
    if a.layout is not COO:
        return None
    return a if _is_known_canonical(take_apart(a)) else coalesce_unmasked(a)


def _is_known_canonical(a: Parts) -> bool:
    """Return True if `a` needs no coalescing. The CPU checks a COO flag, and a GPU trusts it."""
    if a.layout is COO and (not a.is_flagged or is_gpu(a.values)):
        return a.is_flagged
    return calls.is_canonical(a.pattern)


@operator(
    "coalesce",
    aten=["coalesce"],
    fast={"coalesce": fast_paths.coalesce},
    keys=_ALL_KEYS,
    schemas=["coalesce(Tensor a)"],
    direct=_new_canonical,
    recorded=_recorded_coalesce,
    title="`coalesce`",
)
def coalesce(a: Parts) -> Parts:
    """Sort the entries and sum the duplicates. Return `a` itself if that would change nothing."""
    return a if _is_known_canonical(a) else a.coalesced()


@operator("eliminate_zeros", sorts=True, title="`ops.eliminate_zeros`")
def eliminate_zeros(a: Parts) -> Parts:
    """Drop the entries, or the blocks, whose values are all 0 once duplicates are summed."""
    require_sparse("a", a)
    parts = a.canonical()
    nonzero = parts.values.detach().bool()
    kept = (nonzero if nonzero.dim() == 1 else nonzero.flatten(1).any(1)).nonzero()[:, 0]
    pointers, indices = parts.pattern.pointers, parts.pattern.indices
    indices = indices.gather(-1, kept.expand(*indices.shape[:-1], -1))
    if pointers is not None:
        pointers = torch.searchsorted(kept, pointers.contiguous()).to(pointers.dtype)
    pattern = parts.pattern.like(pointers, indices)
    return parts.with_entries(pattern, calls.gather(parts.values, kept))


def _to_layout(
    a: Parts,
    *,
    layout: torch.layout | None = None,
    blocksize: Sequence[int] | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    """Convert a sparse tensor to another layout.

    As in stock, coalesced COO to CSR and any layout to COO share the values, in their order. Other
    conversions copy them, even if they need no reordering.
    """
    layout = layout or COO
    malformed = layout not in SPARSE or (layout in BLOCKED) != bool(blocksize)
    if a.layout is layout or dense_dim is not None or malformed:
        raise Unsupported
    target = Format(layout, tuple(blocksize or ()), a.dense_dim, a.pattern.indices.dtype)
    if a.layout is COO:
        a = a.canonical() if a.is_flagged else a.coalesced()
    elif a.layout is CSR:  # whose COO form is flagged
        a = a.canonical()
    parts = convert(a, target)
    if layout is COO and a.layout is not CSR and a.count <= math.prod(a.batch):
        parts.pattern.facts |= COALESCED  # one entry or block at most in each matrix
    if layout is not COO:
        parts = padded(parts.canonical())
        if parts.pattern.indices.stride() != (1,):
            parts = parts.with_entries(calls.copy(parts.pattern), parts.values)
        may_share = layout is CSR and a.layout is COO
        if not may_share and parts.values.data_ptr() == a.values.data_ptr():
            parts = parts.with_values(packed_copy(parts.values))
    # A compressed tensor holds the very tensor that it is given, and resizes it in place.
    return put_together(parts.with_values(parts.values.detach()))


def _to_coo(a: Parts, sparse_dim: int) -> Tensor:
    if sparse_dim != a.dim() - a.dense_dim:
        raise Unsupported
    return _to_layout(a)


def _to_compressed(layout: torch.layout) -> Callable[..., Tensor]:
    def unblocked(a: Parts, dense_dim: int | None = None) -> Tensor:
        return _to_layout(a, layout=layout, dense_dim=dense_dim)

    def blocked(a: Parts, block: list[int], dense_dim: int | None = None) -> Tensor:
        return _to_layout(a, layout=layout, blocksize=block, dense_dim=dense_dim)

    return blocked if layout in BLOCKED else unblocked


def _fast_path(a: Tensor, layout: Any = None, **others: Any) -> Any:
    if others or a.layout is torch.strided:
        return None
    if layout is CSR:
        return fast_paths.to_csr(a)
    return fast_paths.to_coo(a) if layout in (None, COO) else None


_FAST_PATHS = {
    "_to_sparse": _fast_path,
    "_to_sparse.sparse_dim": lambda a, sparse_dim: _fast_path(a) if sparse_dim == 2 else None,
    "_to_sparse_csr": lambda a, dense_dim=None: _fast_path(a, CSR) if dense_dim is None else None,
}


_FROM_DENSE = Rule(lambda ctx, a, conversion: conversion(), lambda ctx, grad: [grad.to_dense()])


def _recorded_conversion(stock: Stock, a: Tensor, *args: Any, **options: Any) -> Tensor:
    conversion = functools.partial(stock, a, *args, **options)
    if a.layout is torch.strided:  # and complex, for which stock has no derivative
        return record(_FROM_DENSE, a, conversion)  # type: ignore[no-any-return]
    return converted(a, conversion) if a.dtype in DTYPES else conversion()


def _declare_conversion(
    name: str, aten: str, function: Callable[..., Tensor], target: torch.layout | None = None
) -> None:
    def refuse_vector(a: Tensor, *args: Any, layout: Any = target, **options: Any) -> None:
        """Say that a compressed layout needs two dimensions, which stock's error does not."""
        if a.dim() < 2 and layout in SPARSE and layout is not COO:
            require_storable(a.shape, Format(layout))

    declare(
        name,
        function,
        aten=[aten],
        fast=_FAST_PATHS,
        keys=_ALL_KEYS,
        recorded=_recorded_conversion,
        creates=True,
        advice=refuse_vector,
        title="" if "." in aten else f"`{name}`",
    )


_declare_conversion("to_sparse", "_to_sparse", _to_layout)
_declare_conversion("to_sparse_dims", "_to_sparse.sparse_dim", _to_coo)
for _layout in (CSR, CSC, BSR, BSC):
    _name = f"to_{str(_layout).removeprefix('torch.')}"
    _declare_conversion(_name, f"_{_name}", _to_compressed(_layout), _layout)


def _constructor(slot: int) -> Callable[..., Tensor]:
    """Make the differentiable form of a constructor whose argument `slot` holds the values."""

    def recorded(stock: Stock, *args: Any, **options: Any) -> Tensor:
        values = args[slot]
        if values.dtype not in DTYPES:
            return stock(*args, **options)
        # A compressed tensor holds the very tensor that it is given, and resizes it in place.
        given = (*args[:slot], values.detach(), *args[slot + 1 :])
        return construct(values, lambda: stock(*given, **options))

    return recorded


declare(
    "coo_tensor",
    aten=["sparse_coo_tensor.indices", "sparse_coo_tensor.indices_size"],
    keys=AUTOGRAD_KEYS,
    recorded=_constructor(1),
    creates=True,
    title="The gradient of `sparse_coo_tensor`",
)
declare(
    "compressed_tensor",
    aten=[
        "sparse_compressed_tensor.comp_plain_value",
        "sparse_compressed_tensor.comp_plain_value_size",
        "_sparse_compressed_tensor_unsafe",
    ],
    keys=AUTOGRAD_KEYS,
    recorded=_constructor(2),
    creates=True,
    title="The gradient of `sparse_csr_tensor` and its kin",
)

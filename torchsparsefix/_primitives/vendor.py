"""The primitives by PyTorch's own sparse kernels, which are cuSPARSE's on CUDA.

Each function takes its primitive's arguments, and returns None for those that stock lacks or gets
wrong. Like stock, they trust the indices, and wait for the stream only to learn a size.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import arrays
from .._torch.library import Stock
from .facts import CANONICAL, DISORDERED, FLAGGED, VALID
from .faults import pattern_fault
from .indexing import coordinates, find, ravel

Shape = Sequence[int]

BLAS_DTYPES = frozenset((torch.float32, torch.float64, torch.complex64, torch.complex128))

# Those that a GPU takes from here even when it has our library.
PREFERRED = frozenset(("_spmm", "_sddmm"))

# Kept before PyTorch is patched, by whether the tensors are on CUDA.
_ADDMM, _SAMPLED_ADDMM, _COALESCE = (
    {False: Stock(f"aten::{name}", f"{key}CPU"), True: Stock(f"aten::{name}", f"{key}CUDA")}
    for name, key in (
        ("addmm.out", "SparseCsr"),
        ("sparse_sampled_addmm.out", "SparseCsr"),
        ("_coalesce", "Sparse"),
    )
)


def _packed(array: Tensor) -> Tensor:
    return array.resolve_conj().resolve_neg().contiguous()


def _is_in_order(facts: int) -> bool:
    return bool(facts & FLAGGED) or facts & CANONICAL == CANONICAL


def _csr(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor, facts: int
) -> Tensor | None:
    """A stock CSR matrix with these entries in this order, if there is one."""
    if pointers is None:
        if not _is_in_order(facts):
            return None
        pointers, indices = arrays.compress_rows(indices[0].contiguous(), shape[0]), indices[1]
    elif facts & DISORDERED or indices.shape[0] > math.prod(shape):
        return None
    packed = pointers.contiguous(), indices.contiguous(), _packed(values)
    return arrays.new_compressed(*packed, shape, torch.sparse_csr)


def _by_rows(rows: Tensor, cols: Tensor, shape: Shape, values: Tensor) -> Tensor | None:
    rows, order = rows.sort(stable=True)
    return _csr(arrays.compress_rows(rows, shape[0]), cols[order], shape, values[order], 0)


def _spmm(
    pointers: Tensor | None,
    indices: Tensor,
    shape: Shape,
    values: Tensor,
    dense: Tensor,
    transpose: bool,
    facts: int = 0,
) -> Tensor | None:
    if dense.dtype not in BLAS_DTYPES:
        return None
    out = dense.new_zeros(shape[transpose], dense.shape[1])
    if not (values.numel() and dense.numel()):
        return out
    matrix = None if transpose else _csr(pointers, indices, shape, values, facts)
    if matrix is None:
        rows, cols = coordinates(pointers, indices)
        sides = (cols, rows, shape[::-1]) if transpose else (rows, cols, shape)
        matrix = _by_rows(*sides, values)
    if matrix is None:
        return None
    return _ADDMM[out.is_cuda](out, matrix, _packed(dense), beta=0, alpha=1, out=out)  # type: ignore[no-any-return]


def _sddmm(
    pointers: Tensor | None, indices: Tensor, shape: Shape, x: Tensor, y: Tensor, facts: int = 0
) -> Tensor | None:
    if x.dtype not in BLAS_DTYPES:
        return None
    values = x.new_zeros(indices.shape[-1])
    if not (values.numel() and x.numel()):
        return values
    out = _csr(pointers, indices, shape, values, facts)
    if out is None:
        return None
    _SAMPLED_ADDMM[x.is_cuda](out, _packed(x), _packed(y).t(), beta=0, alpha=1, out=out)
    return values


def _check(pointers: Tensor | None, indices: Tensor, shape: Shape, wait: bool) -> int:
    if wait:
        if fault := pattern_fault(pointers, indices, shape):
            raise RuntimeError(fault)
        in_order = (ravel(coordinates(pointers, indices), shape).diff() > 0).all()
        return CANONICAL if in_order else VALID | DISORDERED
    if pointers is None:
        wrong = [(row < 0) | (row >= size) for row, size in zip(indices, shape, strict=True)]
    else:
        wrong = [(indices < 0) | (indices.long() >= shape[1]), pointers.diff() < 0]
        wrong += [pointers[:1] != 0, pointers[-1:] != indices.shape[0]]
    if wrong:
        arrays.assert_on_device(~torch.cat(wrong).any(), "an index is out of bounds")
    return VALID


def _coalesce(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor, facts: int = 0
) -> tuple[Tensor, ...] | None:
    if not shape:
        return None
    coords, full_shape = coordinates(pointers, indices), (*shape, *values.shape[1:])
    given = arrays.new_coo(coords.contiguous(), _packed(values), full_shape, False)
    summed = _COALESCE[values.is_cuda](given)
    values, coords = arrays.coo_values(summed), arrays.coo_indices(summed)
    return _as(pointers, values.clone(), coords.clone(), shape)


def _as(like: Tensor | None, values: Tensor, coords: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """A primitive's results, in the form that has `like` for pointers."""
    if like is None:
        return values, coords.new_empty(0), coords
    pointers = arrays.compress_rows(coords[0].contiguous(), shape[0])
    return values, pointers.to(like.dtype), coords[1].to(like.dtype, copy=True)


def _locate(*args: Any) -> Tensor:
    keys, queries = (ravel(coordinates(p, i), shape) for p, i, shape in (args[:3], args[3:6]))
    return find(keys.contiguous(), queries.contiguous())


def _gather(values: Tensor, positions: Tensor) -> Tensor:
    padded = torch.cat([values.new_zeros(1, *values.shape[1:]), values])
    return padded.index_select(0, positions + 1)


def _scatter_add(
    out: Tensor,
    pointers: Tensor | None,
    indices: Tensor,
    shape: Shape,
    values: Tensor,
    alpha: float,
    facts: int = 0,
) -> Tensor:
    flat = out.view(math.prod(shape), *values.shape[1:])
    keys = ravel(coordinates(pointers, indices), shape)
    if values.dtype not in (torch.float16, torch.bfloat16):
        flat.index_add_(0, keys, values.clone() if alpha == 1 else values * alpha)
        return out
    # Round once. Every repeat writes the sum of them all, which spares counting the positions.
    keys, order = keys.sort(stable=True)
    first, wide = torch.searchsorted(keys, keys), values[order].float()
    sums = torch.zeros_like(wide).index_add_(0, first, wide)
    flat[keys] = flat[keys].float().add_(sums[first], alpha=alpha).to(out.dtype)
    return out


def _to_dense(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor, facts: int = 0
) -> Tensor:
    out = values.new_zeros((*shape, *values.shape[1:]))
    return _scatter_add(out, pointers, indices, shape, values, 1)


def _merge(*args: Any) -> tuple[Tensor, ...] | None:
    like, shape, (intersect, *facts) = args[0], args[2], args[8:]
    if not shape:
        return None
    sides = []
    for (pointers, indices, _, values), known in zip((args[:4], args[4:8]), facts, strict=True):
        coords = coordinates(pointers, indices)
        if intersect and not _is_in_order(known):
            values, _, coords = _coalesce(None, coords, shape, values)  # type: ignore[misc]
        sides.append((coords, values))
    (a, a_values), (b, b_values) = sides
    if not intersect:
        values, _, coords = _coalesce(
            None, torch.cat([a, b], 1), shape, torch.cat([a_values, b_values])
        )  # type: ignore[misc]
        return _as(like, values, coords, shape)
    partners = _locate(None, b, shape, None, a, shape)
    met = (partners >= 0).nonzero()[:, 0]
    return _as(like, a_values[met] * b_values[partners[met]], a[:, met], shape)


KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for kernel in (
        *(_check, _coalesce, _locate, _gather, _scatter_add),
        *(_to_dense, _merge, _spmm, _sddmm),
    )
}

"""The primitives by PyTorch's own kernels: cuSPARSE for the products, and dense calls for the rest.

A GPU takes these ahead of our CUDA library. Each function takes its primitive's arguments, and
returns None for those that stock lacks or gets wrong. They wait for the stream only to learn a
size. The products trust the indices, as stock does; the others assert on the device.
"""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import arrays
from .._torch.library import Stock
from .facts import CANONICAL, DISORDERED, FLAGGED, UNIQUE, VALID
from .faults import pattern_fault
from .indexing import compress, coordinates, expand, find, ranges, ravel

Shape = Sequence[int]

BLAS_DTYPES = frozenset((torch.float32, torch.float64, torch.complex64, torch.complex128))

_HALVES = (torch.float16, torch.bfloat16)
_INT32_MAX = 2**31 - 1

# The dtypes in which repeats are summed, so that the sum rounds once.
_WIDER = dict.fromkeys(_HALVES, torch.float32)
_WIDER |= {torch.float32: torch.float64, torch.complex64: torch.complex128}

# Kept before PyTorch is patched, by whether the tensors are on CUDA.
_ADDMM, _SAMPLED_ADDMM, _SPARSE_MATMUL = (
    {False: Stock(f"aten::{name}", f"{key}CPU"), True: Stock(f"aten::{name}", f"{key}CUDA")}
    for name, key in (
        ("addmm.out", "SparseCsr"),
        ("sparse_sampled_addmm.out", "SparseCsr"),
        ("_sparse_sparse_matmul", "Sparse"),
    )
)


class emulation:
    is_on = False  # CPU tensors take the GPU's routes


@functools.cache
def _is_ampere_or_later(device: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8


def has_half_products(tensor: Tensor) -> bool:
    """Return True if cuSPARSE multiplies float16 and bfloat16 CSR on this tensor's device."""
    return tensor.is_cuda and _is_ampere_or_later(tensor.get_device())


@functools.cache
def _has_triton() -> bool:
    return torch.version.hip is None and importlib.util.find_spec("triton") is not None


def has_block_kernel(values: Tensor, dense: Tensor) -> bool:
    """Return True if stock multiplies these blocks without a temporary for each of them."""
    count, height, width = values.shape
    if height != width or height < 2 or not (count and dense.numel()):
        return False
    if values.dtype not in (torch.float32, *_HALVES) or values.is_cpu:
        return values.dtype in BLAS_DTYPES and max(count, *dense.shape) <= _INT32_MAX
    is_tiled = height >= 16 and height.bit_count() == 1 and dense.shape[1] % height == 0
    return is_tiled and _has_triton()


def block_product(
    pointers: Tensor, indices: Tensor, shape: Shape, values: Tensor, dense: Tensor, facts: int = 0
) -> Tensor:
    """Multiply a matrix of blocks and a dense one, where `has_block_kernel` says that stock can."""
    sizes = shape[0] * values.shape[1], shape[1] * values.shape[2]
    packed = pointers.contiguous(), indices.contiguous(), _packed(values)
    matrix = arrays.new_compressed(*packed, sizes, torch.sparse_bsr)
    out = dense.new_zeros(sizes[0], dense.shape[1])
    return _ADDMM[out.is_cuda](out, matrix, _packed(dense), beta=0, alpha=1, out=out)  # type: ignore[no-any-return]


def _packed(array: Tensor) -> Tensor:
    """Return the array with contiguous strides, even for one entry, and no sign bits."""
    return array.resolve_conj().resolve_neg().contiguous().view(-1).view(array.shape)


def _wide(values: Tensor) -> Tensor:
    return values.to(_WIDER.get(values.dtype, values.dtype))


def _is_in_order(facts: int) -> bool:
    return bool(facts & FLAGGED) or facts & CANONICAL == CANONICAL


def _csr(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor, facts: int
) -> Tensor | None:
    """Return a stock CSR matrix with these entries in this order, if there is one."""
    if pointers is None:
        if not _is_in_order(facts):
            return None
        pointers, indices = arrays.compress_rows(indices[0].contiguous(), shape[0]), indices[1]
    elif facts & DISORDERED or indices.shape[0] > math.prod(shape):
        return None
    packed = pointers.contiguous(), indices.contiguous(), _packed(values)
    return arrays.new_compressed(*packed, shape, torch.sparse_csr)


def _by_rows(coords: Tensor, shape: Shape, values: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return the entries as a CSR matrix, which cuSPARSE takes unsorted, and their sources."""
    rows, order = coords[0].sort(stable=True)
    pointers = arrays.compress_rows(rows, shape[0])
    return _csr(pointers, coords[1][order], shape, values[order], 0), order


def _spmm(
    pointers: Tensor | None,
    indices: Tensor,
    shape: Shape,
    values: Tensor,
    dense: Tensor,
    transpose: bool,
    facts: int = 0,
) -> Tensor | None:
    if dense.dtype in _HALVES and not has_half_products(dense):
        if dense.is_cpu and not emulation.is_on and values.shape[0] < max(shape):
            return None  # the reference widens only the rows that these few entries touch
        wide = _spmm(pointers, indices, shape, values.float(), dense.float(), transpose, facts)
        return None if wide is None else wide.to(dense.dtype)
    if not (dense.dtype in BLAS_DTYPES or dense.dtype in _HALVES):
        return None
    out = dense.new_zeros(shape[transpose], dense.shape[1])
    if not (values.numel() and dense.numel()):
        return out
    matrix = None if transpose else _csr(pointers, indices, shape, values, facts)
    if matrix is None:
        coords = coordinates(pointers, indices)
        if values.shape[0] > math.prod(shape):  # which cuSPARSE refuses
            values, _, coords = _coalesce(None, coords, shape, values, facts)
        sides = (coords.flip(0), shape[::-1]) if transpose else (coords, shape)
        matrix = _by_rows(*sides, values)[0]
    return _ADDMM[out.is_cuda](out, matrix, _packed(dense), beta=0, alpha=1, out=out)  # type: ignore[no-any-return]


def _sddmm(
    pointers: Tensor | None, indices: Tensor, shape: Shape, x: Tensor, y: Tensor, facts: int = 0
) -> Tensor | None:
    if x.dtype in _HALVES:
        wide = _sddmm(pointers, indices, shape, x.float(), y.float(), facts)
        return None if wide is None else wide.to(x.dtype)
    if x.dtype not in BLAS_DTYPES:
        return None
    values = x.new_zeros(indices.shape[-1])
    if not (values.numel() and x.numel()):
        return values
    out, order = _csr(pointers, indices, shape, values, facts), None
    if out is None:
        out, order = _by_rows(coordinates(pointers, indices), shape, values)
    if out is None:
        return None
    _SAMPLED_ADDMM[x.is_cuda](out, _packed(x), _packed(y).t(), beta=0, alpha=1, out=out)
    return values if order is None else values.index_copy_(0, order, out.values())


def _spgemm(*args: Any) -> tuple[Tensor, ...] | None:
    like, shape, dtype = args[0], (args[2][0], args[6][1]), args[3].dtype
    is_served = dtype in BLAS_DTYPES or dtype in _HALVES
    if not is_served or max(*args[2], *args[6], len(args[3]), len(args[7])) > _INT32_MAX:
        return None
    if not (args[3].numel() and args[7].numel()):
        return _as(like, args[3].new_empty(0), like.new_empty(2, 0, dtype=torch.int64), shape)
    a, b = (
        arrays.new_coo(
            coordinates(p, i), _packed(x.float() if dtype in _HALVES else x), sizes, True
        )
        for p, i, sizes, x in (args[:4], args[4:8])
    )
    product = _SPARSE_MATMUL[like.is_cuda](a, b)
    values = arrays.coo_values(product).to(dtype, copy=True)
    return _as(like, values, arrays.coo_indices(product), shape)


def _sparse_dot(pointers: Tensor, indices: Tensor, shape: Shape, *args: Any) -> Tensor:
    """Walk the shorter row of each pair, so that the work is no more than the product's own."""
    sides = []
    for (p, i, sizes, values), lines in zip(
        (args[:4], args[4:8]), coordinates(pointers, indices), strict=True
    ):
        keys = ravel(coordinates(p, i), sizes).contiguous()
        sides.append((p.long()[lines], p.diff().long()[lines], lines * sizes[1], keys, i, values))
    is_left = sides[0][1] <= sides[1][1]
    total = _wide(args[3].new_zeros(indices.shape[0]))
    for walked, searched, chosen in ((*sides, is_left), (*sides[::-1], ~is_left)):
        (starts, lengths, _, _, columns, values), (_, _, firsts, keys, _, others) = walked, searched
        entry, at = ranges(starts, lengths * chosen)
        found = find(keys, firsts[entry] + columns[at])
        terms = _wide(values[at]) * _wide(_gather(others, found))
        total.index_add_(0, entry, terms.masked_fill_(found < 0, 0))
    return total.to(args[3].dtype)


def is_ascending(pointers: Tensor | None, indices: Tensor, shape: Shape) -> Tensor:
    """Return, on the device, whether the entries are sorted and unique. Any indices are safe."""
    if pointers is None:
        return (ravel(indices, shape).diff() > 0).all()
    entries = torch.arange(indices.shape[0], dtype=pointers.dtype, device=pointers.device)
    rows = torch.searchsorted(pointers.contiguous(), entries, right=True)
    return ((rows.diff() > 0) | (indices.diff() > 0)).all()


def _check(pointers: Tensor | None, indices: Tensor, shape: Shape, wait: bool = True) -> int:
    if pointers is None:
        wrong = [(row < 0) | (row >= size) for row, size in zip(indices, shape, strict=True)]
    elif pointers.shape != (shape[0] + 1,) or pointers.dtype is not indices.dtype:
        raise RuntimeError(pattern_fault(pointers, indices, shape))
    else:
        wrong = [(indices < 0) | (indices.long() >= shape[1]), pointers.diff() < 0]
        wrong += [pointers[:1] != 0, pointers[-1:] != indices.shape[0]]
    is_valid = ~torch.cat(wrong or [indices.new_zeros(0, dtype=torch.bool)]).any()
    if wait:
        verdict = int(is_valid * (1 + is_ascending(pointers, indices, shape)))
        if verdict:
            return CANONICAL if verdict == 2 else VALID | DISORDERED
    elif indices.is_cuda:
        arrays.assert_on_device(is_valid, "an index is out of bounds")
        return VALID
    elif is_valid.tolist():  # the CPU plays that assertion, without a call that looks like a wait
        return VALID
    raise RuntimeError(pattern_fault(pointers, indices, shape))


def _coordinates(pointers: Tensor | None, indices: Tensor, shape: Shape, facts: int) -> Tensor:
    """Return the coordinates of a pattern, after asserting that it is valid."""
    if not facts & VALID:
        _check(pointers, indices, shape, False)
    return coordinates(pointers, indices)


def _coalesce(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor, facts: int = 0
) -> tuple[Tensor, ...]:
    *pattern, order, offsets = _sort(pointers, indices, shape, facts)
    if offsets.shape[0] > order.shape[0]:  # nothing repeats
        return _packed(values.index_select(0, order)), *pattern
    return _segment_sum(values, order, offsets), *pattern


def _sort(
    pointers: Tensor | None, indices: Tensor, shape: Shape, facts: int = 0
) -> tuple[Tensor, ...]:
    coords = _coordinates(pointers, indices, shape, facts)
    count = coords.shape[1]
    if _is_in_order(facts):
        order, starts = (torch.arange(count, device=coords.device) for _ in range(2))
    else:
        keys, order = ravel(coords, shape).sort(stable=True)
        starts = keys.diff(prepend=keys.new_full((1,), -1)).nonzero()[:, 0]
    offsets = torch.cat([starts, starts.new_full((1,), count)])
    return *_as(pointers, order, coords.index_select(1, order[starts]), shape)[1:], order, offsets


def _segment_sum(values: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    terms = _wide(values.index_select(0, order))
    total = terms.new_zeros(offsets.shape[0] - 1, *values.shape[1:])
    return total.index_add_(0, expand(offsets, order.shape[0]), terms).to(values.dtype)


def _transpose(
    pointers: Tensor, indices: Tensor, shape: Shape, facts: int = 0
) -> tuple[Tensor, ...]:
    rows, cols = _coordinates(pointers, indices, shape, facts)
    cols, order = cols.sort(stable=True)
    return compress(cols, shape[1]).to(indices.dtype), rows[order].to(indices.dtype), order


def _as(like: Tensor | None, values: Tensor, coords: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """Return a primitive's results, in the form that has `like` for pointers."""
    if like is None:
        return values, coords.new_empty(0), coords
    pointers = arrays.compress_rows(coords[0].contiguous(), shape[0])
    return values, pointers.to(like.dtype), coords[1].to(like.dtype, copy=True)


def _locate(*args: Any) -> Tensor:
    facts = (*args[6:], 0, 0)
    keys, queries = (
        ravel(_coordinates(p, i, shape, known), shape).contiguous()
        for (p, i, shape), known in zip((args[:3], args[3:6]), facts, strict=False)
    )
    return find(keys, queries)


def _gather(values: Tensor, positions: Tensor) -> Tensor:
    if not values.shape[0]:
        return values.new_zeros(1, *values.shape[1:]).index_select(0, positions + 1)
    is_absent = positions == -1
    found = values.index_select(0, positions + is_absent).contiguous()
    return found.masked_fill_(is_absent.view(-1, *[1] * (values.dim() - 1)), 0)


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
    keys = ravel(_coordinates(pointers, indices, shape, facts), shape)
    if values.dtype not in _WIDER or (facts & (UNIQUE | FLAGGED) and values.dtype not in _HALVES):
        flat.index_add_(0, keys, values.clone() if alpha == 1 else values * alpha)
        return out
    # Round once. Every repeat writes the sum of them all, which spares counting the positions.
    keys, order = keys.sort(stable=True)
    first, wide = torch.searchsorted(keys, keys), _wide(values[order])
    sums = torch.zeros_like(wide).index_add_(0, first, wide)
    flat[keys] = _wide(flat[keys]).add_(sums[first], alpha=alpha).to(out.dtype)
    return out


def _to_dense(
    pointers: Tensor | None, indices: Tensor, shape: Shape, values: Tensor, facts: int = 0
) -> Tensor:
    out = values.new_zeros((*shape, *values.shape[1:]))
    return _scatter_add(out, pointers, indices, shape, values, 1, facts)


def _merge(*args: Any) -> tuple[Tensor, ...]:
    like, shape, (intersect, *facts) = args[0], args[2], (*args[8:], 0, 0)
    sides = []
    for (pointers, indices, _, values), known in zip((args[:4], args[4:8]), facts, strict=False):
        coords = _coordinates(pointers, indices, shape, known)
        if intersect and not _is_in_order(known):
            values, _, coords = _coalesce(None, coords, shape, values, VALID)
        sides.append((coords, values))
    (a, a_values), (b, b_values) = sides
    if not intersect:
        both = torch.cat([a, b], 1), shape, torch.cat([a_values, b_values])
        values, _, coords = _coalesce(None, *both, VALID)
        return _as(like, values, coords, shape)
    partners = _locate(None, b, shape, None, a, shape, VALID, VALID)
    met = (partners >= 0).nonzero()[:, 0]
    products = _packed(a_values[met] * b_values[partners[met]])
    return _as(like, products, a.index_select(1, met), shape)


KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for kernel in (
        *(_check, _sort, _coalesce, _segment_sum, _transpose, _locate, _gather, _merge),
        *(_to_dense, _scatter_add, _spmm, _sddmm, _spgemm, _sparse_dot),
    )
}

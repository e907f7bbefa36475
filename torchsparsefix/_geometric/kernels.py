"""Products of a sparse matrix that has several numbers an entry, one for each head.

`values` is (entries, heads), and head h goes with the h-th of equal spans of a dense row. The
pattern has either form, in any order, and repeated entries count separately. The *term* of entry
``e = (i, j)`` in column ``c`` of head ``h`` is ``values[e, h] * dense[j, c]``.

`winners` is empty, or the values, the dense operand and the result of an `extreme`. A product then
counts only the places ``(e, c)`` whose term attained that extreme.

The functions in dense torch calls define each product, and serve what the native kernels do not.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._primitives import fused
from .._primitives.faults import pattern_fault
from .._primitives.indexing import coordinates
from .._primitives.pattern import Pattern
from .._primitives.schemas import LIBRARY
from .._torch.library import Kernel, quickest
from .._torch.state import is_symbolic

_CHUNK_ELEMENTS = 1 << 22


def _define(name: str, parameters: str, result: str = "Tensor") -> Kernel:
    LIBRARY.define(
        f"{name}(Tensor? pointers, Tensor indices, int[] shape, {parameters}) -> {result}"
    )
    return quickest(f"sparsefix::{name}")


# Not a list, for which PyTorch could not loop over a batch of gradients.
_WINNERS = "Tensor? factors=None, Tensor? candidates=None, Tensor? best=None"
_SPMM = _define("_head_spmm", f"Tensor values, Tensor dense, bool transpose, {_WINNERS}")
_SDDMM = _define("_head_sddmm", f"Tensor x, Tensor y, int heads, {_WINNERS}")
_EXTREME = _define(
    "_head_extreme", "Tensor values, Tensor dense, Tensor initial, bool minimum", "(Tensor, Tensor)"
)


def _is_native(dense: Tensor) -> bool:
    return fused.serves(dense) and dense.shape[1] > 0 and not is_symbolic()


def _require_valid(p: Pattern) -> None:
    if fault := pattern_fault(p.pointers, p.indices, p.shape):
        raise RuntimeError(fault) from None


def _run(kernel: Kernel, p: Pattern, *args: object) -> Tensor:
    try:
        return kernel(p.pointers, p.indices, p.shape, *args)  # type: ignore[no-any-return]
    except RuntimeError:
        _require_valid(p)
        raise


def _chunks(p: Pattern, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield stretches of the entries with their rows and columns, so that memory stays bounded."""
    _require_valid(p)
    rows, cols = coordinates(p.pointers, p.indices)
    step = max(1, _CHUNK_ELEMENTS // max(1, width))
    for start in range(0, p.count, step):
        part = slice(start, start + step)
        yield part, rows[part], cols[part]


def scale_heads(rows: Tensor, factors: Tensor) -> Tensor:
    """Multiply each head of each row by its factor."""
    return (rows.unflatten(1, (factors.shape[1], -1)) * factors[:, :, None]).flatten(1)


def _if_winning(
    terms: Tensor, winners: Sequence[Tensor], part: slice, rows: Tensor, cols: Tensor
) -> Tensor:
    if not winners:
        return terms
    values, dense, best = winners
    return terms * (scale_heads(dense[cols], values[part]) == best[rows])


def spmm(
    p: Pattern, values: Tensor, dense: Tensor, transpose: bool, winners: Sequence[Tensor] = ()
) -> Tensor:
    """Sum the terms of each row, or with `transpose` those of the transposed matrix."""
    if _is_native(dense):
        return _run(_SPMM, p, values, dense, transpose, *winners)
    wide = torch.promote_types(dense.dtype, torch.float64) if dense.is_floating_point() else None
    like = values[:0, :1] * dense[:0]  # under `vmap`, batched if either is
    out = like.new_zeros(p.shape[transpose], dense.shape[1], dtype=wide)
    for part, rows, cols in _chunks(p, dense.shape[1]):
        targets, sources = (cols, rows) if transpose else (rows, cols)
        terms = _if_winning(scale_heads(dense[sources], values[part]), winners, part, rows, cols)
        out.index_put_((targets,), terms.to(out.dtype), accumulate=True)
    return out.to(dense.dtype)


def sddmm(p: Pattern, x: Tensor, y: Tensor, heads: int, winners: Sequence[Tensor] = ()) -> Tensor:
    """Take the dot product of each head of ``x[i]`` and ``y[j]``, for each entry ``(i, j)``."""
    if _is_native(x):
        return _run(_SDDMM, p, x, y, heads, *winners)
    dots = [x.new_empty(0, heads)]
    for part, rows, cols in _chunks(p, x.shape[1]):
        terms = _if_winning(x[rows] * y[cols], winners, part, rows, cols)
        dots.append(terms.unflatten(1, (heads, -1)).sum(2))
    return torch.cat(dots)


def extreme(
    p: Pattern, values: Tensor, dense: Tensor, initial: Tensor, minimum: bool
) -> Sequence[Tensor]:
    """Find the largest or smallest term of each row, and count the terms that equal it.

    NaN wins, and an empty row keeps `initial`. The count includes `initial` where that equals the
    result, because the gradient of `scatter_reduce` does so even with ``include_self=False``.
    """
    if _is_native(dense):
        return _run(_EXTREME, p, values, dense, initial, minimum)  # type: ignore[return-value]
    best, reduce = initial.clone(), "amin" if minimum else "amax"
    for part, rows, cols in _chunks(p, dense.shape[1]):  # starts each row from one of its terms
        terms = scale_heads(dense[cols], values[part])
        best.scatter_(0, rows[:, None].expand_as(terms), terms)
    for part, rows, cols in _chunks(p, dense.shape[1]):
        terms = scale_heads(dense[cols], values[part])
        best.scatter_reduce_(0, rows[:, None].expand_as(terms), terms, reduce)
    ones = torch.ones_like(values), torch.ones_like(dense)
    return best, spmm(p, *ones, False, (values, dense, best)) + (initial == best)

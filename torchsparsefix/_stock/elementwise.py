"""The elementwise calls that stock serves.

Stock's functions of a COO tensor call `coalesce` first, which is ours and checks the indices and
the flag. Its in-place forms, and all its functions of a compressed tensor, map the stored values
one by one.
"""

from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import COO, CSR, SPARSE, is_inexact
from .._primitives.backends import is_gpu
from .._torch.arrays import coo_indices, coo_values, entry_count
from .conversion import is_known_canonical
from .table import serves

_REAL = (int, float)
# Beyond this many entries our new arrays are quicker to make than stock's on the CPU.
_LARGE = 1 << 17


def _has_room(out: Tensor, a: Tensor) -> bool:
    """Return True if `out` is COO and stock can resize its arrays for `a`. NumPy's cannot grow."""
    return out.layout is COO and (
        entry_count(a) <= entry_count(out)
        or all(x.untyped_storage().resizable() for x in (coo_indices(out), coo_values(out)))
    )


@serves("unary", "Unary functions of COO, and of canonical CSR and CSC")
def _maps(a: Tensor, *, out: Tensor | None) -> bool:
    if out is a:
        return is_known_canonical(a)
    if out is not None:
        return a.layout is COO and _has_room(out, a)
    if a.is_cpu and entry_count(a) > _LARGE:
        return False
    return a.layout is COO or is_known_canonical(a)


@serves("angle", "`angle` of canonical CSR")
def _finds_angles(a: Tensor, *, out: Tensor | None) -> bool:
    return a.layout is CSR and out is None and _maps(a, out=out)


@serves("nan_to_num", "`nan_to_num` of COO")
def _replaces(a: Tensor, *replacements: Any, out: Tensor | None) -> bool:
    return a.layout is COO and _maps(a, out=out)


@serves("round", "`round` to integers, of COO and of canonical CSR")
def _rounds(a: Tensor, *, out: Tensor | None, decimals: int | None = None) -> bool:
    return decimals is None and a.layout in (COO, CSR) and _maps(a, out=out)


@serves("neg", "`neg` from COO into COO")
def _negates(a: Tensor, *, out: Tensor | None) -> bool:
    return out is not None and a.layout is COO and a.dtype is out.dtype and _has_room(out, a)


@serves("pow", "Real powers of COO that keep its dtype")
def _raises_to(a: Tensor, exponent: Any, *, out: Tensor | None) -> bool:
    """That includes negative powers, which stock takes of the stored entries alone."""
    if a.is_inference() and not torch.is_inference_mode_enabled():  # stock fails an assertion
        return False
    is_real = isinstance(exponent, _REAL) and exponent != 0
    is_served = a.layout is COO and is_real and out is None and _maps(a, out=out)
    return is_served and torch.result_type(a, exponent) is a.dtype


@serves("div", "COO divided by a number")
def _divides(a: Any, b: Any, *, rounding_mode: str | None = None, out: Tensor | None) -> bool:
    """Stock divides entry by entry."""
    if not isinstance(a, Tensor) or a.layout is not COO:
        return False
    if isinstance(b, Tensor) and (b.dim() or b.layout in SPARSE):
        return False
    if out is not None and out is not a and not _has_room(out, a):
        return False
    if rounding_mode is None and (is_inexact(a.dtype) or a.dtype in (torch.int32, torch.int64)):
        return True
    return is_gpu(a) and a.is_coalesced()


@serves("floor_divide", "Coalesced COO divided by a number, on a GPU")
def _floors(a: Any, b: Any, *, out: Tensor | None) -> bool:
    return _divides(a, b, rounding_mode="floor", out=out)

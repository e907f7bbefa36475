"""Sparse times dense with a sparse result, which stores the rows where the matrix has entries."""

import torch
from torch import Tensor

from ..._dispatch.promotion import Array, Number, shared
from ..._dispatch.record import AUTOGRAD_KEYS, SPARSE_KEYS, operator
from ..._layouts.elements import elements
from ..._layouts.parts import Parts, Unsupported, from_coordinates
from ..._primitives import calls
from ..._primitives.pattern import COALESCED, Pattern
from .matmul import require_multipliable, scaled_sum

_KEYS = AUTOGRAD_KEYS + SPARSE_KEYS


@operator(
    "hspmm",
    aten=["hspmm"],
    keys=[key for key in _KEYS if key.endswith("CPU")],  # a GPU keeps stock's kernel
    promotion=shared,
    title="`hspmm`, on the CPU",
)
def hspmm(mat1: Array, mat2: Array, *, dtype: torch.dtype) -> Parts:
    """Return the product as COO with one sparse dimension, whose values are its rows."""
    if not (isinstance(mat1, Parts) and isinstance(mat2, Tensor) and mat1.dim() == mat2.dim() == 2):
        raise Unsupported
    require_multipliable(mat1.shape, mat2.shape)
    a = elements(mat1, 0).canonical()
    rows, cols = a.pattern.indices.unbind()
    used, numbers = rows.unique_consecutive(return_inverse=True)
    pattern = Pattern(None, torch.stack([numbers, cols]), (len(used), a.shape[1]), COALESCED)
    return from_coordinates(used[None], calls.spmm(pattern, a.values, mat2), a.shape[:1], COALESCED)


@operator("smm", aten=["smm"], keys=_KEYS, promotion=shared, title="`smm`")
def smm(input: Array, mat2: Array, *, dtype: torch.dtype) -> Parts:
    """Return the product as COO that lists every element of those rows."""
    return elements(hspmm(input, mat2, dtype=dtype), 0)


@operator("sspaddmm", aten=["sspaddmm"], keys=_KEYS, promotion=shared, title="`sspaddmm`")
def sspaddmm(
    input: Array,
    mat1: Array,
    mat2: Array,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    dtype: torch.dtype,
) -> Parts:
    """Return ``beta * input + alpha * smm(mat1, mat2)``, in the format of the sparse `input`."""
    if not isinstance(input, Parts) or input.shape != (*mat1.shape[:1], *mat2.shape[1:]):
        raise Unsupported
    return scaled_sum(input, smm(mat1, mat2, dtype=dtype), beta, alpha, input.format)

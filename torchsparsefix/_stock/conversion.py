"""The casts and copies that stock serves."""

from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import BLOCKED, COO, SPARSE, is_inexact
from .._layouts.tensors import compressed_arrays
from .._primitives import fast_paths
from .._primitives.backends import checks_first, is_gpu, switches
from .._torch.arrays import entry_count, is_expanded
from .._torch.state import is_tracked
from .table import serves


def is_known_canonical(a: Tensor) -> bool:
    """Return True if `a` is known to be sorted, without duplicates, and flagged so if it is COO.

    The CPU reads the indices. A GPU would have to wait for that, so it takes the flag's word.
    """
    if a.is_cpu and switches.are_fast_paths_open:
        return fast_paths.is_canonical(a)  # type: ignore[no-any-return]
    return a.layout is COO and is_gpu(a) and a.is_coalesced()


def is_linear_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Return True if casting duplicates one by one gives their sum's cast, up to rounding."""
    return is_inexact(target) and (is_inexact(source) or source in (torch.int32, torch.int64))


@serves("cast", "Casts that need no duplicates summed first")
def _casts(a: Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> bool:
    """A GPU does not wait to learn whether a compressed matrix repeats a column."""
    if dtype is None or dtype is a.dtype or a.layout not in SPARSE:
        return True
    if is_linear_cast(a.dtype, dtype) or is_known_canonical(a):
        return True
    return a.layout is not COO and is_gpu(a) and not checks_first(a)


@serves(
    "to_sparse to_sparse_dims to_sparse_csr to_sparse_csc to_sparse_bsr to_sparse_bsc",
    "Conversions of a dense tensor, unless it is complex and needs a gradient",
)
def _converts_dense(a: Tensor, *args: Any, **options: Any) -> bool:
    return a.layout not in SPARSE and not (
        a.layout is torch.strided and a.is_complex() and is_tracked(a)
    )


@serves("copy", "`copy_` within one layout, where the destination's arrays can take the source's")
def _copies(a: Tensor, source: Any, non_blocking: bool = False, *, out: Tensor) -> bool:
    """Stock gives a COO destination the source's shape, but shrinks none that stores entries."""
    if not isinstance(source, Tensor) or a.layout is not source.layout:
        return False
    if a.layout is COO:
        fits = not entry_count(a) or (
            (a.dim(), a.dense_dim()) == (source.dim(), source.dense_dim())
            and all(map(int.__le__, a.shape, source.shape))
        )
    else:
        values = compressed_arrays(a)[2]
        fits = (
            (a.shape, a.dense_dim()) == (source.shape, source.dense_dim())
            and entry_count(a) == entry_count(source)
            and not is_expanded(values)
            and (a.layout not in BLOCKED or values.shape == compressed_arrays(source)[2].shape)
        )
    return fits and _casts(source, dtype=a.dtype)

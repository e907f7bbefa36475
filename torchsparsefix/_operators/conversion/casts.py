"""Casts to another dtype. Repeats are summed first, unless the cast is linear."""

from typing import Any

import torch
from torch import Tensor

from ..._autograd.tensors import wrap
from ..._dispatch.promotion import is_inexact
from ..._dispatch.record import operator
from ..._layouts.parts import COO, Parts, Unsupported, is_sparse
from ..._primitives.backends import is_gpu
from ..._stock import formulas

_checks_invariants = torch.sparse.check_sparse_tensor_invariants.is_enabled


def _needs_no_sum(a: Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> bool:
    """A GPU does not wait to learn whether a compressed matrix repeats a column."""
    if dtype is None or dtype is a.dtype or not is_sparse(a):
        return True
    if is_inexact(dtype) and (is_inexact(a.dtype) or a.dtype in (torch.int32, torch.int64)):
        return True
    return a.is_coalesced() if a.layout is COO else is_gpu(a) and not _checks_invariants()


def _cast_mask(mask: Parts, *, dtype: torch.dtype | None = None, **options: Any) -> Parts:
    """Cast the mask of dropout, and keep it sparse though the formula asks for a dense one."""
    return mask.with_values(mask.values.to(dtype or mask.dtype, copy=True))


@operator(
    "cast",
    aten=["_to_copy"],
    left_to_stock=_needs_no_sum,
    in_formulas={formulas.DROPOUT: _cast_mask},
    title="`to`, `long` and so on",
)
def cast(a: Parts, **options: Any) -> Tensor:
    summed = a.without_repeats()
    if summed is a:
        raise Unsupported
    options.pop("layout", None)
    options.pop("pin_memory", None)
    return wrap(summed).to(**{name: x for name, x in options.items() if x is not None})

"""Casts to another dtype. Duplicates are summed first, unless the cast is linear."""

from typing import Any

import torch
from torch import Tensor

from ..._autograd.tensors import wrap
from ..._dispatch.record import operator
from ..._layouts.parts import Parts, Unsupported
from ..._stock import formulas


def _cast_mask(mask: Parts, *, dtype: torch.dtype | None = None, **options: Any) -> Parts:
    """Cast the mask of dropout, and keep it sparse though the formula asks for a dense one."""
    return mask.with_values(mask.values.to(dtype or mask.dtype, copy=True))


@operator(
    "cast",
    aten=["_to_copy"],
    in_formulas={formulas.DROPOUT: _cast_mask},
    title="`to`, `long` and so on",
)
def cast(a: Parts, **options: Any) -> Tensor:
    """Sum the duplicates of a tensor that has some, and cast the sums."""
    summed = a.without_repeats()
    if summed is a:
        raise Unsupported
    options.pop("layout", None)
    options.pop("pin_memory", None)
    return wrap(summed).to(**{name: x for name, x in options.items() if x is not None})

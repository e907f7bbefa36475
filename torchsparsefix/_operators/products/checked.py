"""Stock's rarer CPU kernels, behind a check of the indices that they trust."""

import functools
from typing import Any

from ..._dispatch.overrides import OTHERS, Override
from ..._dispatch.record import Function
from ..._layouts.diagnose import raise_if_invalid
from ..._layouts.parts import COO, DTYPES, is_sparse
from ..._layouts.tensors import put_together, take_apart
from ..._primitives import calls
from ..._torch.library import Stock, parameters
from ..._torch.state import hide_from_compiler

_COO_KERNELS = """hspmm.out sspaddmm.out narrow_copy _sparse_mask_projection
    _sparse_softmax_backward_data _sparse_log_softmax_backward_data"""
# These count each repeated column separately, in any order.
_REDUCING_KERNELS = "_sparse_mm_reduce_impl _sparse_mm_reduce_impl_backward"
_SORTED_KERNELS = "_sparse_csr_sum.dim_dtype _sparse_csr_prod.dim_dtype select_copy.int"


def _trustworthy(x: Any, needs_order: bool) -> Any:
    """Return an argument, or its coalesced copy if stock would misread it. Raise if it is bad."""
    if not is_sparse(x) or x.dtype not in DTYPES:
        return x
    parts = take_apart(x)
    is_assumed_sorted = parts.is_flagged if parts.layout is COO else needs_order
    if calls.is_canonical(parts.pattern) or not is_assumed_sorted:
        return x
    return put_together(parts.coalesced())


def _checked(needs_order: bool, stock: Stock) -> Function:
    title = stock.name.removeprefix("aten::").partition(".")[0].strip("_")
    names = [parameter.name for parameter in parameters(stock.name)]

    @hide_from_compiler
    def kernel(*args: Any, **options: Any) -> Any:
        try:
            operands = [_trustworthy(x, needs_order) for x in args]
        except RuntimeError:
            raise_if_invalid(title, zip(names, args, strict=False))
            raise
        return stock(*operands, **options)

    return kernel


OTHERS += [
    Override(f"aten::{name}", key, functools.partial(_checked, needs_order))
    for names, key, needs_order in (
        (_COO_KERNELS, "SparseCPU", False),
        (_REDUCING_KERNELS, "SparseCsrCPU", False),
        (_SORTED_KERNELS, "SparseCsrCPU", True),
    )
    for name in names.split()
]

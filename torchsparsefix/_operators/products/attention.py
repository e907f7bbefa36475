"""The steps of sparse attention: scores at a pattern, masking, and softmax over stored entries."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._autograd.expanded import sample_factor
from ..._autograd.fused import softmax as row_softmax
from ..._dispatch.promotion import Array, Number, require_same_device, shared
from ..._dispatch.record import AUTOGRAD_KEYS, COMPRESSED_KEYS, SPARSE_KEYS, declare, operator
from ..._layouts.elements import elements
from ..._layouts.merge import intersection
from ..._layouts.parts import COO, CSC, CSR, HALVES, Parts, Unsupported, is_sparse
from ..._layouts.sampling import sample_sparse
from ..._primitives import calls, fused, whole_calls
from ..._primitives.backends import is_gpu
from ..._primitives.indexing import ravel
from ..._primitives.pattern import packed_copy
from ..._primitives.vendor import BLAS_DTYPES
from ..._torch.state import is_tracked
from ..elementwise.pointwise import enlarged, marks, summed
from ..reductions.segments import compacted, sum_by_slot
from .sddmm import sddmm

# Up to this many lines for each entry, every line gets a slot, which saves a sort.
_LINES_PER_ENTRY = 8


def _over_lines(flat: Parts, values: Tensor, dim: int, is_log: bool) -> Tensor:
    """The softmax of `values`, at the coordinates of `flat`, along a sparse dimension."""
    others = [d for d in range(len(flat.pattern.shape)) if d != dim]
    slots = ravel(flat.pattern.indices, flat.shape, others)
    count = math.prod(flat.shape[d] for d in others)
    if count > _LINES_PER_ENTRY * flat.count:
        keys, slots = compacted(slots, count)
        count = keys.shape[0]
    index = slots.view(-1, *[1] * flat.dense_dim).expand(values.shape)
    top = values.new_zeros(count, *values.shape[1:])
    top.scatter_reduce_(0, index, values.detach(), "amax", include_self=False)
    shifted = values - calls.gather(top, slots)
    powers = shifted.exp()
    totals = calls.gather(sum_by_slot(powers, slots, count), slots)
    return shifted - totals.log() if is_log else powers / totals


def _stock_normalises(a: Tensor, dim: int, *args: Any, out: None) -> bool:
    """Stock's gradient is wrong for a negative `dim`, and refuses a dense one."""
    is_plain = a.layout is COO and a.dtype in (torch.float32, torch.float64)
    return not is_sparse(a) or (is_plain and (not is_tracked(a) or (is_gpu(a) and dim >= 0)))


def _declare_softmax(name: str) -> None:
    function, is_log = getattr(torch, name), name == "log_softmax"

    def short_path(a: Tensor, dim: int, to_float: bool) -> Tensor | None:
        return None if to_float else whole_calls.softmax(a, dim, is_log)  # type: ignore[no-any-return]

    def softmax(input: Parts, dim: int, dtype: torch.dtype | bool | None = None) -> Parts:
        """ATen's kernel has a Boolean for `dtype`: whether halves give float32."""
        if not isinstance(dtype, torch.dtype):
            dtype = torch.float32 if dtype else input.dtype
        function(torch.zeros([1] * input.dim(), dtype=dtype, device="cpu"), dim)
        parts, dim = summed(input).to(dtype), dim % max(input.dim(), 1)
        if parts.is_matrix and parts.layout is (CSR if dim else CSC):
            values = parts.values.float() if dtype in HALVES else parts.values
            if fused.serves(values):
                values = row_softmax(parts.validated().pattern, values, is_log)
                return parts.with_values(values.to(dtype))
        flat = elements(parts)
        values = flat.values.float() if dtype in HALVES else flat.values
        sparse_dim = len(flat.pattern.shape)
        if dim >= sparse_dim and input.shape:
            values = function(values, dim - sparse_dim + 1)
        else:
            values = _over_lines(flat, values, dim, is_log)
        return parts.with_values(values.to(dtype).reshape(parts.values.shape).contiguous())

    declare(
        name,
        softmax,
        aten=[f"_sparse_{name}"],
        keys=AUTOGRAD_KEYS + SPARSE_KEYS,
        short={f"_sparse_{name}": short_path},
        sparse_mode=[name],
        left_to_stock=_stock_normalises,
        title=f"`torch.sparse.{name}`",
        refuses="bool, integers, complex",
    )


_declare_softmax("softmax")
_declare_softmax("log_softmax")


def _stock_samples(a: Tensor, x: Tensor, y: Tensor, *, out: None, **scalars: Any) -> bool:
    """Stock has CSR. Its formula has no batches, and hands `a` a dense gradient unmasked."""
    if not (a.layout is CSR and a.dense_dim() == 0 and a.dtype in BLAS_DTYPES):
        return not is_sparse(a)
    if any(map(is_tracked, (a, x, y))):
        return x.dim() == 2 and (is_gpu(a) or is_tracked(a))
    return x.shape[:-2] == y.shape[:-2] and a.shape[:-2] in ((), x.shape[:-2])


@operator(
    "sampled_addmm",
    aten=["sparse_sampled_addmm"],
    keys=AUTOGRAD_KEYS + SPARSE_KEYS,
    sparse_mode=["sampled_addmm"],
    left_to_stock=_stock_samples,
    title="`torch.sparse.sampled_addmm`",
)
def sampled_addmm(
    input: Parts, mat1: Array, mat2: Array, *, beta: Number = 1, alpha: Number = 1
) -> Parts:
    """As in stock, a compressed `input` keeps its entries, and each repeat gets the product."""
    shared(input, mat1, mat2)
    products = sddmm(marks(input), mat1, mat2)
    parts = summed(input) if input.layout is COO or input.shape != products.shape else input
    parts = enlarged(parts, products.shape)
    if parts.dtype is torch.bool:
        beta, alpha = bool(beta), bool(alpha)
    values = sample_sparse(products, parts) * alpha
    return parts.with_values(values + parts.values * beta if beta != 0 else values)


def _stock_masks(a: Tensor, mask: Tensor, *, out: None) -> bool:
    """Stock's formula is for COO alone, and it forms a dense mask from any other layout."""
    if a is mask or not is_sparse(mask):
        return True
    if mask.layout is COO:
        return a.layout is COO or not is_sparse(a)
    return is_gpu(mask) and not is_tracked(a) and mask.layout is CSR and a.layout is CSR


@operator(
    "sparse_mask",
    aten=["sparse_mask"],
    keys=AUTOGRAD_KEYS + COMPRESSED_KEYS,
    mode=["sparse_mask"],
    left_to_stock=_stock_masks,
    title="`sparse_mask`",
)
def sparse_mask(input: Array, mask: Array) -> Parts:
    """As in stock, two compressed tensors of one layout give their intersection."""
    if not isinstance(mask, Parts):
        raise Unsupported
    if input.shape != mask.shape:
        raise RuntimeError(
            f"sparse_mask(): operands have incompatible sizes; self has size {list(input.shape)} "
            f"but mask has size {list(mask.shape)}"
        )
    require_same_device(input, mask)
    parts = marks(mask).canonical()
    if isinstance(input, Tensor):
        return parts.with_values(
            packed_copy(sample_factor(input, parts).expand(parts.values.shape))
        )
    if input.layout is not COO and input.format[:3] == mask.format[:3]:
        parts = intersection(parts, marks(input))
    return parts.with_values(sample_sparse(input, parts))

"""The steps of sparse attention: scores at a pattern, masking, and softmax over stored entries."""

import math

import torch
from torch import Tensor

from ..._autograd.expanded import sample_factor
from ..._autograd.fused import softmax as row_softmax
from ..._dispatch.promotion import Array, Number, require_same_device, shared
from ..._dispatch.record import AUTOGRAD_KEYS, COMPRESSED_KEYS, SPARSE_KEYS, declare, operator
from ..._layouts.convert import by_rows
from ..._layouts.elements import elements
from ..._layouts.merge import intersection
from ..._layouts.parts import COO, CSC, CSR, HALVES, Parts, Unsupported
from ..._layouts.sampling import sample_sparse
from ..._primitives import calls, fast_paths, fused
from ..._primitives.indexing import ravel
from ..._primitives.pattern import Pattern, packed_copy
from ..elementwise.pointwise import enlarged, marks, summed
from ..reductions.segments import compacted, sum_by_slot
from .sddmm import sampled_shape, samples

# Up to this many lines for each entry, every line gets a slot, which saves a sort.
_LINES_PER_ENTRY = 8


def _over_lines(flat: Parts, values: Tensor, dim: int, is_log: bool) -> Tensor:
    """Take the softmax of `values`, at the coordinates of `flat`, along a sparse dimension."""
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


def _lines_as_rows(a: Parts, dim: int) -> Pattern | None:
    """Return a compressed pattern whose rows run along `dim`, if the values are in that order."""
    if not a.is_matrix:
        return None
    if a.layout is COO:
        has_few_rows = a.shape[0] <= _LINES_PER_ENTRY * a.count
        return by_rows(a).pattern if dim == 1 and has_few_rows else None
    return a.validated().pattern if a.layout is (CSR if dim else CSC) else None


def _declare_softmax(name: str) -> None:
    function, is_log = getattr(torch, name), name == "log_softmax"

    def fast_path(a: Tensor, dim: int, to_float: bool) -> Tensor | None:
        return None if to_float else fast_paths.softmax(a, dim, is_log)  # type: ignore[no-any-return]

    def softmax(input: Parts, dim: int, dtype: torch.dtype | bool | None = None) -> Parts:
        """Normalise the stored entries. ATen's `dtype` is a Boolean: whether to give float32."""
        if not isinstance(dtype, torch.dtype):
            dtype = torch.float32 if dtype else input.dtype
        if not (dtype.is_floating_point and -input.dim() <= dim < input.dim()):
            function(torch.zeros([1] * input.dim(), dtype=dtype, device="cpu"), dim)  # may refuse
        parts, dim = summed(input).to(dtype), dim % max(input.dim(), 1)
        values = parts.values.float() if dtype in HALVES else parts.values
        if fused.serves(values) and (rows := _lines_as_rows(parts, dim)):
            return parts.with_values(row_softmax(rows, values, is_log).to(dtype))
        flat = elements(parts.with_values(values))
        values = flat.values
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
        fast={f"_sparse_{name}": fast_path},
        sparse_mode=[name],
        title=f"`torch.sparse.{name}`",
    )


_declare_softmax("softmax")
_declare_softmax("log_softmax")


@operator(
    "sampled_addmm",
    aten=["sparse_sampled_addmm"],
    keys=AUTOGRAD_KEYS + SPARSE_KEYS,
    sparse_mode=["sampled_addmm"],
    title="`torch.sparse.sampled_addmm`",
)
def sampled_addmm(
    input: Parts, mat1: Array, mat2: Array, *, beta: Number = 1, alpha: Number = 1
) -> Parts:
    """Return ``beta * input + alpha * mat1 @ mat2`` at the entries of `input`.

    As in stock, a compressed `input` keeps its entries, and each repeat gets the product.
    """
    shared(input, mat1, mat2)
    shape = sampled_shape(input, mat1, mat2)
    parts = summed(input) if input.layout is COO or input.shape != shape else input
    parts = enlarged(parts, shape)
    if parts.dtype is torch.bool:
        beta, alpha = bool(beta), bool(alpha)
    values = samples(parts, mat1, mat2)
    values = values if alpha == 1 else values * alpha
    if beta != 0:
        values = values + (parts.values if beta == 1 else parts.values * beta)
    return parts.with_values(values)


declare("sampled_addmm_out", sampled_addmm, out=["sparse_sampled_addmm.out"], keys=["SparseCsrCPU"])


def _require_same_shape(input: Array, mask: Array) -> None:
    if input.shape != mask.shape:
        raise RuntimeError(
            f"sparse_mask(): operands have incompatible sizes; self has size {list(input.shape)} "
            f"but mask has size {list(mask.shape)}"
        )
    require_same_device(input, mask)


@operator("coo_mask", aten=["sparse_mask"], keys=["SparseCPU"])
def _coo_mask(input: Parts, mask: Parts) -> Parts:
    """Read one COO tensor at the entries of another, repeats included, as stock's formula needs."""
    _require_same_shape(input, mask)
    if input.dense_dim != mask.dense_dim:
        raise Unsupported
    return mask.with_values(sample_sparse(input, mask.validated()))


@operator(
    "sparse_mask",
    aten=["sparse_mask"],
    keys=AUTOGRAD_KEYS + COMPRESSED_KEYS,
    mode=["sparse_mask"],
    fast={"sparse_mask": fast_paths.mask},
    title="`sparse_mask`",
)
def sparse_mask(input: Array, mask: Array) -> Parts:
    """Read `input` at the mask's entries. As in stock, alike compressed tensors intersect."""
    if not isinstance(mask, Parts):
        raise Unsupported
    _require_same_shape(input, mask)
    parts = marks(mask).canonical()
    if isinstance(input, Tensor):
        return parts.with_values(
            packed_copy(sample_factor(input, parts).expand(parts.values.shape))
        )
    if input.layout is not COO and input.format[:3] == mask.format[:3]:
        parts = intersection(parts, marks(input))
    return parts.with_values(sample_sparse(input, parts))

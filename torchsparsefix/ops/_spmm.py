"""Sparse times dense, with matrices or batches of them."""

import torch
from torch import Tensor

from .._layouts.convert import by_rows, convert
from .._layouts.elements import transposed
from .._layouts.parts import BLOCKED, BSR, CSC, CSR, HALVES, INT32_MAX, Parts
from .._primitives import calls, vendor
from ._batches import Batches


def sparse_dense(a: Parts, b: Tensor, reduce: str) -> Tensor:
    if len(a.shape) == 2 and b.dim() == 2 and a.dense_dim == 0:
        return _product(a, b, reduce)
    batches = Batches(a.shape, b.shape)
    if len(a.shape) > 2 or a.dense_dim:
        a = batches.left(a)
    return batches.result_dense(_product(a, batches.right_dense(b), reduce))


def dense_sparse(a: Tensor, b: Parts, reduce: str) -> Tensor:
    return sparse_dense(transposed(b), a.mT, reduce).mT.contiguous()


def _product(a: Parts, b: Tensor, reduce: str) -> Tensor:
    if reduce != "sum":
        return _reduced(by_rows(a), b, reduce)
    if a.layout in BLOCKED:
        return _block_product(convert(a, a.format._replace(layout=BSR)).validated(), b)
    if a.layout is CSR and b.is_cuda and vendor.serves(a.pattern, a.values, b):
        return vendor.spmm(a.pattern, a.values, b)
    return calls.spmm(*a.pattern, a.values, b, a.layout is CSC)


def _block_product(a: Parts, b: Tensor) -> Tensor:
    """Row r of every block makes one CSR matrix; those matrices are stacked and multiplied."""
    (pointers, indices, (lines, _)), (height, width) = a.pattern, a.block
    assert pointers is not None
    rows, cols = a.shape
    dtype = torch.int32 if max(a.values.numel(), cols) <= INT32_MAX else torch.int64
    steps = torch.arange(max(height + 1, width), dtype=dtype, device=b.device)
    columns = (indices.to(dtype)[:, None] * width + steps[:width]).flatten()
    starts = steps[: height + 1, None] * columns.shape[0]
    stacked = torch.cat([(starts[:-1] + pointers[:-1].to(dtype) * width).flatten(), starts[-1]])
    values = a.values.transpose(0, 1).flatten()
    out = calls.spmm(stacked, columns.repeat(height), (rows, cols), values, b, False)
    return out.view(height, lines, b.shape[1]).transpose(0, 1).reshape(rows, b.shape[1])


def _reduced(a: Parts, b: Tensor, reduce: str) -> Tensor:
    if reduce != "mean":
        if b.is_complex():
            raise RuntimeError(f"reduce='{reduce}' needs an order, which {b.dtype} does not have")
        return calls.spmm_extreme(*a.pattern, a.values, b, reduce == "amin", False)
    if not (b.is_floating_point() or b.is_complex()):
        raise RuntimeError(f"reduce='mean' needs a floating-point or complex dtype, not {b.dtype}")
    dtype = torch.float32 if b.dtype in HALVES else b.dtype
    total = calls.spmm(*a.pattern, a.values.to(dtype), b.to(dtype), False)
    assert a.pattern.pointers is not None
    return total.div_(a.pattern.pointers.diff().clamp_min(1)[:, None]).to(b.dtype)

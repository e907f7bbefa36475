"""The spellings of the product. Each applies its own shape rule, and calls ``matmul.py``."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._autograd.dense import warn_of_dense_gradient
from ..._autograd.tensors import with_copied_pattern
from ..._dispatch.destinations import Destination
from ..._dispatch.promotion import Array, Number, always, off_the_cpu, shared
from ..._dispatch.record import AUTOGRAD_KEYS, SPARSE_KEYS, declare, operator
from ..._layouts.elements import transposed
from ..._layouts.parts import COO, Parts
from ..._primitives import fast_paths
from . import small
from .matmul import addmm, addmm_into, matmul
from .sparse_dense import tiled_linear

_PRODUCT: dict[str, Any] = {"promotion": shared, "autocast": always, "sorts": True}
_BY_STOCKS_FORMULA = _PRODUCT | {"advice": warn_of_dense_gradient}
_WITH_A_VECTOR = _BY_STOCKS_FORMULA | {"autocast": off_the_cpu}
_OURS_TO_DIFFERENTIATE = _PRODUCT | {"keys": AUTOGRAD_KEYS + SPARSE_KEYS}
_ADDMM, _ADDMV = small.added(fast_paths.mm), small.added(fast_paths.mv)


def _require_dims(name: str, a: Array, b: Array, dims: tuple[int, int]) -> None:
    """Apply the stricter shape rules of `mm`, `mv` and `bmm`, which do not broadcast."""
    if (a.dim(), b.dim()) != dims or (dims[0] == 3 and a.shape[0] != b.shape[0]):
        raise RuntimeError(
            f"{name} multiplies a {dims[0]}-D tensor by a {dims[1]}-D one"
            f"{' of the same batch size' * (dims[0] == 3)}, "
            f"but got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )


def _mm_into(out: Destination, a: Array, b: Array, dtype: torch.dtype) -> bool:
    return addmm_into(out.tensor, None, a, b, 0, 1)


def _addmm_into(
    out: Destination, c: Array, a: Array, b: Array, *, beta: Number = 1, alpha: Number = 1, **_: Any
) -> bool:
    return addmm_into(out.tensor, c, a, b, beta, alpha)


@operator(
    "mm",
    aten=["mm"],
    out=["mm.out"],
    fast={"mm": fast_paths.mm, "mm.out": small.written(fast_paths.mm)},
    mode=["mm", "spmm"],
    into=_mm_into,
    title="`mm`",
    **_BY_STOCKS_FORMULA,
)
def mm(input: Array, mat2: Array, *, dtype: torch.dtype) -> Array:
    _require_dims("mm", input, mat2, (2, 2))
    return matmul(input, mat2)


declare("sparse_sparse_matmul", mm, aten=["_sparse_sparse_matmul"], promotion=shared)


@operator(
    "mv",
    aten=["mv"],
    out=["mv.out"],
    fast={"mv": fast_paths.mv},
    mode=["mv"],
    title="`mv`",
    **_WITH_A_VECTOR,
)
def mv(input: Array, vec: Array, *, dtype: torch.dtype) -> Array:
    _require_dims("mv", input, vec, (2, 1))
    return matmul(input, vec)


@operator(
    "bmm",
    aten=["bmm"],
    out=["bmm.out"],
    fast={"bmm": fast_paths.bmm},
    mode=["bmm"],
    title="`bmm`",
    **_BY_STOCKS_FORMULA,
)
def bmm(input: Array, mat2: Array, *, dtype: torch.dtype) -> Array:
    _require_dims("bmm", input, mat2, (3, 3))
    return matmul(input, mat2)


@operator(
    "addmm",
    aten=["addmm"],
    in_place=["addmm_"],
    out=["addmm.out"],
    fast={"addmm": _ADDMM} | dict.fromkeys(("addmm_", "addmm.out"), small.written(_ADDMM)),
    mode=["addmm"],
    into=_addmm_into,
    title="`addmm`",
    **_BY_STOCKS_FORMULA,
)
def added_mm(
    input: Array,
    mat1: Array,
    mat2: Array,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    dtype: torch.dtype,
) -> Array:
    _require_dims("addmm", mat1, mat2, (2, 2))
    return addmm(input, mat1, mat2, beta, alpha)


@operator(
    "sparse_addmm",
    aten=["_sparse_addmm"],
    fast={"_sparse_addmm": _ADDMM},
    title="`torch.sparse.addmm`",
    **_OURS_TO_DIFFERENTIATE,
)
def sparse_addmm(
    input: Array,
    mat1: Array,
    mat2: Array,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    dtype: torch.dtype,
) -> Array:
    _require_dims("addmm", mat1, mat2, (2, 2))
    return addmm(with_copied_pattern(input), mat1, with_copied_pattern(mat2), beta, alpha)


@operator(
    "addmv",
    aten=["addmv"],
    in_place=["addmv_"],
    out=["addmv.out"],
    fast={"addmv": _ADDMV} | dict.fromkeys(("addmv_", "addmv.out"), small.written(_ADDMV)),
    mode=["addmv"],
    title="`addmv`",
    **_WITH_A_VECTOR,
)
def added_mv(
    input: Array, mat: Array, vec: Array, *, beta: Number = 1, alpha: Number = 1, dtype: torch.dtype
) -> Array:
    _require_dims("addmv", mat, vec, (2, 1))
    return addmm(input, mat, vec, beta, alpha)


def _is_lowered_by_stock(a: Array, b: Array, reduce: str | None = None) -> bool:
    return reduce is None and not (a.layout is COO and b.layout is COO)


@operator(
    "sparse_mm",
    aten=["_sparse_mm", "_sparse_mm.reduce"],
    fast={"_sparse_mm": fast_paths.mm, "_sparse_mm.reduce": small.reduced_mm},
    title="`torch.sparse.mm`, with `reduce`",
    **_OURS_TO_DIFFERENTIATE | {"autocast": _is_lowered_by_stock},
)
def sparse_mm(a: Array, b: Array, reduce: str = "sum", *, dtype: torch.dtype) -> Array:
    _require_dims("torch.sparse.mm", a, b, (2, 2))
    return matmul(a, with_copied_pattern(b), reduce, keep_csc=True)


@operator(
    "spmm",
    schemas=['spmm(Tensor a, Tensor b, str reduce="sum")'],
    title="`ops.spmm`",
    **_PRODUCT | {"autocast": lambda a, b, reduce="sum": reduce == "sum"},
)
def spmm(a: Array, b: Array, reduce: str = "sum", *, dtype: torch.dtype) -> Array:
    return matmul(a, b, reduce)


@operator(
    "matmul", mode=["matmul", "__matmul__"], title="`matmul` and `@`, with batches", **_PRODUCT
)
def broadcast_matmul(input: Array, other: Array, *, dtype: torch.dtype) -> Array:
    return matmul(input, other)


@operator("reflected_matmul", mode=["__rmatmul__"], **_PRODUCT)
def reflected_matmul(input: Array, other: Array, *, dtype: torch.dtype) -> Array:
    return matmul(other, input)


@operator("multi_dot", mode=["multi_dot"], promotion=lambda tensors: shared(*tensors))
def multi_dot(tensors: Sequence[Array], *, dtype: torch.dtype) -> Array:
    """Multiply a chain, each time at the pair of neighbours that costs least."""
    if len(tensors) < 2 or any(x.dim() != 2 for x in tensors[1:-1]):
        raise RuntimeError("multi_dot() needs at least 2 tensors, and matrices between the ends")
    if not (0 < tensors[0].dim() <= 2 and 0 < tensors[-1].dim() <= 2):
        raise RuntimeError("multi_dot(): the first and the last tensor must be 1D or 2D")
    chain = list(tensors)
    while len(chain) > 1:
        at = min(range(len(chain) - 1), key=lambda at: _cost(*chain[at : at + 2]))
        chain[at : at + 2] = [matmul(*chain[at : at + 2])]  # type: ignore[arg-type]
    return chain[0]


def _cost(a: Array, b: Array) -> float:
    """Estimate the multiplications in a product, plus the elements of a dense result."""
    left, right = (x.values if isinstance(x, Parts) else x for x in (a, b))
    written = 0 if left is not a and right is not b else math.prod((*a.shape[:-1], *b.shape[1:]))
    return left.numel() * right.numel() / max(a.shape[-1], 1) + written


@operator("linear", mode=["linear"], title="`F.linear`, with batches", **_PRODUCT)
def linear(input: Array, weight: Array, bias: Array | None = None, *, dtype: torch.dtype) -> Array:
    if weight.dim() not in (1, 2):
        raise RuntimeError(f"linear needs a 1-D or 2-D weight, not {tuple(weight.shape)}")
    is_tiled = isinstance(weight, Parts) and not (
        isinstance(input, Parts) or isinstance(bias, Parts)
    )
    if is_tiled and (out := tiled_linear(input, weight, bias)) is not None:  # type: ignore[arg-type]
        return out
    if weight.dim() == 2:
        weight = transposed(weight) if isinstance(weight, Parts) else weight.mT
    return matmul(input, weight) if bias is None else addmm(bias, input, weight, 1, 1)

"""The functions of torch_sparse that are neither in `compat` nor methods of `SparseTensor`."""

from typing import Any

import torch
from torch import Tensor

from ..._geometric import products
from .. import _arithmetic, _functions
from .._functions import checked_pattern, coalesce
from .._tensor import SparseTensor
from .operators import extreme_product

Pair = tuple[Tensor, Tensor]


def eye(m: int, dtype: torch.dtype | None = None, device: Any = None) -> Pair:
    """Return the positions and the values of the identity with `m` rows."""
    return torch.arange(m, device=device).repeat(2, 1), torch.ones(m, dtype=dtype, device=device)


def spmm(index: Tensor, value: Tensor, m: int, n: int, matrix: Tensor) -> Tensor:
    """Do as `compat.spmm`. Values of shape (..., entries) give each batch its own matrix."""
    if value.dim() < 2:
        return _functions.spmm(index, value, m, n, matrix)
    pattern = checked_pattern("index", index, value.movedim(-1, 0), m, n)
    matrix = matrix[:, None] if matrix.dim() == 1 else matrix
    if matrix.shape[-2] != n:
        raise RuntimeError(f"cannot multiply a {m} x {n} matrix by a {tuple(matrix.shape)} tensor")
    batch = torch.broadcast_shapes(value.shape[:-1], matrix.shape[:-2])
    dtype = torch.promote_types(value.dtype, matrix.dtype)
    heads = value.expand(*batch, -1).movedim(-1, 0).flatten(1)
    rows = matrix.expand(*batch, -1, -1).movedim(-2, 0)
    out = products.spmm(pattern, heads.to(dtype), rows.flatten(1).to(dtype))
    return out.view(m, *rows.shape[1:]).movedim(0, -2).contiguous()


def spadd(
    indexA: Tensor, valueA: Tensor | None, indexB: Tensor, valueB: Tensor | None, m: int, n: int
) -> tuple[Tensor, Tensor | None]:
    """Add two `m` x `n` matrices. The sum has values only if both do."""
    a, b = (
        checked_pattern("indexA", indexA, valueA, m, n),
        checked_pattern("indexB", indexB, valueB, m, n),
    )
    value = None if valueA is None or valueB is None else torch.cat([valueA, valueB])
    return coalesce(torch.cat([a.indices, b.indices], 1), value, m, n)


def to_torch_sparse(index: Tensor, value: Tensor, m: int, n: int) -> Tensor:
    """Make a COO tensor."""
    index = checked_pattern("index", index, value, m, n).indices
    return torch.sparse_coo_tensor(index, value, (m, n, *value.shape[1:]))


def from_torch_sparse(A: Tensor) -> Pair:
    """Return the positions and the values of a coalesced COO tensor."""
    return A.indices(), A.values()


def to_scipy(index: Tensor, value: Tensor, m: int, n: int) -> Any:
    """Make one of SciPy's COO matrices."""
    import scipy.sparse

    row, col = checked_pattern("index", index, value, m, n).indices.cpu().numpy()
    return scipy.sparse.coo_matrix((value.detach().cpu().numpy(), (row, col)), (m, n))


def from_scipy(A: Any) -> Pair:
    """Return the positions and the values of one of SciPy's sparse matrices."""
    A = A.tocoo()
    return torch.stack([torch.tensor(A.row), torch.tensor(A.col)]).long(), torch.tensor(A.data)


def spmm_sum(src: SparseTensor, other: Tensor) -> Tensor:
    """Multiply by a dense tensor."""
    return _arithmetic.spmm(src, other)


def spmm_mean(src: SparseTensor, other: Tensor) -> Tensor:
    """Multiply by a dense tensor, with a mean in place of the sum."""
    return _arithmetic.spmm(src, other, "mean")


def spmm_min(src: SparseTensor, other: Tensor) -> Pair:
    """Multiply with a minimum in place of the sum. Also return the winning entries."""
    return extreme_product(*src.csr(), other, minimum=True)


def spmm_max(src: SparseTensor, other: Tensor) -> Pair:
    """Multiply with a maximum in place of the sum. Also return the winning entries."""
    return extreme_product(*src.csr(), other, minimum=False)


def add_in_place(src: SparseTensor, other: Any) -> SparseTensor:
    """Serve ``+=``, which writes to the values if `other` is dense."""
    return src.add(other) if isinstance(other, SparseTensor) else src.add_(other)


def mul_in_place(src: SparseTensor, other: Any) -> SparseTensor:
    """Serve ``*=``, which writes to the values if `other` is dense."""
    return src.mul(other) if isinstance(other, SparseTensor) else src.mul_(other)


def index_sort(inputs: Tensor, max_value: int | None = None) -> Pair:
    """Return the sorted indices and the order that sorts them."""
    values, order = inputs.sort(stable=True)
    return values, order


def is_scalar(other: Any) -> bool:
    """Return True for a Python number."""
    return isinstance(other, int | float)

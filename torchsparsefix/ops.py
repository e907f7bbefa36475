"""The operators, on ordinary torch sparse tensors. They work whether or not PyTorch is patched.

Each takes COO, CSR, CSC, BSR and BSC in any mix, and agrees with its dense counterpart in shape,
dtype and value. A sparse operand's gradient has that operand's layout and pattern. The indices are
checked on every device, and a bad one raises an error that gives its position and its bound.
"""

from torch import Tensor as _Tensor

from ._dispatch.direct import direct as _direct
from ._dispatch.direct import require_tensors as _require_tensors
from ._dispatch.promotion import Number as _Number
from ._dispatch.promotion import coefficient as _coefficient
from ._dispatch.promotion import from_numpy as _from_numpy
from ._dispatch.record import OPERATORS as _OPERATORS

__all__ = ["add", "coalesce", "eliminate_zeros", "mul", "sddmm", "spmm", "to_dense"]

_CALLS = {
    name: _direct(_OPERATORS[name], ("pattern", "x", "y") if name == "sddmm" else ("a", "b"))
    for name in __all__
}


def add(a: _Tensor | _Number, b: _Tensor | _Number, *, alpha: _Number = 1) -> _Tensor:
    """Return ``a + alpha * b``, with dense PyTorch's broadcasting and type promotion.

    Args:
        a, b: Sparse tensors, dense tensors or numbers.
        alpha: The factor of `b`.

    Returns:
        If both are sparse, a sparse tensor in the layout of `a` that stores the union of their
        patterns. Otherwise a dense tensor. For Booleans the sum is OR.

    Raises:
        RuntimeError: The shapes do not broadcast, the devices differ, or an index is invalid.

    >>> a = torch.tensor([[1, 0], [0, 2]]).to_sparse_csr()
    >>> ops.add(a, a.t(), alpha=10).values()
    tensor([11, 22])
    """
    return _CALLS["add"](_from_numpy(a), _from_numpy(b), alpha=_coefficient(alpha))


def mul(a: _Tensor | _Number, b: _Tensor | _Number) -> _Tensor:
    """Return the elementwise ``a * b``, with dense PyTorch's broadcasting and type promotion.

    Args:
        a, b: Sparse tensors, dense tensors or numbers.

    Returns:
        A sparse tensor that stores the positions that every sparse operand stores, so an unstored
        entry times NaN stays 0. It is dense only if both are. For Booleans the product is AND.

    Raises:
        RuntimeError: The shapes do not broadcast, the devices differ, or an index is invalid.

    >>> a = torch.tensor([[1, 0], [3, 2]]).to_sparse_csr()
    >>> ops.mul(a, torch.tensor([[10], [100]])).values()
    tensor([ 10, 300, 200])
    """
    return _CALLS["mul"](_from_numpy(a), _from_numpy(b))


def spmm(a: _Tensor, b: _Tensor, reduce: str = "sum") -> _Tensor:
    """Return the matrix product ``a @ b``, by `torch.matmul`'s rules for vectors and batches.

    Args:
        a, b: Tensors of one dtype. Either or both may be sparse.
        reduce: How to combine the terms of each element: "sum", or with one sparse operand also
            "mean", "amax" or "amin". These range over stored entries, and give 0 for an empty row.

    Returns:
        A sparse tensor if both are sparse, and otherwise a dense one.

    Raises:
        RuntimeError: The shapes, dtypes or devices disagree, or an index is invalid.

    >>> a = torch.tensor([[1.0, 1.0], [0.0, 0.0]]).to_sparse()
    >>> ops.spmm(a, torch.tensor([-3.0, -5.0]), reduce="amax")
    tensor([-3.,  0.])
    """
    _require_tensors(a=a, b=b)
    return _CALLS["spmm"](a, b, reduce)


def to_dense(a: _Tensor) -> _Tensor:
    """Convert a sparse tensor to a dense one, summing its duplicates.

    Args:
        a: A tensor of any layout.

    Returns:
        A new dense tensor of the same shape and dtype, or `a` itself if it is dense.

    Raises:
        RuntimeError: An index is invalid, or the result does not fit in memory.

    >>> ops.to_dense(torch.sparse_coo_tensor([[1, 1]], [True, True], (3,)))
    tensor([False,  True, False])
    """
    _require_tensors(a=a)
    return _CALLS["to_dense"](a)


def coalesce(a: _Tensor) -> _Tensor:
    """Sort a sparse tensor's entries and sum its duplicates.

    Args:
        a: A sparse tensor. Unlike `Tensor.coalesce`, this takes the compressed layouts too.

    Returns:
        A new tensor in the same layout. Stored zeros stay; `eliminate_zeros` drops them.

    Raises:
        RuntimeError: `a` is dense, or an index is invalid.

    >>> a = torch.sparse_csr_tensor([0, 3], [2, 0, 2], [1, 2, 3], (1, 3))
    >>> ops.coalesce(a).col_indices(), ops.coalesce(a).values()
    (tensor([0, 2]), tensor([2, 4]))
    """
    _require_tensors(a=a)
    return _CALLS["coalesce"](a)


def sddmm(pattern: _Tensor, x: _Tensor, y: _Tensor) -> _Tensor:
    """Compute ``x @ y`` only at the positions that `pattern` stores, as for edge scores.

    Args:
        pattern: A sparse tensor of shape (..., m, n). Its values are not used.
        x, y: Dense tensors of shapes (..., m, k) and (..., k, n). Batches broadcast.

    Returns:
        A coalesced tensor with the layout and positions of `pattern`, and the dtype of `x`.

    Raises:
        RuntimeError: The shapes, dtypes or devices disagree, or an index is invalid.

    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> ops.sddmm(torch.eye(2).to_sparse(), x, x).values()
    tensor([ 7., 22.])
    """
    _require_tensors(pattern=pattern, x=x, y=y)
    return _CALLS["sddmm"](pattern, x, y)


def eliminate_zeros(a: _Tensor) -> _Tensor:
    """Drop the stored zeros, which every other operator keeps.

    Args:
        a: A sparse tensor.

    Returns:
        A new coalesced tensor in the same layout, without the entries or blocks that hold only
        zeros once duplicates are summed.

    Raises:
        RuntimeError: `a` is dense, or an index is invalid.

    >>> a = torch.sparse_coo_tensor([[0, 0, 2]], [1, -1, 5], (3,))
    >>> ops.eliminate_zeros(a).indices()
    tensor([[2]])
    """
    _require_tensors(a=a)
    return _CALLS["eliminate_zeros"](a)

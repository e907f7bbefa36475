"""The operators, on ordinary torch sparse tensors. They work whether or not PyTorch is patched.

Each takes COO, CSR, CSC, BSR and BSC in any mix, and agrees with its dense counterpart in shape,
dtype and value. A sparse operand's gradient has that operand's layout and pattern.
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
    """``a + alpha * b``. Sparse if both are, storing the union of their patterns; else dense.

    >>> a = torch.tensor([[1, 0], [0, 2]]).to_sparse_csr()
    >>> ops.add(a, a.t(), alpha=10).values()
    tensor([11, 22])
    """
    return _CALLS["add"](_from_numpy(a), _from_numpy(b), alpha=_coefficient(alpha))


def mul(a: _Tensor | _Number, b: _Tensor | _Number) -> _Tensor:
    """``a * b``, stored where every sparse operand stores something.

    >>> a = torch.tensor([[1, 0], [3, 2]]).to_sparse_csr()
    >>> ops.mul(a, torch.tensor([[10], [100]])).values()
    tensor([ 10, 300, 200])
    """
    return _CALLS["mul"](_from_numpy(a), _from_numpy(b))


def spmm(a: _Tensor, b: _Tensor, reduce: str = "sum") -> _Tensor:
    """``a @ b`` by `torch.matmul`'s shape rules. Sparse if both are; else dense.

    With one sparse operand, `reduce` may be "mean", "amax" or "amin" in place of the sum. It ranges
    over stored entries, and gives 0 where there are none.

    >>> a = torch.tensor([[1.0, 1.0], [0.0, 0.0]]).to_sparse()
    >>> ops.spmm(a, torch.tensor([-3.0, -5.0]), reduce="amax")
    tensor([-3.,  0.])
    """
    _require_tensors(a=a, b=b)
    return _CALLS["spmm"](a, b, reduce)


def to_dense(a: _Tensor) -> _Tensor:
    """The dense tensor that `a` stands for, with duplicates summed. A dense `a` is returned as is.

    >>> ops.to_dense(torch.sparse_coo_tensor([[1, 1]], [True, True], (3,)))
    tensor([False,  True, False])
    """
    _require_tensors(a=a)
    return _CALLS["to_dense"](a)


def coalesce(a: _Tensor) -> _Tensor:
    """A new tensor in the same layout, with entries sorted and duplicates summed.

    >>> a = torch.sparse_csr_tensor([0, 3], [2, 0, 2], [1, 2, 3], (1, 3))
    >>> ops.coalesce(a).col_indices(), ops.coalesce(a).values()
    (tensor([0, 2]), tensor([2, 4]))
    """
    _require_tensors(a=a)
    return _CALLS["coalesce"](a)


def sddmm(pattern: _Tensor, x: _Tensor, y: _Tensor) -> _Tensor:
    """``x @ y`` at the positions that `pattern` stores, in its layout. Its values are not used.

    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> ops.sddmm(torch.eye(2).to_sparse(), x, x).values()
    tensor([ 7., 22.])
    """
    _require_tensors(pattern=pattern, x=x, y=y)
    return _CALLS["sddmm"](pattern, x, y)


def eliminate_zeros(a: _Tensor) -> _Tensor:
    """`a` coalesced, without the entries or blocks that hold only zeros.

    >>> a = torch.sparse_coo_tensor([[0, 0, 2]], [1, -1, 5], (3,))
    >>> ops.eliminate_zeros(a).indices()
    tensor([[2]])
    """
    _require_tensors(a=a)
    return _CALLS["eliminate_zeros"](a)

"""The operators, on ordinary torch sparse tensors. They work whether or not PyTorch is patched.

Each takes COO, CSR, CSC, BSR and BSC in any mix, and agrees with its dense counterpart in shape,
dtype and value. A sparse operand's gradient has that operand's layout and coalesced pattern.
"""

from torch import Tensor as _Tensor

from .._layouts.parts import is_sparse as _is_sparse
from .._primitives.schemas import LIBRARY as _LIBRARY
from . import _add, _coalesce, _matmul, _mul, _operands, _sddmm, _to_dense
from ._operands import Number as _Number

__all__ = ["add", "coalesce", "eliminate_zeros", "mul", "sddmm", "spmm", "to_dense"]


def _require_sparse(name: str, value: _Tensor) -> None:
    _operands.require_tensors(**{name: value})
    if not _is_sparse(value):
        raise RuntimeError(f"argument '{name}' must be a sparse tensor, not {value.layout}")


@_operands.operator
def add(a: _Tensor | _Number, b: _Tensor | _Number, *, alpha: _Number = 1) -> _Tensor:
    """``a + alpha * b``. Sparse if both are, storing the union of their patterns; else dense.

    >>> a = torch.tensor([[1, 0], [0, 2]]).to_sparse_csr()
    >>> ops.add(a, a.t(), alpha=10).values()
    tensor([11, 22])
    """
    return _add.add(_operands.plain(a), _operands.plain(b), _operands.coefficient(alpha))


@_operands.operator
def mul(a: _Tensor | _Number, b: _Tensor | _Number) -> _Tensor:
    """``a * b``, stored where every sparse operand stores something.

    >>> a = torch.tensor([[1, 0], [3, 2]]).to_sparse_csr()
    >>> ops.mul(a, torch.tensor([[10], [100]])).values()
    tensor([ 10, 300, 200])
    """
    return _mul.mul(_operands.plain(a), _operands.plain(b))


@_operands.operator
def spmm(a: _Tensor, b: _Tensor, reduce: str = "sum") -> _Tensor:
    """``a @ b`` by `torch.matmul`'s shape rules. Sparse if both are; else dense.

    With one sparse operand, `reduce` may be "mean", "amax" or "amin" in place of the sum. It ranges
    over stored entries, and gives 0 where there are none.

    >>> a = torch.tensor([[1.0, 1.0], [0.0, 0.0]]).to_sparse()
    >>> ops.spmm(a, torch.tensor([-3.0, -5.0]), reduce="amax")
    tensor([-3.,  0.])
    """
    _operands.require_tensors(a=a, b=b)
    dtype = _operands.autocast_dtype(a, b, only_if_mixed=reduce != "sum")
    return _matmul.matmul(a, b, dtype, reduce)


@_operands.operator
def to_dense(a: _Tensor) -> _Tensor:
    """The dense tensor that `a` stands for, with duplicates summed. A dense `a` is returned as is.

    >>> ops.to_dense(torch.sparse_coo_tensor([[1, 1]], [True, True], (3,)))
    tensor([False,  True, False])
    """
    _operands.require_tensors(a=a)
    return _to_dense.to_dense(a)


@_operands.operator
def coalesce(a: _Tensor) -> _Tensor:
    """A new tensor in the same layout, with entries sorted and duplicates summed.

    >>> a = torch.sparse_csr_tensor([0, 3], [2, 0, 2], [1, 2, 3], (1, 3))
    >>> ops.coalesce(a).col_indices(), ops.coalesce(a).values()
    (tensor([0, 2]), tensor([2, 4]))
    """
    _require_sparse("a", a)
    return _coalesce.coalesce(a)


@_operands.operator
def sddmm(pattern: _Tensor, x: _Tensor, y: _Tensor) -> _Tensor:
    """``x @ y`` at the positions that `pattern` stores, in its layout. Its values are not used.

    >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> ops.sddmm(torch.eye(2).to_sparse(), x, x).values()
    tensor([ 7., 22.])
    """
    _require_sparse("pattern", pattern)
    _operands.require_tensors(x=x, y=y)
    _operands.require_same_device(pattern, x)
    return _sddmm.sddmm(pattern, x, y, _operands.autocast_dtype(x, y))


@_operands.operator
def eliminate_zeros(a: _Tensor) -> _Tensor:
    """`a` coalesced, without the entries or blocks that hold only zeros.

    >>> a = torch.sparse_coo_tensor([[0, 0, 2]], [1, -1, 5], (3,))
    >>> ops.eliminate_zeros(a).indices()
    tensor([[2]])
    """
    _require_sparse("a", a)
    return _coalesce.eliminate_zeros(a)


# `torch.ops.sparsefix`. Autograd follows what these functions call, so they need no formulas.
for _schema, _function in {
    "add(Tensor a, Tensor b, *, Scalar alpha=1)": add,
    "add.Scalar(Tensor a, Scalar b, *, Scalar alpha=1)": add,
    "mul(Tensor a, Tensor b)": mul,
    "mul.Scalar(Tensor a, Scalar b)": mul,
    'spmm(Tensor a, Tensor b, str reduce="sum")': spmm,
    "to_dense(Tensor a)": to_dense,
    "coalesce(Tensor a)": coalesce,
    "sddmm(Tensor pattern, Tensor x, Tensor y)": sddmm,
}.items():
    _LIBRARY.define(f"{_schema} -> Tensor")
    _LIBRARY.impl(_schema.partition("(")[0], _function, "CompositeImplicitAutograd")

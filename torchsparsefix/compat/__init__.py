"""torch_sparse's signatures: its functions on ``(index, value)`` pairs, and its `SparseTensor`.

They are differentiable in every value, take Boolean values, and form no entries x width temporary.
"""

from ._functions import coalesce, spmm, spspmm, transpose
from ._tensor import SparseTensor, matmul

__all__ = ["SparseTensor", "coalesce", "matmul", "spmm", "spspmm", "transpose"]

"""torch_sparse's functions and `SparseTensor`, and `install` for programs that import that package.

They are differentiable in every value, take Boolean values, and form no entries x width temporary.
"""

from ._arithmetic import matmul
from ._functions import coalesce, spmm, spspmm, transpose
from ._install import install
from ._tensor import SparseTensor

__all__ = ["SparseTensor", "coalesce", "install", "matmul", "spmm", "spspmm", "transpose"]

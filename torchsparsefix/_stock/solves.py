"""The solves that stock serves."""

from typing import Any

from torch import Tensor

from .._layouts.parts import BSR, CSR, HALVES
from .._torch.arrays import entry_count
from .._torch.state import is_autocasting
from .table import serves


@serves("triangular_solve", "cuSPARSE's triangular solve", "cuda/SparseBlas.cpp", in_mode=True)
def _triangular_on_a_gpu(b: Tensor, a: Tensor, *args: Any, **options: Any) -> bool:
    return a.is_cuda and a.layout in (CSR, BSR)


@serves("solve spsolve", "cuDSS's solve", "cuda/SparseCsrTensorMath.cu", in_mode=True)
def _general_on_a_gpu(a: Tensor, b: Tensor, **options: Any) -> bool:
    return a.is_cuda and a.layout is CSR


@serves("triangular_solve solve", "The cast of half precision under autocast", in_mode=True)
def _widened(first: Tensor, second: Tensor, *args: Any, **options: Any) -> bool:
    """Autocast calls our kernel again, with float32 operands."""
    return is_autocasting() and (first.dtype in HALVES or second.dtype in HALVES)


@serves("triangular_solve triangular_solve_out", "A triangular solve with no entries, in CSR")
def _without_entries(b: Tensor, a: Tensor, *args: Any, **options: Any) -> bool:
    """Stock gives NaN even for a unit diagonal, and PyTorch's tests expect that."""
    return a.layout is CSR and entry_count(a) == 0 and a.dim() == 2 and not b.is_sparse

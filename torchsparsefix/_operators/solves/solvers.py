"""Solve one system on the CPU, outside autograd. The right sides are columns.

A general system goes to SciPy's SuperLU. A triangular one takes our kernel; without that, stock's,
which is MKL's; and without that, SciPy's. The matrix is canonical CSR, or BSR for MKL.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._layouts.parts import BSR, INT32_MAX, Parts
from ..._layouts.tensors import put_together
from ..._primitives import fast_paths
from ..._primitives.backends import switches
from ..._torch.library import Stock

_MKL = Stock("aten::triangular_solve.X", "SparseCsrCPU")

# SuperLU's factors, by the storage of their receipt. Autograd saves the receipt, so the factors are
# freed, and recomputed by a checkpoint, as any saved tensor is.
_FACTORS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class System(NamedTuple):
    """Which system of a matrix to solve."""

    upper: bool | None = None  # the triangle that counts, or None for the entire matrix
    has_unit_diagonal: bool = False
    is_transposed: bool = False

    def transposed(self) -> "System":
        return self._replace(is_transposed=not self.is_transposed)


def new_receipt() -> Tensor:
    """Return a tensor under which `solve` keeps the factors of one matrix while it lives."""
    return torch.zeros(1, dtype=torch.int32, device="cpu")


def has_block_solver(a: Parts, system: System) -> bool:
    """Return True if `solve` takes the blocks of this matrix as they are."""
    is_square = a.layout is BSR and len(a.shape) == 2 and a.values.shape[1:] == (a.block[0],) * 2
    is_served = system.upper is not None and not system.has_unit_diagonal and _has_mkl(a)
    return is_square and is_served and a.block[0] > 1


def solve(a: Parts, b: Tensor, system: System, receipt: Tensor) -> Tensor:
    """Return the solutions, as a new contiguous tensor."""
    a, b = a.with_values(_packed(a.values)), _packed(b)
    if not b.numel():
        return torch.empty_like(b)
    if system.upper is None:
        return _by_factors(a, b, system, receipt)
    if not a.count:
        return b.clone() if system.has_unit_diagonal else torch.full_like(b, math.nan)
    is_native = switches.are_fast_paths_open and a.layout is not BSR
    if not (is_native or _has_mkl(a)):
        return _by_substitution(a, b, system)
    p = a.pattern
    a = a.with_entries(p.like(p.pointers.contiguous(), p.indices.contiguous()), a.values)  # type: ignore[union-attr]
    flags = system.upper, system.is_transposed, system.has_unit_diagonal
    if is_native:
        return fast_paths.triangular_solve(put_together(a), b, *flags)  # type: ignore[no-any-return]
    return _MKL(b, put_together(a), *flags, X=torch.empty_like(b), M=b.new_empty(0))[0]  # type: ignore[no-any-return]


def _packed(array: Tensor) -> Tensor:
    return array.detach().resolve_conj().resolve_neg().contiguous()


def _has_mkl(a: Parts) -> bool:
    return torch.backends.mkl.is_available() and max(a.shape[0], a.values.numel()) <= INT32_MAX


def _scipy() -> Any:
    try:
        import scipy.sparse.csgraph
        import scipy.sparse.linalg
    except ImportError:
        # Stock's type of error for a solve that it lacks.
        raise NotImplementedError(
            "this sparse solve uses SciPy's SuperLU; install it with `pip install scipy`"
        ) from None
    return scipy.sparse


def _as_scipy(a: Parts) -> Any:
    arrays: Any = a.values, a.pattern.indices, a.pattern.pointers
    return _scipy().csr_matrix(tuple(x.numpy() for x in arrays), shape=a.shape)


def _by_substitution(a: Parts, b: Tensor, system: System) -> Tensor:
    """Solve a triangular system where PyTorch has no MKL. A singular one gives NaN, as MKL does."""
    scipy, matrix = _scipy(), _as_scipy(a)
    matrix = scipy.triu(matrix, 0, "csr") if system.upper else scipy.tril(matrix, 0, "csr")
    if not (system.has_unit_diagonal or matrix.diagonal().all()):
        return torch.full_like(b, math.nan)
    x = scipy.linalg.spsolve_triangular(
        matrix.T.tocsr() if system.is_transposed else matrix,
        b.numpy(),
        lower=system.upper == system.is_transposed,
        unit_diagonal=system.has_unit_diagonal,
    )
    return torch.empty_like(b).copy_(torch.from_numpy(x))


def _by_factors(a: Parts, b: Tensor, system: System, receipt: Tensor) -> Tensor:
    key = receipt.untyped_storage()
    factors = _FACTORS.get(key)
    if factors is None:
        if not a.values.isfinite().all():  # which SuperLU may call singular
            return torch.full_like(b, math.nan)
        factors = _FACTORS[key] = _factorised(_as_scipy(a))
    x = factors.solve(b.numpy(), "T" if system.is_transposed else "N")
    return torch.empty_like(b).copy_(torch.from_numpy(x))


def _factorised(matrix: Any) -> Any:
    """Return SuperLU's factors. It may crash if the pattern alone makes the matrix singular."""
    scipy, matrix = _scipy(), matrix.tocsc()
    if matrix.diagonal().all() or scipy.csgraph.structural_rank(matrix.T) == matrix.shape[0]:
        try:
            return scipy.linalg.splu(matrix)
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
    raise torch.linalg.LinAlgError("The solver failed because the sparse matrix is singular.")

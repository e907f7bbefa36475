"""PyTorch's calls that solve a linear system, each with its shape rule.

Dense code uses all of them but `spsolve`, so their autograd kernels stay PyTorch's. Outside
`sparse_mode()` its formulas then run on our kernels, and give the matrix a dense gradient.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..._autograd.dense import LARGE_GRADIENT_BYTES
from ..._dispatch.overrides import OTHERS, Override
from ..._dispatch.promotion import Array, shared
from ..._dispatch.record import COMPRESSED_KEYS, SPARSE_KEYS, Function, declare
from ..._layouts.dense import densify, require_room_for_gradient
from ..._layouts.parts import BSR, CSR, Parts, Unsupported, is_sparse
from ..._layouts.tensors import put_together
from ..._primitives import fast_paths
from ..._primitives.vendor import BLAS_DTYPES
from ..._stock import formulas
from ..._torch.library import Stock
from ..._torch.state import hide_from_compiler, is_symbolic
from .solvers import System, new_receipt
from .systems import solve

# On a GPU, compressed matrices go straight to the kernels that stock has for them.
_KEYS = tuple(key for key in SPARSE_KEYS if key != "SparseCsrCUDA")


def _solution(
    title: str, a: Array, b: Array, system: System, left: bool = True, receipt: Tensor | None = None
) -> Tensor:
    """Solve ``a @ x = b``, or without `left`, ``x @ a = b``."""
    if not isinstance(a, Parts) or (a.pattern.is_owned and is_symbolic()):
        raise Unsupported  # the solvers need real memory, which `torch.func` hides
    if min(a.dim(), b.dim()) < 2:
        raise RuntimeError(
            f"{title} needs matrices, but got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if a.shape[-1] != a.shape[-2]:
        raise RuntimeError(f"{title} needs a square matrix, not one of shape {tuple(a.shape)}")
    if a.shape[-1] != b.shape[-2 if left else -1]:
        raise RuntimeError(
            f"{title} cannot solve {'AX = B' if left else 'XA = B'} for A of shape "
            f"{tuple(a.shape)} and B of shape {tuple(b.shape)}"
        )
    if shared(a, b) not in BLAS_DTYPES:
        raise NotImplementedError(f"{title} needs single or double precision, not {a.dtype}")
    if a.device.type != "cpu":
        raise NotImplementedError(
            f"{title} has no {a.device.type} kernel for this {a.layout} matrix. "
            "Move both operands with .cpu(), and the solution back."
        )
    b = densify(b) if isinstance(b, Parts) else b  # the solution is as large
    if left:
        return solve(a, b, system, receipt)
    return solve(a, b.mT, system.transposed(), receipt).mT.contiguous()


def triangular_solve(
    input: Array,
    A: Array,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> Any:
    """As stock does for a sparse matrix, return an empty tensor in place of a copy of it."""
    x = _solution("triangular_solve", A, input, System(upper, unitriangular, transpose))
    return torch.return_types.triangular_solve((x, x.new_empty(0)))  # type: ignore[attr-defined]


def _fast_triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = fast_paths.triangular_solve(a, b, upper, transpose, unitriangular)
    return x if x is None else (x, x.new_empty(0))


def _fast_solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    return fast_paths.triangular_solve(a, b, upper, False, unitriangular) if left else None


def solve_triangular(
    input: Array, B: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    return _solution("linalg.solve_triangular", input, B, System(upper, unitriangular), left)


def general_solve(
    title: str, receipt: Tensor | None, A: Array, B: Array, *, left: bool = True
) -> Tensor:
    """As in dense PyTorch, `B` holds vectors if it is 1-D or has the shape of the diagonals."""
    if B.dim() != 1 and B.shape != A.shape[:-1]:
        return _solution(title, A, B, System(), left, receipt)
    if not left:
        raise RuntimeError(f"{title} with left=False needs a matrix for B, not vectors")
    vectors = densify(B) if isinstance(B, Parts) else B
    return _solution(title, A, vectors.unsqueeze(-1), System(), True, receipt).squeeze(-1)


def _solve_ex(A: Array, B: Array, *, left: bool = True, check_errors: bool = False) -> Any:
    """Serve the kernel under `linalg.solve`. Its formula passes the other results to `_lu_solve`.

    So the matrix stands for its factors, and a receipt for the pivots.
    """
    receipt = new_receipt()
    x = general_solve("linalg.solve", receipt, A, B, left=left)
    assert isinstance(A, Parts)
    matrix = put_together(A.with_values(A.values.detach()))
    return x, matrix, receipt, receipt.new_zeros(A.shape[:-2])


def _lu_solve(
    LU: Array, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    x = _solution("linalg.solve", LU, B.conj(), System(is_transposed=adjoint), left, pivots)
    return x.conj().resolve_conj()


def _zeros(stock: Stock) -> Function:
    """Give the formula of `triangular_solve` the zeros that it makes for a constant matrix.

    It asks for a vector in the matrix's layout, which no compressed layout can hold.
    """

    @hide_from_compiler
    def zeros(size: list[int], **options: Any) -> Any:
        if len(size) == 1 and formulas.running() in formulas.TRIANGULAR_SOLVE:
            return torch.zeros(size, dtype=options["dtype"], device=options["device"])
        return stock(size, **options)

    return zeros


def _watch_dense_gradient(a: Tensor, *others: Any, may_refuse: bool = True, **options: Any) -> None:
    """Warn if PyTorch's formula will give the matrix a huge gradient. Refuse one past memory."""
    if not (a.requires_grad and is_sparse(a) and torch.is_grad_enabled()):
        return
    if may_refuse:
        require_room_for_gradient(a.shape, a.dtype, a.device)
    if (size := a.numel() * a.itemsize) > LARGE_GRADIENT_BYTES:
        warnings.warn(
            f"The gradient of this solve's sparse {tuple(a.shape)} matrix will be a dense tensor "
            f"of {size / 2**30:.1f} GiB. For a gradient at the stored entries only, use "
            "torch.sparse.spsolve or `with torchsparsefix.sparse_mode():`.",
            stacklevel=formulas.stack_level(),
        )


def _watch_triangular_solve(b: Tensor, a: Tensor, *flags: bool) -> None:
    """Refuse nothing that stock runs: the program may never ask for the gradient."""
    _watch_dense_gradient(a, may_refuse=a.layout not in (CSR, BSR))


def _written(function: Function, *names: str) -> Function:
    """Return the ``out=`` form of a function that has several results."""

    def write(*args: Any, **options: Any) -> tuple[Tensor, ...]:
        outs = [options.pop(name) for name in names]
        found = function(*args, **options)
        if not all(isinstance(out, Tensor) for out in outs):
            raise NotImplementedError("a dense solution cannot be written into a sparse tensor")
        shared(found[0], outs[0])
        for out, result in zip(outs, found, strict=True):
            if result.layout is torch.strided:
                (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        return tuple(outs)

    return write


declare(
    "triangular_solve",
    triangular_solve,
    aten=["triangular_solve"],
    fast={"triangular_solve": _fast_triangular_solve},
    mode=["triangular_solve"],
    advice=_watch_triangular_solve,
    title="`triangular_solve`",
    keys=_KEYS,
)
OTHERS += [Override("aten::zeros", key, _zeros) for key in COMPRESSED_KEYS]
declare(
    "triangular_solve_out",
    _written(triangular_solve, "X", "M"),
    aten=["triangular_solve.X"],
    keys=_KEYS,
)
declare(
    "solve_triangular",
    solve_triangular,
    aten=["linalg_solve_triangular"],
    out=["linalg_solve_triangular.out"],
    fast={"linalg_solve_triangular": _fast_solve_triangular},
    mode=["solve_triangular"],
    advice=_watch_dense_gradient,
    title="`linalg.solve_triangular`",
    keys=_KEYS,
)
# `linalg.solve` calls this one for CSR, and the next for any other layout.
declare(
    "spsolve",
    functools.partial(general_solve, "spsolve", None),
    aten=["_spsolve"],
    keys=("AutogradCPU", *_KEYS),
    sparse_mode=["spsolve"],
    title="`torch.sparse.spsolve`",
)
declare(
    "solve_ex",
    _solve_ex,
    aten=["_linalg_solve_ex"],
    gradient={
        "_linalg_solve_ex.result": _written(_solve_ex, "result", "LU", "pivots", "info"),
        "linalg_lu_solve": formulas.only_in(formulas.SOLVE, _lu_solve),
    },
    advice=_watch_dense_gradient,
)
declare(
    "solve",
    functools.partial(general_solve, "linalg.solve", None),
    mode=["solve"],
    title="`linalg.solve`",
)

"""A Poisson equation on a square grid, against SciPy's `spsolve`, which has no gradients."""

import torch
from torch import Tensor

from ..harness.results import OURS
from ..harness.timing import Case, Contender, patched
from ..rivals.peers import SciPy

SIDE = 500
GRID = "poisson"


def poisson(side: int, with_gradients: bool) -> Case:
    import scipy.sparse.linalg

    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    matrix = scipy.sparse.kronsum(line, line, "csr")
    a = torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape)
    x = 1 + torch.rand(side * side, dtype=torch.float64)
    b = torch.from_numpy(matrix @ x.numpy())
    inputs = [tensor.detach().requires_grad_(with_gradients) for tensor in (a, b)]

    def ours() -> Tensor:
        solution = torch.sparse.spsolve(*inputs)
        if not with_gradients:
            return solution
        # The matrix is symmetric, so this makes the gradient of `b` the solution too.
        return torch.autograd.grad(solution, inputs, b)[1]

    def theirs() -> Tensor:
        return torch.from_numpy(scipy.sparse.linalg.spsolve(matrix, b.numpy()))

    contenders = [Contender(OURS, ours, context=patched), Contender(SciPy.name, theirs)]
    return Case(contenders, x, tolerance=1e-7)

"""The gradient of `torch.lobpcg` for a sparse matrix, which stock refuses.

For eigenpairs (λ, U) of a symmetric matrix A, the gradient is ``L @ U.T``, where L is as small as
U. It is formed at A's entries alone. The eigenvectors' part of L takes a linear solve for each,
outside the span of U. There ``A - λ`` is definite, since the eigenvalues found are the extreme
ones, so conjugate gradients serve.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._layouts.convert import convert
from .._layouts.elements import elements
from .._layouts.parts import Parts, is_sparse
from .._primitives import calls
from .._stock.shims import SHIMS, Shim
from .._torch.autograd import LOBPCG_NODE
from .tensors import unwrap, wrap


def _solve(a: Parts, values: Tensor, vectors: Tensor, right: Tensor, sign: int) -> Tensor:
    """Solve ``(values[j] - a) @ z = right[:, j]`` for each j, outside the span of `vectors`."""

    def outside(x: Tensor) -> Tensor:
        return x - vectors @ (vectors.T @ x)

    direction = residual = sign * outside(right)
    solution, norms = torch.zeros_like(right), residual.square().sum(0)
    enough = right.square().sum(0) * torch.finfo(right.dtype).eps ** 1.5
    for _ in range(1000 + 2 * len(right)):
        if not (is_open := norms > enough).any():
            return solution
        image = sign * outside(values * direction - calls.spmm(a.pattern, a.values, direction))
        curvatures = (direction * image).sum(0)
        if (is_open & ~(curvatures > 0)).any():
            break
        steps = torch.where(is_open, norms / curvatures, 0)
        solution, residual = solution + steps * direction, residual - steps * image
        norms, earlier = residual.square().sum(0), norms
        direction = residual + torch.where(is_open, norms / earlier, 0) * direction
    raise torch.linalg.LinAlgError(
        "the gradient of lobpcg's eigenvectors did not converge; the last eigenvalue found may be "
        "repeated, or not converged itself"
    )


def _gradient(a: Tensor, pairs: Any, to_values: Tensor, to_vectors: Tensor, sign: int) -> Tensor:
    values, vectors = pairs
    parts = unwrap(a.detach())
    entries, left = elements(parts, 0).canonical(), vectors * to_values
    if to_vectors.requires_grad or to_vectors.any():
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "the eigenvectors of a sparse matrix have no second derivative"
            )
        overlaps = (vectors.T @ to_vectors).fill_diagonal_(0)
        within = torch.where(overlaps == 0, 0, overlaps / (values - values[:, None]))
        left = left + vectors @ within + _solve(entries, values, vectors, to_vectors, sign)
    found = entries.with_values(calls.sddmm(entries.pattern, left, vectors))
    return wrap(convert(found, parts.format))


def _backward(stock: Callable[..., Any]) -> Any:
    def backward(ctx: Any, *grads: Tensor) -> Any:
        a, b, *pairs = saved = ctx.saved_tensors
        if not (is_sparse(a) and a.dim() == 2 and a.is_floating_point() and b is None):
            return stock(_Unpacked(ctx, saved), *grads)
        found = _gradient(a, pairs, grads[0], grads[1], -1 if ctx.largest is False else 1)
        return found, *[None] * (len(ctx.needs_input_grad) - 1)

    return staticmethod(backward)


class _Unpacked:
    """A node with its saved tensors unpacked already, since a checkpoint allows that only once."""

    def __init__(self, ctx: Any, saved: Any) -> None:
        self.ctx, self.saved_tensors = ctx, saved

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ctx, name)


if LOBPCG_NODE is not None:
    SHIMS.append(Shim(LOBPCG_NODE, "backward", _backward))

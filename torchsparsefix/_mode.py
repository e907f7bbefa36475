"""`sparse_mode`: PyTorch's own spellings, sent to `ops` before its derivative formulas see them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._layouts.parts import Unsupported, is_sparse
from .ops import _add, _matmul, _mul, _to_dense
from .ops._operands import (
    Number,
    autocast_dtype,
    coefficient,
    hide_from_compiler,
    operator,
    plain,
    require_plain,
)

Operand = Tensor | Number

# Parameters have PyTorch's names, so that calls by keyword bind.


def _sum(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    return _add.add(input, other, alpha)


def _sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    return _add.add(input, other, _add.negated(input, other, alpha))


def _rsub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    return _sub(other, input, alpha=alpha)


def _times(input: Operand, other: Operand) -> Tensor:
    return _mul.mul(input, other)


def _product(input: Tensor, other: Tensor) -> Tensor:
    return _matmul.matmul(input, other, autocast_dtype(input, other))


def _reflected_product(input: Tensor, other: Tensor) -> Tensor:
    return _product(other, input)


def _mm(input: Tensor, mat2: Tensor) -> Tensor:
    _matmul.require_dims("mm", input, mat2, (2, 2))
    return _product(input, mat2)


def _bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _matmul.require_dims("bmm", input, mat2, (3, 3))
    return _product(input, mat2)


def _mv(input: Tensor, vec: Tensor) -> Tensor:
    _matmul.require_dims("mv", input, vec, (2, 1))
    return _matmul.matmul(input, vec, autocast_dtype(input, vec, only_if_mixed=input.is_cpu))


def _addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    _matmul.require_dims("addmm", mat1, mat2, (2, 2))
    return _matmul.addmm(input, mat1, mat2, autocast_dtype(input, mat1, mat2), beta, alpha)


def _addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    _matmul.require_dims("addmv", mat, vec, (2, 1))
    dtype = autocast_dtype(input, mat, vec, only_if_mixed=input.is_cpu)
    return _matmul.addmm(input, mat, vec, dtype, beta, alpha)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() not in (1, 2):
        raise RuntimeError(f"linear needs a 1-D or 2-D weight, not {tuple(weight.shape)}")
    if bias is None:
        return _matmul.matmul(input, weight, autocast_dtype(input, weight), transpose_b=True)
    dtype = autocast_dtype(input, weight, bias)
    return _matmul.addmm(bias, input, weight, dtype, 1, 1, transpose_b=True)


def _densify(
    input: Tensor, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None
) -> Tensor:
    if masked_grad is False:
        raise Unsupported
    return _to_dense.to_dense(input).to(dtype or input.dtype)


_SPELLINGS: dict[Callable[..., Tensor], tuple[str, ...]] = {
    _sum: ("add", "__add__", "__radd__"),
    _sub: ("sub", "subtract", "__sub__"),
    _rsub: ("rsub", "__rsub__"),
    _times: ("mul", "multiply", "__mul__", "__rmul__"),
    _product: ("matmul", "__matmul__"),
    _reflected_product: ("__rmatmul__",),
    _mm: ("mm", "spmm"),
    _bmm: ("bmm",),
    _mv: ("mv",),
    _addmm: ("addmm",),
    _addmv: ("addmv",),
    _linear: ("linear",),
    _densify: ("to_dense",),
}


def _routes() -> dict[Callable[..., Any], tuple[inspect.Signature, Callable[..., Tensor]]]:
    routes = {}
    for function, names in _SPELLINGS.items():
        route = inspect.signature(function), operator(function, names[0].strip("_"))
        for owner in (torch, Tensor, torch.nn.functional, torch.linalg):
            routes.update({getattr(owner, name): route for name in names if hasattr(owner, name)})
    return routes


_ROUTES = _routes()


class _SparseMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ROUTES and any(is_sparse(x) for x in (*args, *kwargs.values())):
            return _dispatch(func, *_ROUTES[func], args, kwargs)
        return func(*args, **kwargs)


@hide_from_compiler
def _dispatch(
    func: Any, signature: inspect.Signature, ours: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    try:
        operands = [plain(x) for x in args]
        given = {
            name: coefficient(x) if name in ("alpha", "beta") else plain(x)
            for name, x in kwargs.items()
            if name != "out" or x is not None
        }
        bound = signature.bind(*operands, **given)
    except TypeError:  # `out=`, or a legacy signature
        return func(*args, **kwargs)
    if all(x is None or isinstance(x, Operand | torch.dtype) for x in bound.arguments.values()):
        with contextlib.suppress(Unsupported):
            require_plain(*(x for x in bound.arguments.values() if isinstance(x, Tensor)))
            return ours(*operands, **given)
    return func(*args, **kwargs)


@contextlib.contextmanager
def sparse_mode() -> Iterator[None]:
    """Sends plain arithmetic with a sparse operand to `ops`, in this thread. Also a decorator.

    That gives ``+``, ``-``, ``*``, ``@``, `to_dense`, `matmul`, `mm`, `mv`, `bmm`, `addmm`, `addmv`
    and `F.linear` sparse gradients in every layout, and batch broadcasting.

    >>> weight = torch.eye(2).to_sparse_csr().requires_grad_()
    >>> with torchsparsefix.sparse_mode():
    ...     (weight @ torch.ones(3, 2, 4)).sum().backward()
    >>> weight.grad.values()
    tensor([12., 12.])
    """
    with _SparseMode():
        yield

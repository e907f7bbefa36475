"""`sparse_mode`: PyTorch's own spellings, sent to the gate before its derivative formulas."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._layouts.parts import is_sparse
from .._torch.state import hide_from_compiler
from .gate import Entry, Gate
from .promotion import Number, coefficient, from_numpy
from .record import OPERATORS

_Argument = Tensor | Number | torch.dtype | None
# The parameters that take a word or several dimensions.
_SETTINGS = frozenset(("dim", "p", "rounding_mode", "approximate"))

# Functions that have the name of a record, and other parameters.
NAMESAKES = (Tensor.where, torch.linalg.norm)

_SPELLINGS: dict[Callable[..., Any], tuple[Gate, inspect.Signature]] = {}


def register() -> None:
    """Makes the mode's routes from the registry. Functions have PyTorch's parameter names."""
    for operator in OPERATORS.values():
        if (operator.mode or operator.sparse_mode) and operator.function:
            signature = inspect.signature(operator.function)
            given = [
                x
                for n, x in signature.parameters.items()
                if not (operator.promotion and n == "dtype")
            ]
            gate = Gate(operator, Entry.MODE, operator.name, [x.name for x in given])
            for owner in (torch, Tensor, torch.nn.functional, torch.linalg):
                for name in operator.mode:
                    if hasattr(owner, name) and getattr(owner, name) not in NAMESAKES:
                        _SPELLINGS[getattr(owner, name)] = gate, inspect.Signature(given)
            for name in operator.sparse_mode:
                _SPELLINGS[getattr(torch.sparse, name)] = gate, inspect.Signature(given)


class _SparseMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SPELLINGS and any(is_sparse(x) for x in (*args, *kwargs.values())):
            return _enter(func, args, kwargs)
        return func(*args, **kwargs)


@hide_from_compiler
def _enter(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    gate, signature = _SPELLINGS[func]
    try:
        options = {
            name: coefficient(x) if name in ("alpha", "beta") else from_numpy(x)
            for name, x in kwargs.items()
            if not (name in ("out", "inplace") and (x is None or x is False))
        }
        bound = signature.bind(*map(from_numpy, args), **options)
    except TypeError:  # `out=`, or a legacy signature
        return func(*args, **kwargs)
    given = (*bound.kwargs.items(), *zip(signature.parameters, bound.args, strict=False))
    is_plain = all(isinstance(x, _Argument) or name in _SETTINGS for name, x in given)
    if not is_plain or "out" in options or "inplace" in options:
        return func(*args, **kwargs)
    return gate.enter(lambda *_, **__: func(*args, **kwargs), bound.args, bound.kwargs)


@contextlib.contextmanager
def sparse_mode() -> Iterator[None]:
    """Gives PyTorch's own calls our gradients, in this thread. Also a decorator.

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

"""`sparse_mode`: PyTorch's own spellings, sent to the gate before its derivative formulas."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._layouts.parts import is_sparse
from .._torch.state import hide_from_compiler
from . import views
from .gate import Entry, Gate
from .promotion import Number, coefficient, from_numpy
from .record import OPERATORS

_Argument = Tensor | Number | str | torch.dtype | torch.memory_format | None

# Functions that have the name of a record, and other parameters.
NAMESAKES = (Tensor.where, torch.linalg.norm, torch.linalg.diagonal)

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
                    func = getattr(owner, name, None)
                    if inspect.isdatadescriptor(func):  # a property, such as `Tensor.T`
                        func = func.__get__  # type: ignore[union-attr]
                    if callable(func) and func not in NAMESAKES:
                        _SPELLINGS[func] = gate, inspect.Signature(given)
            for name in operator.sparse_mode:
                _SPELLINGS[getattr(torch.sparse, name)] = gate, inspect.Signature(given)


def operator_of(func: Callable[..., Any]) -> str | None:
    """The name of the operator that one of PyTorch's functions spells."""
    return _SPELLINGS[func][0].operator.name if func in _SPELLINGS else None


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        else:
            yield value


class _SparseMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SPELLINGS and any(map(is_sparse, _leaves((*args, *kwargs.values())))):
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
    is_key = func is Tensor.__getitem__  # which takes slices, arrays and more
    is_plain = is_key or all(isinstance(x, _Argument) for x in _leaves(bound.arguments.values()))
    if not is_plain or "out" in options or "inplace" in options:
        return func(*args, **kwargs)
    enter: views.Enter = gate.enter
    if gate.operator.stock_first or gate.operator.view:
        enter = views.sharing_with_stock(gate)
    return enter(lambda *_, **__: func(*args, **kwargs), bound.args, bound.kwargs)


@contextlib.contextmanager
def sparse_mode() -> Iterator[None]:
    """Gives PyTorch's own calls our gradients, in this thread. Also a decorator.

    That gives ``+``, ``-``, ``*``, ``@``, `to_dense`, `matmul`, `mm`, `mv`, `bmm`, `addmm`, `addmv`
    and `F.linear` sparse gradients in every layout, and batch broadcasting. Indexing, joining and
    changes of shape get such gradients too, and `reshape`, `flatten`, `contiguous` and `einsum`
    work only here.

    >>> weight = torch.eye(2).to_sparse_csr().requires_grad_()
    >>> with torchsparsefix.sparse_mode():
    ...     (weight @ torch.ones(3, 2, 4)).sum().backward()
    >>> weight.grad.values()
    tensor([12., 12.])
    """
    with _SparseMode():
        yield

"""`sparse_mode`: PyTorch's own spellings, sent to the gate before its derivative formulas."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._layouts.parts import is_sparse
from .._torch.checkpoints import Recomputation, function_modes
from .._torch.state import hide_from_compiler
from .gate import Entry, Gate
from .promotion import Number
from .record import OPERATORS, Operator

_Argument = Tensor | Number | str | torch.dtype | torch.memory_format | None

# Functions that have the name of a record, and other parameters.
NAMESAKES = (Tensor.where, torch.linalg.norm, torch.linalg.diagonal)

_SPELLINGS: dict[Callable[..., Any], Operator] = {}


def register() -> None:
    """Find PyTorch's functions that the records name."""
    for operator in OPERATORS.values():
        if operator.function:
            for owner in (torch, Tensor, torch.nn.functional, torch.linalg):
                for name in operator.mode:
                    func = getattr(owner, name, None)
                    if inspect.isdatadescriptor(func):  # a property, such as `Tensor.T`
                        func = func.__get__  # type: ignore[union-attr]
                    if callable(func) and func not in NAMESAKES:
                        _SPELLINGS[func] = operator
            for name in operator.sparse_mode:
                _SPELLINGS[getattr(torch.sparse, name)] = operator


@functools.cache
def _gate(operator: Operator) -> Gate:
    writes = "self" if operator.name.endswith("_") else None
    return Gate(operator, Entry.MODE, operator.name, writes=writes)


def operator_of(func: Callable[..., Any]) -> str | None:
    """Return the name of the operator that one of PyTorch's functions spells."""
    return _SPELLINGS[func].name if func in _SPELLINGS else None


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
    gate = _gate(_SPELLINGS[func])
    bound = gate.parameters.bind(args, kwargs)
    is_key = func is Tensor.__getitem__  # which takes slices, arrays and more
    if bound and (
        is_key or all(isinstance(x, _Argument) for x in _leaves((*bound[0], *bound[1].values())))
    ):
        return gate.enter(lambda *_, **__: func(*args, **kwargs), *bound)
    return func(*args, **kwargs)


def _recomputed_alike(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a checkpoint that is taken in the mode recompute in it, though backward runs outside."""
    is_in_mode = any(isinstance(mode, _SparseMode) for mode in function_modes())
    return _in_mode(function) if is_in_mode else function


def _in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **options: Any) -> Any:
        with sparse_mode():
            return function(*args, **options)

    return run


_CHECKPOINTS = Recomputation(_recomputed_alike)


@contextlib.contextmanager
def sparse_mode() -> Iterator[None]:
    """Give PyTorch's own calls sparse gradients, in this thread, in a block or as a decorator.

    Outside it, ``A @ X`` gives a learnable sparse ``A`` a dense gradient, as in unpatched PyTorch.
    Inside, every supported call gives a sparse operand a gradient at its stored entries, in every
    layout, and products broadcast batches. `reshape`, `flatten`, `contiguous` and `einsum` of
    sparse tensors work only here. The backward pass may run after the block, and a checkpoint
    that is taken inside it recomputes in the mode.

    Returns:
        A context manager. Blocks may nest, and dense calls inside them are unchanged.

    >>> weight = torch.eye(2).to_sparse_csr().requires_grad_()
    >>> with torchsparsefix.sparse_mode():
    ...     (weight @ torch.ones(3, 2, 4)).sum().backward()
    >>> weight.grad.values()
    tensor([12., 12.])
    """
    is_compiling = torch.compiler.is_compiling()  # the compiler has checkpoints of its own
    with contextlib.nullcontext() if is_compiling else _CHECKPOINTS.watching(), _SparseMode():
        yield

"""Turns PyTorch's arguments into those of an operator's function, and its result into tensors."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.dense import with_dense_gradient
from .._autograd.tensors import wrap
from .._layouts.parts import Parts
from .._layouts.tensors import new_tensor
from .._torch.subclass import Operand
from .promotion import coefficient, from_numpy
from .record import Function, Operator

Arguments = Sequence[Any]
Options = dict[str, Any]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among `values`, and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def as_tensors(result: Any, is_tracked: bool, prepared: Operand | None) -> Any:
    """Return a function's result as tensors. An operand that comes back is that same tensor.

    If an operand was `prepared`, it decides whether a sparse result is prepared too.
    """
    if type(result) is Parts:
        if result.source is not None:
            return result.source
        if prepared is not None:
            return prepared._finish(result)
        return wrap(result) if is_tracked or len(result.shape) > 2 else new_tensor(result)
    if isinstance(result, Tensor):
        if prepared is not None and result.layout is not torch.strided:
            return prepared._finish(result)
        return with_dense_gradient(result) if is_tracked else result
    if isinstance(result, (list, tuple)):
        return type(result)([as_tensors(item, is_tracked, prepared) for item in result])
    return result


class Parameters:
    """The parameters of an operator's function, which have the names of PyTorch's."""

    def __init__(self, operator: Operator, function: Function) -> None:
        every = inspect.signature(function).parameters.values()
        given = [x for x in every if not (operator.promotion and x.name == "dtype")]
        self.signature = inspect.Signature(given)
        self.names = [x.name for x in given]
        # The numbers of positional arguments that are a complete call.
        self.counts = {n for n in range(len(given) + 1) if self._bound([None] * n, {})}

    def _bound(self, args: Arguments, options: Options) -> tuple[Arguments, Options] | None:
        try:
            options = {
                name: coefficient(x) if name in ("alpha", "beta") else from_numpy(x)
                for name, x in options.items()
                if not (name in ("out", "inplace") and (x is None or x is False))
            }
            bound = self.signature.bind(*args, **options)
        except TypeError:
            return None
        return None if "out" in options or "inplace" in options else (bound.args, bound.kwargs)

    def bind(self, args: Arguments, options: Options) -> tuple[Arguments, Options] | None:
        """Return the arguments as the function takes them.

        Return None for ``out=``, ``inplace=True`` and PyTorch's legacy signatures.
        """
        args = [x if isinstance(x, Tensor) else from_numpy(x) for x in args]
        is_complete = not options and len(args) in self.counts
        return (args, options) if is_complete else self._bound(args, options)

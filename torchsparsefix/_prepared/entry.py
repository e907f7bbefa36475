"""The gate for calls with a prepared operand, which has no stock call to decline to."""

import functools
import inspect
from typing import Any

from torch import Tensor

from .._dispatch.gate import Arguments, Entry, Gate, Options
from .._dispatch.promotion import coefficient, from_numpy
from .._dispatch.record import OPERATORS, Function, Operator
from .._layouts.diagnose import raise_if_invalid
from .._layouts.parts import Parts, is_sparse
from .._primitives.backends import is_gpu
from .._torch import state
from .matrix import Prepared, parts_of


class _Finished:
    """Holds a sparse result, so that the gate does not take it for a dense one."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _finished(result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(map(_finished, result))
    if isinstance(result, Parts) and result.source is not None:
        return _Finished(result.source)
    if isinstance(result, Parts) or is_sparse(result):
        return _Finished(Prepared._finish(None, result))  # type: ignore[arg-type]
    return result


def _opened(result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(map(_opened, result))
    return result.tensor if type(result) is _Finished else result


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class PreparedGate(Gate):
    """One operator's function, on prepared matrices and whatever else it takes."""

    def __init__(self, operator: Operator, function: Function) -> None:
        given = inspect.signature(function).parameters.values()
        self.signature = inspect.Signature(
            [x for x in given if not (operator.promotion and x.name == "dtype")]
        )

        def finishing(*args: Any, **options: Any) -> Any:
            return _finished(function(*args, **options))

        names = list(self.signature.parameters)
        super().__init__(operator, Entry.DIRECT, operator.name, names, function=finishing)

    def bind(self, args: Arguments, options: Options) -> tuple[Arguments, Options] | None:
        """PyTorch's arguments as the function takes them, or None if it does not."""
        try:
            options = {
                name: coefficient(x) if name in ("alpha", "beta") else from_numpy(x)
                for name, x in options.items()
                if not (name in ("out", "inplace") and (x is None or x is False))
            }
            bound = self.signature.bind(*map(from_numpy, args), **options)
        except TypeError:
            return None
        return None if "out" in options else (bound.args, bound.kwargs)

    def serve(self, args: Arguments, options: Options) -> Any:
        tensors = tensors_in((*args, *options.values()))
        others = [x for x in tensors if type(x) is not Prepared]
        sparse = list(filter(is_sparse, others))
        is_transforming = state.is_transforming()
        is_forward = state.is_in_forward_mode() and not is_transforming
        if is_forward and any(state.has_tangent(x) for x in others if not is_sparse(x)):
            raise NotImplementedError(f"{self.title} takes tangents only from torch.func.jvp")
        is_tracked = is_transforming or any(map(state.is_tracked, tensors))
        try:
            return _opened(self._run(args, options, is_tracked, any(map(is_gpu, sparse))))
        except (RuntimeError, IndexError):
            named = (*zip(self.names, args, strict=False), *options.items())
            raise_if_invalid(self.title, [x for x in named if any(x[1] is y for y in sparse)])
            raise

    def _operand(self, value: Any, is_tracked: bool, checks: bool, slot: int = -1) -> Any:
        if type(value) is Prepared:
            return parts_of(value)
        if isinstance(value, tuple) and tensors_in(value):  # an index means more than a list
            return tuple(self._operand(x, is_tracked, checks) for x in value)
        return super()._operand(value, is_tracked, checks, slot)


@functools.cache
def gate_of(name: str, is_direct: bool = False) -> PreparedGate:
    operator = OPERATORS[name]
    function = (is_direct and operator.direct) or operator.function
    assert function is not None
    return PreparedGate(operator, function)


def direct(name: str, args: Arguments, options: Options) -> Any:
    """Serves a call of `ops` or ``torch.ops.sparsefix``."""
    return gate_of(name, True).serve(args, options)

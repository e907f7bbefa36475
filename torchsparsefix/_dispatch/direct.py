"""The entries that need no patch: the functions of `ops`, and ``torch.ops.sparsefix``."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._primitives.schemas import LIBRARY
from .._torch.library import parameters
from .._torch.state import hide_from_compiler
from .._torch.subclass import Operand
from .gate import Entry, Gate
from .record import OPERATORS, Function, Operator


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"argument '{name}' must be a Tensor, not {type(value).__name__}")


def direct(operator: Operator, names: Sequence[str], title: str | None = None) -> Function:
    """A function that runs `operator`, and whose errors call its arguments `names`."""
    gate = Gate(operator, Entry.DIRECT, title or operator.name, names, function=operator.direct)

    @hide_from_compiler
    def call(*args: Any, **options: Any) -> Any:
        for x in args:
            if isinstance(x, Operand):
                return x._serve(operator.name, *args, **options)
        return gate.enter(call, args, options)

    return call


def register() -> None:
    """Autograd follows what these operators call, so they need no formulas."""
    for operator in OPERATORS.values():
        for schema in operator.schemas:
            name = schema.partition("(")[0]
            LIBRARY.define(f"{schema} -> Tensor")
            names = [parameter.name for parameter in parameters(f"sparsefix::{name}")]
            call = direct(operator, names, name.partition(".")[0])
            LIBRARY.register(name, "CompositeImplicitAutograd", call)

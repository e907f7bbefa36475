"""Runs an operator's function once the gate has decided that the call is ours.

It takes the sparse operands apart, applies autocast and type promotion, and puts the result into
new tensors or into the destination.
"""

from typing import Any

from torch import Tensor

from .._autograd.saving import savable
from .._autograd.tensors import link
from .._layouts.parts import COO, SPARSE, Parts
from .._layouts.tensors import take_apart
from .._primitives import calls
from .._torch.state import is_autocasting, without_autocast
from .._torch.subclass import Operand
from .arguments import Arguments, Options, as_tensors, tensors_in
from .destinations import Destination
from .promotion import autocast, shared
from .record import Function, Operator


class Computation:
    """One function of an operator, with those rules of its record that hold for one spelling.

    Args:
        writes: which argument is the destination, "self" or "out".
        promotes, autocasts: whether the record's rules of those names apply.
    """

    def __init__(
        self,
        operator: Operator,
        function: Any,
        writes: str | None,
        promotes: bool,
        autocasts: bool,
    ) -> None:
        self.operator, self.writes = operator, writes
        self.function: Function = function
        self.promotion = operator.promotion if promotes else None
        self.autocast = operator.autocast if autocasts else None

    def run(
        self,
        args: Arguments,
        options: Options,
        is_tracked: bool,
        checks: bool,
        prepared: Operand | None,
    ) -> Any:
        """Return the call's result.

        Args:
            is_tracked: whether autograd records the call.
            checks: whether to check a GPU's indices first, which waits for it.
            prepared: one of the prepared operands, if there are any.
        """
        out = None
        if self.writes:  # before any view of its arrays exists
            out = Destination(args[0] if self.writes == "self" else options["out"])
        how = is_tracked, checks, prepared is not None
        operands = self._operands(args, *how)
        if options:
            given = {name: x for name, x in options.items() if name != "out"}
            options = dict(zip(given, self._operands(given.values(), *how), strict=True))
        if not is_autocasting():
            return self._compute(operands, options, is_tracked, out, prepared)
        if self.autocast:
            is_lowered = self.autocast(*operands, **options)
            operands, options = autocast(operands, options, is_lowered, self.operator.has_masks)
        with without_autocast():
            return self._compute(operands, options, is_tracked, out, prepared)

    def _operands(self, args: Any, is_tracked: bool, checks: bool, has_prepared: bool) -> list[Any]:
        """Return the arguments with `Parts` in place of their sparse tensors."""
        operands = []
        for x in args:
            if not isinstance(x, Tensor):
                if isinstance(x, (list, tuple)) and tensors_in(x):
                    items = self._operands(x, is_tracked, checks, has_prepared)
                    x = tuple(items) if type(x) is tuple else items
            elif has_prepared and isinstance(x, Operand):
                x = x._parts()
            elif x.layout in SPARSE:
                parts = take_apart(x, checks)
                if checks:
                    calls.inspect(parts.pattern)
                x = self._tracked(x, parts) if is_tracked else parts
            operands.append(x)
        return operands

    def _tracked(self, tensor: Tensor, parts: Parts) -> Parts:
        """Return an operand's parts for a call that autograd records."""
        parts = savable(parts)
        if not tensor.requires_grad:
            parts.values = parts.values.detach()  # a sparse tensor's view cannot be conjugated
            return parts
        if self.operator.sorts and parts.layout is COO:
            parts = parts.canonical()
        return link(tensor, parts)

    def _compute(
        self,
        operands: Arguments,
        options: Options,
        is_tracked: bool,
        out: Destination | None,
        prepared: Operand | None,
    ) -> Any:
        """Call the function, and put its result into tensors or into the destination."""
        if self.promotion:
            options = {**options, "dtype": self.promotion(*operands, **options)}
        if out is None:
            result = self.function(*operands, **options)
            if is_tracked and type(result) is not Parts:
                for x in operands:
                    if result is x and isinstance(x, Tensor):
                        return result
            return as_tensors(result, is_tracked, prepared)
        is_product, into = self.promotion is shared, self.operator.into
        if is_product:
            shared(operands[0], out.tensor)
        if not (into and into(out, *operands, **options)):
            result = self.function(*operands, **options)
            keeps_order = self.promotion is None  # sums and products are canonical
            out.store(result, operands, is_elementwise=not is_product, keeps_order=keeps_order)
        return out.tensor

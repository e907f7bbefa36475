"""The gate that every call passes once, on its way from a spelling to an operator's function.

It finds the sparse operands, declines what is better left to stock, applies autocast, decides
whether autograd records, and names a bad argument after a failure. Nothing below asks again.
"""

import copy
import enum
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.dense import with_dense_gradient
from .._autograd.tensors import link, wrap
from .._layouts.diagnose import raise_if_invalid
from .._layouts.parts import COO, SPARSE, Parts, Unsupported
from .._layouts.tensors import take_apart, with_own_pattern
from .._primitives import calls
from .._primitives.backends import is_gpu, prefers_stock
from .._stock import formulas
from .._stock.table import rows_of
from .._torch import state
from .destinations import Destination
from .promotion import Array, autocast_dtype, shared
from .record import AUTOGRAD_KEYS, Function, Operator
from .routes import routes_of

Arguments = Sequence[Any]
Options = dict[str, Any]

_checks_invariants = torch.sparse.check_sparse_tensor_invariants.is_enabled
DEVICE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError)


class _Thread(threading.local):
    is_in_stock = False  # on stock's route, whose kernels call the overrides in their turn


_thread = _Thread()


class Entry(enum.Enum):
    """Where a call comes from."""

    KERNEL = "an override below autograd"
    AUTOGRAD = "an override in autograd's place"
    MODE = "sparse_mode()"
    DIRECT = "ops, which has no stock call to fall back on"


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _is_foreign(tensors: list[Tensor]) -> bool:
    """Whether a subclass, a tracer or a transform needs PyTorch's own formulas.

    Any other dispatch mode does not, so a checkpoint recomputes the same way in and out of one.
    """
    return state.is_symbolic() or any(map(state.dispatches_in_python, tensors))


def _has_tangent(tensors: list[Tensor]) -> bool:
    return any(x.layout is torch.strided and state.has_tangent(x) for x in tensors)


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    """A cast between floats is linear, so it keeps a sparse operand's entries."""
    if isinstance(operand, Parts):
        values = operand.values.to(dtype)
        return Parts(operand.layout, operand.shape, operand.pattern, values, operand.source)
    return operand.to(dtype) if isinstance(operand, Tensor) else operand


def _finish(result: Any, is_tracked: bool) -> Any:
    """A function's result as PyTorch's tensors. An operand that comes back is that same tensor."""
    if isinstance(result, Parts):
        return wrap(result) if result.source is None else result.source
    if isinstance(result, Tensor):
        return with_dense_gradient(result) if is_tracked else result
    if isinstance(result, list | tuple):
        return type(result)([_finish(item, is_tracked) for item in result])
    return result


class Gate:
    """One spelling of an operator. `title` and `names` are what its errors call things."""

    def __init__(
        self,
        operator: Operator,
        entry: Entry,
        title: str,
        names: Sequence[str],
        *,
        function: Function | None = None,
        writes: str | None = None,
    ) -> None:
        self.operator, self.entry, self.title, self.names = operator, entry, title, names
        self.function = function or operator.function
        self.writes = writes  # "self" or "out"
        is_own = function is None or entry is Entry.DIRECT
        self.promotion = operator.promotion if is_own else None
        self.records, self.declines = entry is not Entry.KERNEL, entry is not Entry.DIRECT
        # Below autograd, PyTorch's autocast has run already for all but our own spellings.
        has_run = entry is Entry.KERNEL and AUTOGRAD_KEYS[0] not in operator.keys
        self.autocast = None if has_run else operator.autocast
        self.recorded = operator.recorded if entry is Entry.AUTOGRAD else None
        is_override = entry in (Entry.KERNEL, Entry.AUTOGRAD)
        self.advice = operator.advice if is_override and is_own else None
        self.left_to_stock = operator.left_to_stock if is_override and is_own else None
        self.routes = routes_of(operator.family or operator.name) if is_override else []
        self.stock_tests = [
            row.serves
            for name in {operator.name, operator.family}
            for row in rows_of(name)
            if is_own and not row.gpu_only and (is_override or (row.in_mode and self.declines))
        ]
        self.variants: dict[str, Gate] = {}
        for running, variant in operator.in_formulas.items() if is_override and is_own else ():
            gate = copy.copy(self)
            gate.function, gate.variants, gate.stock_tests, gate.routes = variant, {}, [], []
            gate.left_to_stock = None
            self.variants |= dict.fromkeys(running, gate)

    def stock_serves(self, args: Arguments, options: Options) -> bool:
        """Return True if a row of the table leaves this call to stock on every device."""
        options = {**options, "out": args[0] if self.writes == "self" else options.get("out")}
        return any(test(*args, **options) for test in self.stock_tests)

    def enter(self, stock: Callable[..., Any], args: Arguments, options: Options) -> Any:
        """Runs the call. `stock` takes the same arguments, and runs what we decline."""
        if self.variants and (variant := self.variants.get(formulas.running())):
            return variant.enter(stock, args, options)
        if self.stock_tests and self.stock_serves(args, options):
            if self.advice:
                self.advice(*args, **options)
            return stock(*args, **options)
        if self.advice:
            self.advice(*args, **options)
        if self.left_to_stock:
            out = args[0] if self.writes == "self" else options.get("out")
            if self.left_to_stock(*args, **{**options, "out": out}):
                return stock(*args, **options)
        tensors = _tensors((*args, *options.values()) if options else args)
        sparse = [x for x in tensors if x.layout in SPARSE]
        is_tracked = False
        if self.records:
            if state.is_in_forward_mode() and _has_tangent(tensors):
                if not self.declines:
                    raise NotImplementedError(f"{self.title} has no forward-mode derivative")
                return stock(*args, **options)
            is_tracked = any(map(state.is_tracked, tensors))
            is_ours = (sparse or self.operator.creates) and (self.function or is_tracked)
            if self.declines and (not is_ours or _is_foreign(tensors)):
                return stock(*args, **options)
        is_queued = bool(sparse) and is_gpu(sparse[0])
        if is_queued and self.declines and _thread.is_in_stock:
            return stock(*args, **options)
        checks = is_queued and (not self.declines or _checks_invariants())
        try:
            if is_queued and self._is_stocks(sparse, checks, args, options):
                try:
                    _thread.is_in_stock = True
                    return stock(*args, **options)
                except RuntimeError as error:  # what stock lacks, it refuses before any work
                    if self.writes or isinstance(error, DEVICE_ERRORS):
                        raise
                finally:
                    _thread.is_in_stock = False
            if is_tracked and self.recorded:
                result = self.recorded(stock, *args, **options)
                if result is not None:
                    return result
            if is_tracked or not self.records:
                return self._run(args, options, is_tracked, checks)
            with state.without_autograd():
                return self._run(args, options, False, checks)
        except Unsupported:
            if not self.declines:
                raise
        except (RuntimeError, IndexError) as error:
            if not isinstance(error, DEVICE_ERRORS) and (checks or not is_queued):
                named = (*zip(self.names, args, strict=False), *options.items())
                raise_if_invalid(self.title, named)
            raise
        return stock(*args, **options)

    def _is_stocks(
        self, sparse: list[Tensor], checks: bool, args: Arguments, options: Options
    ) -> bool:
        """Whether a call on a GPU keeps stock's route. A checked one must be canonical for it."""
        device = sparse[0].get_device()
        routes = [route for route in self.routes if prefers_stock(device, bool(route.ours_first))]
        options = options | {"out": args[0] if self.writes == "self" else options.get("out")}
        if not any(route.serves(*args, **options) for route in routes):
            return False
        for tensor in sparse if checks else ():
            pattern = take_apart(tensor, True).pattern
            calls.inspect(pattern)
            if not calls.is_canonical(pattern) and (
                tensor.layout is not COO or tensor.is_coalesced()
            ):
                return False
        return True

    def _operand(self, value: Any, is_tracked: bool, checks: bool, slot: int = -1) -> Any:
        if isinstance(value, Tensor):
            if value.layout not in SPARSE:
                return value
            parts = take_apart(value, checks)
            if checks:
                calls.inspect(parts.pattern)
            if not (is_tracked and value.requires_grad):
                if is_tracked:  # a view of a sparse tensor cannot be conjugated while recording
                    parts.values = parts.values.detach()
                return parts
            if self.operator.sorts and parts.layout is COO:
                parts = parts.canonical()
            if slot in self.operator.unsaved:
                parts.pattern = with_own_pattern(parts).pattern
            return link(value, parts)
        if isinstance(value, list | tuple) and _tensors(value):
            return [self._operand(item, is_tracked, checks) for item in value]
        return value

    def _run(self, args: Arguments, options: Options, is_tracked: bool, checks: bool) -> Any:
        destination = None
        if self.writes:  # before any view of its arrays exists
            destination = Destination(args[0] if self.writes == "self" else options["out"])
        operands = [self._operand(x, is_tracked, checks, slot) for slot, x in enumerate(args)]
        if options:
            options = {
                name: self._operand(x, is_tracked, checks)
                for name, x in options.items()
                if name != "out"
            }
        if not state.is_autocasting():
            return self._compute(operands, options, is_tracked, destination)
        if self.autocast:
            span = slice(self.operator.masks, self.operator.factors_end)
            factors = operands[span]
            arrays = [x for x in (*factors, *options.values()) if isinstance(x, Array)]
            if dtype := autocast_dtype(arrays, self.autocast(*operands, **options)):
                operands[span] = [_cast(x, dtype) for x in factors]
                options = {name: _cast(x, dtype) for name, x in options.items()}
        with state.without_autocast():
            return self._compute(operands, options, is_tracked, destination)

    def _compute(
        self, operands: Arguments, options: Options, is_tracked: bool, out: Destination | None
    ) -> Any:
        function, into = self.function, self.operator.into
        assert function is not None
        if self.promotion:
            options = {**options, "dtype": self.promotion(*operands, **options)}
        if out is None:
            result = function(*operands, **options)
            if is_tracked and any(result is x for x in operands if isinstance(x, Tensor)):
                return result
            return _finish(result, is_tracked)
        is_product = self.promotion is shared
        if is_product:
            shared(operands[0], out.tensor)
        if not (into and into(out, *operands, **options)):
            result = function(*operands, **options)
            keeps_order = self.promotion is None  # sums and products are canonical
            out.store(result, operands, is_elementwise=not is_product, keeps_order=keeps_order)
        return out.tensor

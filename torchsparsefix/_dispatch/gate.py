"""The gate that every call passes once, on its way from a spelling to an operator's function.

It tries the fast path, leaves to stock what stock serves, applies autocast, decides whether
autograd records, and names a bad argument after a failure. Nothing below asks again. A small call
costs less than this Python does, so `Gate.__init__` decides whatever the record fixes.
"""

import contextlib
import copy
import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.saving import savable, shielded
from .._autograd.tensors import link
from .._layouts.diagnose import raise_if_invalid
from .._layouts.parts import COO, SPARSE, Parts, Unsupported
from .._layouts.tensors import take_apart, with_own_pattern
from .._primitives import calls
from .._primitives.backends import checks_first, is_gpu, may_use_stock, switches
from .._stock import formulas
from .._stock.gpu.kernels import thread
from .._stock.table import Row, Test, rows_of
from .._torch import state
from .._torch.autograd import saved_hooks
from .._torch.subclass import Operand
from . import routes, views
from .arguments import Arguments as Arguments
from .arguments import Options as Options
from .arguments import Parameters, as_tensors, tensors_in
from .destinations import Destination
from .promotion import autocast, shared
from .record import AUTOGRAD_KEYS, Function, Operator

_NOTHING = contextlib.nullcontext()


class Entry(enum.Enum):
    """Where a call comes from."""

    KERNEL = "an override below autograd"
    AUTOGRAD = "an override in autograd's place"
    MODE = "sparse_mode()"
    DIRECT = "ops and prepared matrices, which have no stock call to fall back on"


class Gate:
    """One spelling of an operator.

    Args:
        title, names: what its errors call it and its arguments, if not as its function does.
        function: serves in place of the record's function.
        writes: which argument is the destination, "self" or "out".
        key, fast_path: an override's dispatch key, and the native call that it tries first.
    """

    def __init__(
        self,
        operator: Operator,
        entry: Entry,
        title: str,
        names: Sequence[str] = (),
        *,
        function: Function | None = None,
        writes: str | None = None,
        key: str = "",
        fast_path: Function | None = None,
    ) -> None:
        self.operator, self.title, self.names = operator, title, names
        self.function, self.writes = function or operator.function, writes
        self.is_override = entry in (Entry.KERNEL, Entry.AUTOGRAD)
        self.records = entry is not Entry.KERNEL
        self.declines = entry is not Entry.DIRECT
        self.is_cpu = key.endswith("CPU")
        # A kernel for one of PyTorch's derivative formulas shares only the record's name.
        is_spelling = function is None or not self.declines
        self.promotion = operator.promotion if is_spelling else None
        self.view = operator.view if is_spelling and self.declines else None
        self.advice = operator.advice if is_spelling and self.is_override else None
        self.recorded = operator.recorded if entry is Entry.AUTOGRAD else None
        # Below autograd, PyTorch's autocast has run already for all but our own spellings.
        has_run = entry is Entry.KERNEL and AUTOGRAD_KEYS[0] not in operator.keys
        self.autocast = None if has_run else operator.autocast
        self.fast_path = fast_path if self.is_cpu and (self.records or not self.autocast) else None

        rows = [*rows_of(operator.name), *rows_of(operator.family)] * is_spelling * self.declines
        rows = [row for row in rows if self.is_override or row.in_mode]
        self.stock_tests = [row.serves for row in rows if not row.gpu_only]
        self.forced_tests = [row.serves for row in rows if row.only_moves or row.in_mode]
        self.gpu_rows = [row for row in rows if row.gpu_only]
        if operator.left_to_stock and is_spelling and self.is_override:
            self.stock_tests.append(operator.left_to_stock)
            self.forced_tests.append(operator.left_to_stock)
        self.stock_first = operator.stock_first if is_spelling and self.declines else None

        self.variants: dict[str, Gate] = {}
        for running, variant in operator.in_formulas.items() if is_spelling else ():
            # The engine's own calls, which follow any formula, are ordinary ones but for the order.
            is_engines = running is formulas.ANY
            if self.is_override and not (is_engines and writes):
                gate = copy.copy(self)
                gate.function, gate.fast_path, gate.variants = variant, None, {}
                if not is_engines:
                    gate.stock_tests, gate.forced_tests, gate.gpu_rows = [], [], []
                self.variants |= dict.fromkeys(running, gate)

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.operator, self.function)  # type: ignore[arg-type]

    def enter(self, stock: Function, args: Arguments, options: Options) -> Any:
        """Run the call. `stock` takes the same arguments, and runs what we decline."""
        is_native_cpu = self.is_cpu and switches.are_short_paths_open
        if not is_native_cpu and self.is_override and thread.is_in_stock:
            return stock(*args, **options)
        if self.variants and (variant := self.variants.get(formulas.running())):
            return variant.enter(stock, args, options)
        if self.writes and views.COPIES:
            views.require_writable(args[0] if self.writes == "self" else options["out"])
        if self.advice:
            self.advice(*args, **options)
        if self.stock_first and self.stock_first(*args, **options):
            try:
                return self._leave(stock, args, options)
            except RuntimeError:
                pass
        if self.gpu_rows and not is_native_cpu and routes.needs_only_a_row(args, self.records):
            keywords = self._with_out(args, options)
            if row := routes.choose(self.gpu_rows, args, keywords):
                return routes.follow(row, stock, args, options, keywords)
            return self._classify(stock, args, options, [])
        if self.records or not is_native_cpu:
            return self._classify(stock, args, options, self.gpu_rows)
        if self.fast_path and (result := self.try_fast_path(args, options)) is not None:
            return result
        if self.stock_tests and self._passes(self.stock_tests, args, options):
            return self._leave(stock, args, options)
        return self._serve(stock, args, options, False, False, True, None)

    def try_fast_path(self, args: Arguments, options: Options) -> Any:
        """Return the fast path's result, or None. If it fails, the general road says why."""
        try:
            result = self.fast_path(*args, **options)  # type: ignore[misc]
        except RuntimeError:
            return None
        if self.view and self.view(*args, **options):
            views.remember(result, args[0])
        return result

    def _with_out(self, args: Arguments, options: Options) -> Options:
        """Return the keywords for a test of the table, which is always told the destination."""
        if self.writes == "out":
            return options
        return {**options, "out": args[0] if self.writes else None}

    def _passes(self, tests: list[Test], args: Arguments, options: Options) -> bool:
        """Return True if one of these tests from the table says that stock serves the call."""
        options = self._with_out(args, options)
        for test in tests:  # noqa: SIM110, since a generator costs as much as a test
            if test(*args, **options):
                return True
        return False

    def _leave(self, stock: Function, args: Arguments, options: Options) -> Any:
        """Run stock. Its view of one of our slices is a slice too."""
        result = stock(*args, **options)
        if self.view and views.is_copy(args[0]) and self.view(*args, **options):
            views.remember(result, args[0])
        return result

    def _classify(
        self, stock: Function, args: Arguments, options: Options, gpu_rows: list[Row]
    ) -> Any:
        """Find out what the dispatch key does not say: the device, and whether autograd records."""
        tensors = tensors_in((*args, *options.values()) if options else args)
        sparse, prepared = [], None
        for x in tensors:
            if not self.declines and isinstance(x, Operand):
                prepared = x
            elif x.layout in SPARSE:
                sparse.append(x)
        is_queued = bool(sparse) and is_gpu(sparse[0])
        if self.stock_tests:
            is_forced = is_queued and not may_use_stock()
            if self._passes(self.forced_tests if is_forced else self.stock_tests, args, options):
                return self._leave(stock, args, options)
        is_tracked = False
        if self.records:
            is_transformed = prepared is not None and state.is_transforming()
            if state.is_in_forward_mode() and not is_transformed and _has_tangent(tensors):
                if self.declines:
                    return stock(*args, **options)
                how = "takes tangents only from torch.func.jvp" * (prepared is not None)
                raise NotImplementedError(f"{self.title} {how or 'has no forward-mode derivative'}")
            is_tracked = is_transformed or any(map(state.is_tracked, tensors))
            if self.declines:
                is_ours = (sparse or self.operator.creates) and (self.function or is_tracked)
                if not is_ours or _is_foreign(tensors):
                    return stock(*args, **options)
        checks = is_queued and (not self.declines or checks_first(sparse[0]))
        if is_queued and gpu_rows:
            keywords = self._with_out(args, options)
            row = routes.choose(gpu_rows, args, keywords)
            if row and (not checks or self._are_canonical(sparse, args, options)):
                return routes.follow(row, stock, args, options, keywords)
        may_wait = checks or not is_queued
        return self._serve(stock, args, options, is_tracked, checks, may_wait, prepared)

    def _are_canonical(self, sparse: list[Tensor], args: Arguments, options: Options) -> bool:
        """Check the operands on a GPU, and return True if stock may trust their order and flags."""
        try:
            return all(map(routes.is_as_stock_assumes, sparse))
        except RuntimeError as error:
            self._name_the_fault(error, args, options)
            raise

    def _name_the_fault(self, error: Exception, args: Arguments, options: Options) -> None:
        if not isinstance(error, routes.DEVICE_ERRORS):
            named = (
                *zip(self.names or self.parameters.names, args, strict=False),
                *options.items(),
            )
            raise_if_invalid(self.title, named)

    def _serve(
        self,
        stock: Function,
        args: Arguments,
        options: Options,
        is_tracked: bool,
        checks: bool,
        may_wait: bool,
        prepared: Operand | None,
    ) -> Any:
        """Run our function, or stock if it declines.

        With `checks`, a GPU's operands are checked first, and with `may_wait`, after a failure.
        `prepared` is one of the prepared operands, if there are any.
        """
        try:
            if is_tracked and self.recorded:
                result = self.recorded(stock, *args, **options)
                if result is not None:
                    return result
            if not self.records:
                result = self._run(args, options, False, checks)
            else:
                is_bare = is_tracked or prepared is not None
                layers = _NOTHING if is_bare else state.without_autograd()
                with _NOTHING if saved_hooks() is None else shielded(), layers:
                    result = self._run(args, options, is_tracked, checks, prepared)
        except Unsupported:
            if not self.declines:
                raise
        except (RuntimeError, IndexError) as error:
            if may_wait:
                self._name_the_fault(error, args, options)
            raise
        else:
            if self.view and self.view(*args, **options):
                views.remember(result, args[0])
            return result
        return stock(*args, **options)

    def _operand(self, value: Any, is_tracked: bool, checks: bool, slot: int = -1) -> Any:
        """Return an argument with `Parts` in place of its sparse tensors."""
        if not isinstance(value, Tensor):
            if isinstance(value, (list, tuple)) and tensors_in(value):
                items = [self._operand(item, is_tracked, checks) for item in value]
                return tuple(items) if type(value) is tuple and not self.declines else items
            return value
        if not self.declines and isinstance(value, Operand):
            return value._parts()
        if value.layout not in SPARSE:
            return value
        parts = take_apart(value, checks)
        if checks:
            calls.inspect(parts.pattern)
        return self._tracked(value, parts, slot) if is_tracked else parts

    def _tracked(self, tensor: Tensor, parts: Parts, slot: int) -> Parts:
        """Return an operand's parts for a call that autograd records."""
        parts = savable(parts)
        if not tensor.requires_grad:
            parts.values = parts.values.detach()  # a sparse tensor's view cannot be conjugated
            return parts
        if self.operator.sorts and parts.layout is COO:
            parts = parts.canonical()
        if slot in self.operator.unsaved:
            parts.pattern = with_own_pattern(parts).pattern
        return link(tensor, parts)

    def _run(
        self,
        args: Arguments,
        options: Options,
        is_tracked: bool,
        checks: bool,
        prepared: Operand | None = None,
    ) -> Any:
        """Take the operands apart, and compute outside autocast."""
        out = None
        if self.writes:  # before any view of its arrays exists
            out = Destination(args[0] if self.writes == "self" else options["out"])
        operands = []
        for slot, x in enumerate(args):
            operands.append(self._operand(x, is_tracked, checks, slot))
        if options:
            options = {
                name: self._operand(x, is_tracked, checks)
                for name, x in options.items()
                if name != "out"
            }
        if not state.is_autocasting():
            return self._compute(operands, options, is_tracked, out, prepared)
        if self.autocast:
            span = slice(self.operator.masks, self.operator.factors_end)
            is_lowered = self.autocast(*operands, **options)
            operands[span], options = autocast(operands[span], options, is_lowered)
        with state.without_autocast():
            return self._compute(operands, options, is_tracked, out, prepared)

    def _compute(
        self,
        operands: Arguments,
        options: Options,
        is_tracked: bool,
        out: Destination | None,
        prepared: Operand | None,
    ) -> Any:
        """Call the function, and put its result into tensors or into the destination."""
        function: Any = self.function
        if self.promotion:
            options = {**options, "dtype": self.promotion(*operands, **options)}
        if out is None:
            result = function(*operands, **options)
            if is_tracked and any(result is x for x in operands if isinstance(x, Tensor)):
                return result
            return as_tensors(result, is_tracked, prepared)
        is_product, into = self.promotion is shared, self.operator.into
        if is_product:
            shared(operands[0], out.tensor)
        if not (into and into(out, *operands, **options)):
            result = function(*operands, **options)
            keeps_order = self.promotion is None  # sums and products are canonical
            out.store(result, operands, is_elementwise=not is_product, keeps_order=keeps_order)
        return out.tensor


def _is_foreign(tensors: list[Tensor]) -> bool:
    """Return True if a subclass, a tracer or a transform needs PyTorch's own formulas.

    Any other dispatch mode does not, so a checkpoint recomputes the same way in and out of one.
    """
    return state.is_symbolic() or any(map(state.dispatches_in_python, tensors))


def _has_tangent(tensors: list[Tensor]) -> bool:
    return any(
        not isinstance(x, Operand) and x.layout is torch.strided and state.has_tangent(x)
        for x in tensors
    )

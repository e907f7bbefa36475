"""The gate that every call passes once, on its way from a spelling to an operator's function.

It tries the fast path, leaves to stock what stock serves, decides whether autograd records, and
names a bad argument after a failure. Nothing below asks again. A small call costs less than this
Python does, so `Gate.__init__` decides whatever the record fixes.
"""

import copy
import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.saving import shielded
from .._layouts.diagnose import raise_if_invalid
from .._layouts.parts import SPARSE, Unsupported
from .._primitives.backends import checks_first, is_gpu, lacks_cpu_library, may_use_stock, switches
from .._stock import formulas
from .._stock.gpu.kernels import thread
from .._stock.table import Row, rows_of
from .._torch import state
from .._torch.autograd import saved_hooks
from .._torch.subclass import Operand
from . import routes, views
from .arguments import Arguments, Options, Parameters, tensors_in
from .computation import Computation
from .record import AUTOGRAD_KEYS, Function, Operator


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
        self.is_above_autograd = entry is not Entry.KERNEL
        self.has_stock = entry is not Entry.DIRECT
        self.is_cpu = key.endswith("CPU")
        # A kernel for one of PyTorch's derivative formulas shares only the record's name.
        is_spelling = function is None or not self.has_stock
        self.view = operator.view if is_spelling and self.has_stock else None
        self.advice = operator.advice if is_spelling and self.is_override else None
        self.recorded = operator.recorded if entry is Entry.AUTOGRAD else None
        # Below autograd, PyTorch's autocast has run already for all but our own spellings.
        autocasts = bool(operator.autocast) and (
            self.is_above_autograd or AUTOGRAD_KEYS[0] in operator.keys
        )
        self.run = Computation(operator, self.function, writes, is_spelling, autocasts).run
        is_usable = self.is_cpu and (self.is_above_autograd or not autocasts)
        self.fast_path = fast_path if is_usable else None

        rows = [*rows_of(operator.name), *rows_of(operator.family)]
        self._take_rows(rows if is_spelling and self.has_stock else [])

        # By the name of one of PyTorch's derivative formulas: the gate for the calls that it makes.
        self.variants: dict[str, Gate] = {}
        for running, variant in operator.in_formulas.items() if is_spelling else ():
            # The engine's own calls, which follow any formula, are ordinary ones but for the order.
            is_engines = running is formulas.ANY
            if self.is_override and not (is_engines and writes):
                gate = copy.copy(self)
                gate.function, gate.fast_path, gate.variants = variant, None, {}
                gate.run = Computation(operator, variant, writes, True, autocasts).run
                if not is_engines:
                    gate._take_rows([])
                self.variants |= dict.fromkeys(running, gate)

    def _take_rows(self, rows: list[Row]) -> None:
        """Keep those rows of the table of stock's calls that hold for this spelling."""
        rows = [row for row in rows if self.is_override or row.in_mode]
        self.rows = [row for row in rows if not row.gpu_only]
        self.rows_if_forced = [row for row in rows if row.only_moves or row.in_mode]
        self.gpu_rows = [row for row in rows if row.gpu_only]

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.operator, self.function)  # type: ignore[arg-type]

    def enter(self, stock: Function, args: Arguments, options: Options) -> Any:
        """Run the call. `stock` takes the same arguments, and runs what we decline."""
        is_native_cpu = self.is_cpu and switches.are_fast_paths_open
        if not is_native_cpu and self.is_override and thread.is_in_stock:
            return stock(*args, **options)
        if self.variants and (variant := self.variants.get(formulas.running())):
            return variant.enter(stock, args, options)
        if self.writes and views.COPIES:
            views.require_writable(args[0] if self.writes == "self" else options["out"])
        if self.advice:
            self.advice(*args, **options)
        if self.gpu_rows and not is_native_cpu:
            if not routes.needs_only_a_row(args, self.is_above_autograd):
                return self._classify(stock, args, options, self.gpu_rows)
            keywords = self._with_out(args, options)
            if row := routes.choose(self.gpu_rows, args, keywords):
                return routes.follow(row, stock, args, options, keywords)
        if self.is_above_autograd or not is_native_cpu:
            return self._classify(stock, args, options, [])
        if self.fast_path and (result := self.try_fast_path(args, options)) is not None:
            return result
        keywords = self._with_out(args, options) if self.rows else options
        for row in self.rows:
            if row.serves(*args, **keywords):
                return self._leave(stock, args, options) if self.view else stock(*args, **options)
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
        """Return the keywords for a row's test, which is always told the destination."""
        if self.writes == "out":
            return options
        return {**options, "out": args[0] if self.writes else None}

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
        sparse, prepared, is_learnable = [], None, False
        for x in tensors:
            is_learnable = is_learnable or x.requires_grad
            if not self.has_stock and type(x) is not Tensor and isinstance(x, Operand):
                prepared = x
            elif x.layout in SPARSE:
                sparse.append(x)
        is_queued = bool(sparse) and is_gpu(sparse[0])
        if self.rows:
            keywords = self._with_out(args, options)
            for row in self.rows_if_forced if is_queued and not may_use_stock() else self.rows:
                if row.serves(*args, **keywords):
                    return self._leave(stock, args, options)
        is_tracked = False
        if self.is_above_autograd:
            is_transformed = prepared is not None and state.is_transforming()
            if state.is_in_forward_mode() and not is_transformed and _has_tangent(tensors):
                if self.has_stock:
                    return stock(*args, **options)
                how = "takes tangents only from torch.func.jvp" * (prepared is not None)
                raise NotImplementedError(f"{self.title} {how or 'has no forward-mode derivative'}")
            is_tracked = is_transformed or (
                is_learnable and torch.is_grad_enabled() and not state.is_below_autograd()
            )
            if self.has_stock:
                is_ours = (sparse or self.operator.creates) and (self.function or is_tracked)
                if not is_ours or _is_foreign(tensors):
                    return stock(*args, **options)
        is_routed = is_queued or (bool(sparse) and lacks_cpu_library(sparse[0]))
        checks = is_routed and (not self.has_stock or checks_first(sparse[0]))
        if is_routed and gpu_rows:
            keywords = self._with_out(args, options)
            route = routes.choose(gpu_rows, args, keywords)
            if route and (not checks or self._are_canonical(sparse, args, options)):
                return routes.follow(route, stock, args, options, keywords)
        checks = checks and is_queued  # on the CPU, each primitive checks what it follows
        may_wait = checks or not is_queued
        return self._serve(stock, args, options, is_tracked, checks, may_wait, prepared)

    def _are_canonical(self, sparse: list[Tensor], args: Arguments, options: Options) -> bool:
        """Check the operands, and return True if stock may trust their order and flags."""
        try:
            return all(map(routes.is_as_stock_assumes, sparse))
        except Unsupported:  # a dtype that only stock takes: `_serve` hands it the call
            return False
        except RuntimeError as error:
            self._name_the_fault(error, args, options)
            raise

    def _name_the_fault(self, error: Exception, args: Arguments, options: Options) -> None:
        """Raise an error that names the argument and the position, if an index is invalid."""
        if not isinstance(error, routes.DEVICE_ERRORS):
            named = zip(self.names or self.parameters.names, args, strict=False)
            raise_if_invalid(self.title, (*named, *options.items()))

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

        With `may_wait`, the operands are checked after a failure, to name the fault. The other
        arguments are those of `Computation.run`.
        """
        try:
            if is_tracked and self.recorded:
                result = self.recorded(stock, *args, **options)
                if result is not None:
                    return result
            if not self.is_above_autograd:
                result = self.run(args, options, False, checks, None)
            elif saved_hooks() is None:
                result = self._above_autograd(args, options, is_tracked, checks, prepared)
            else:
                with shielded():
                    result = self._above_autograd(args, options, is_tracked, checks, prepared)
        except Unsupported:
            if not self.has_stock:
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

    def _above_autograd(
        self,
        args: Arguments,
        options: Options,
        is_tracked: bool,
        checks: bool,
        prepared: Operand | None,
    ) -> Any:
        """Run our function, and skip autograd's layers inside it if they have nothing to do."""
        if is_tracked or prepared is not None:
            return self.run(args, options, is_tracked, checks, prepared)
        with state.without_autograd():
            return self.run(args, options, False, checks, None)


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

"""The ATen overrides: made from the registry, and installed or removed as a whole."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._primitives.backends import switches
from .._stock import formulas
from .._torch.library import Library, Stock, in_place_operators, parameters
from .._torch.state import hide_from_compiler, is_ordinary, without_autograd
from . import views
from .gate import Entry, Gate
from .record import AUTOGRAD_KEYS, OPERATORS, SPARSE_KEYS, Function, Operator


class Override(NamedTuple):
    name: str  # with its namespace
    key: str
    kernel: Callable[[Stock], Function]  # makes ours from the one that it replaces


# Overrides of operators that take no sparse operand through the gate, such as collectives.
OTHERS: list[Override] = []


class Shim(NamedTuple):
    """Replaces a Python function that fails on sparse tensors before any kernel runs."""

    owner: Any  # a class or a dict
    name: Any
    function: Callable[[Function], Function]  # makes ours from the one that it replaces

    def get(self) -> Any:
        return (self.owner if isinstance(self.owner, dict) else vars(self.owner))[self.name]

    def set(self, function: Function) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = function
        else:
            setattr(self.owner, self.name, function)


SHIMS: list[Shim] = []

# These change a tensor's outline and not its elements, or are steps of our own writes.
_UNGUARDED = ("aten::_", "aten::resize", "aten::sparse_resize", "aten::copy_sparse")

_lock = threading.RLock()
_installed: list[Library] = []
_replaced: list[tuple[Shim, Function, Function]] = []  # each with stock's function and ours


def _kernel(gate: Gate, stock: Stock) -> Function:
    enter: views.Enter = gate.enter
    operator, boxed = gate.operator, stock.boxed
    if gate.function is operator.function and (operator.stock_first or operator.view):
        enter = views.sharing_with_stock(gate)
        enter = views.outside_inference_mode(enter) if operator.view else enter

    @hide_from_compiler
    def below_autograd(*args: Any, **options: Any) -> Any:
        return enter(stock, args, options)

    @hide_from_compiler
    def for_autograd(keys: Any, *args: Any, **options: Any) -> Any:
        return enter(functools.partial(boxed, keys), args, options)

    @hide_from_compiler
    def if_recorded(keys: Any, *args: Any, **options: Any) -> Any:
        if is_ordinary(keys, args):
            return boxed(keys, *args, **options)
        return enter(functools.partial(boxed, keys), args, options)

    if stock.key not in AUTOGRAD_KEYS:
        return below_autograd
    return for_autograd if gate.function else if_recorded


def _kernel_with_short_path(gate: Gate, short: Function, stock: Stock) -> Function:
    """A short path that fails leaves it to the gate to say why."""
    general, advice, variants = _kernel(gate, stock), gate.advice, gate.variants

    @hide_from_compiler
    def below_autograd(*args: Any, **options: Any) -> Any:
        if switches.are_short_paths_open and not (variants and formulas.running() in variants):
            try:
                if (result := short(*args, **options)) is not None:
                    if advice:
                        advice(*args, **options)
                    return result
            except RuntimeError:
                pass
        return general(*args, **options)

    @hide_from_compiler
    def for_autograd(keys: Any, *args: Any, **options: Any) -> Any:
        if switches.are_short_paths_open and is_ordinary(keys, args):
            try:
                with without_autograd():
                    if (result := short(*args, **options)) is not None:
                        return result
            except RuntimeError:
                pass
        return general(keys, *args, **options)

    return for_autograd if stock.key in AUTOGRAD_KEYS else below_autograd


def _override(operator: Operator, name: str, key: str, **how: Any) -> Override:
    entry = Entry.AUTOGRAD if key in AUTOGRAD_KEYS else Entry.KERNEL
    names = [parameter.name for parameter in parameters(f"aten::{name}")]
    gate = Gate(operator, entry, name.partition(".")[0].strip("_"), names, **how)
    # Autocast has not run yet where an operator that has autograd's keys skips them.
    has_short_path = (
        name in operator.short
        and key.endswith("CPU")
        and (entry is Entry.AUTOGRAD or not gate.autocast)
    )
    if has_short_path:
        kernel = functools.partial(_kernel_with_short_path, gate, operator.short[name])
    else:
        kernel = functools.partial(_kernel, gate)
    return Override(f"aten::{name}", key, kernel)


@functools.cache
def table() -> list[Override]:
    """Raises if this PyTorch lacks one of the operators."""
    found = list(OTHERS)
    for op in OPERATORS.values():
        for names, writes in ((op.aten, None), (op.in_place, "self"), (op.out, "out")):
            entries = [_override(op, n, key, writes=writes) for n in names for key in op.keys]
            found += [_guarded(entry, writes) for entry in entries]
        for name, function in op.gradient.items():
            found += [_override(op, name, key, function=function) for key in SPARSE_KEYS]
    taken = {(entry.name, entry.key) for entry in found}
    assert len(taken) == len(found), "two records override one kernel"
    for key in SPARSE_KEYS:
        names = [name for name in in_place_operators(key) if not name.startswith(_UNGUARDED)]
        stocks = [Override(x, key, lambda stock: stock) for x in names if (x, key) not in taken]
        found += [_guarded(entry, "self") for entry in stocks]
    return found


def _guarded(entry: Override, writes: str | None) -> Override:
    """Refuses a write to a slice ahead of the kernel, whichever path that would take."""
    position = int(entry.key in AUTOGRAD_KEYS)

    def make(stock: Stock) -> Function:
        kernel = entry.kernel(stock)

        @hide_from_compiler
        def guarded(*args: Any, **options: Any) -> Any:
            if views.COPIES:
                views.require_writable(args[position] if writes == "self" else options.get("out"))
            return kernel(*args, **options)

        return guarded

    return entry._replace(kernel=make) if writes else entry


def patch() -> None:
    """Installs the overrides for the whole process. Does nothing if they are installed.

    >>> torchsparsefix.patch()
    >>> torchsparsefix.is_patched()
    True
    """
    with _lock:
        if _installed:
            return
        kernels = [entry.kernel(Stock(entry.name, entry.key)) for entry in table()]
        libraries = {space: Library(space) for space in {x.name.split("::")[0] for x in table()}}
        _installed.extend(libraries.values())
        for (name, key, _), kernel in zip(table(), kernels, strict=True):
            library = libraries[name.split("::")[0]]
            library.register(name, key, kernel, with_keys=key in AUTOGRAD_KEYS)
        for shim in SHIMS:
            stock = shim.get()
            _replaced.append((shim, stock, ours := shim.function(stock)))
            shim.set(ours)


def unpatch() -> None:
    """Gives PyTorch its own kernels back. `torchsparsefix.ops` goes on working."""
    with _lock:
        while _installed:
            _installed.pop().close()
        while _replaced:
            shim, stock, ours = _replaced.pop()
            if shim.get() is ours:  # or else the program has put its own function there
                shim.set(stock)


def is_patched() -> bool:
    """Whether the overrides are installed."""
    return bool(_installed)


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """Stock PyTorch, in every thread, for the length of a block.

    >>> with torchsparsefix.unpatched():
    ...     torchsparsefix.is_patched()
    False
    """
    was_patched = is_patched()
    unpatch()
    try:
        yield
    finally:
        if was_patched:
            patch()
        else:
            unpatch()

"""The ATen overrides: made from the registry, and installed or removed as a whole."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._primitives.backends import switches
from .._torch.library import Library, Stock, parameters
from .._torch.state import hide_from_compiler, is_ordinary, without_autograd
from .gate import Entry, Gate
from .record import AUTOGRAD_KEYS, OPERATORS, SPARSE_KEYS, Function, Operator


class Override(NamedTuple):
    name: str  # with its namespace
    key: str
    kernel: Callable[[Stock], Function]  # makes ours from the one that it replaces


# Overrides of operators that take no sparse operand through the gate, such as collectives.
OTHERS: list[Override] = []

_lock = threading.RLock()
_installed: list[Library] = []


def _kernel(gate: Gate, stock: Stock) -> Function:
    enter, boxed = gate.enter, stock.boxed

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
    general, advice = _kernel(gate, stock), gate.advice

    @hide_from_compiler
    def below_autograd(*args: Any, **options: Any) -> Any:
        if switches.are_short_paths_open:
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
            found += [_override(op, n, key, writes=writes) for n in names for key in op.keys]
        for name, function in op.gradient.items():
            found += [_override(op, name, key, function=function) for key in SPARSE_KEYS]
    return found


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


def unpatch() -> None:
    """Gives PyTorch its own kernels back. `torchsparsefix.ops` goes on working."""
    with _lock:
        while _installed:
            _installed.pop().close()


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

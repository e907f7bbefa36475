"""The ATen overrides: made from the registry, and installed or removed as a whole."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._primitives.backends import switches
from .._stock import shims
from .._torch.library import Library, Stock, parameters, writing_operators
from .._torch.state import hide_from_compiler, is_ordinary, without_autograd
from .._torch.subclass import without_torch_function
from . import fallback, views
from .gate import Entry, Gate
from .record import AUTOGRAD_KEYS, OPERATORS, SPARSE_KEYS, Function, Operator


class Override(NamedTuple):
    name: str  # with its namespace
    key: str
    kernel: Callable[[Stock], Function]  # makes ours from the one that it replaces


# Overrides of operators that take no sparse operand through the gate, such as collectives.
OTHERS: list[Override] = []


# These change a tensor's outline and not its elements, or are steps of our own writes.
_UNGUARDED = ("aten::_", "aten::resize", "aten::sparse_resize", "aten::copy_sparse")

_lock = threading.RLock()
_installed: list[Library] = []


def _kernel(gate: Gate, stock: Stock) -> Function:
    """Make the function that the dispatcher calls in place of `stock`.

    A backward pass runs with ``__torch_function__`` on, which would turn our index arrays into
    the subclass of any operand. So each kernel switches it off, as a forward call does.
    """
    enter, fast_path = gate.enter, gate.fast_path
    boxed, kept = stock.boxed, stock.quickest()

    @hide_from_compiler
    def below_autograd(*args: Any, **options: Any) -> Any:
        with without_torch_function():
            return enter(kept, args, options)

    @hide_from_compiler
    def for_a_view(*args: Any, **options: Any) -> Any:
        if not torch.is_inference_mode_enabled() or args[0].is_inference():
            return below_autograd(*args, **options)
        # PyTorch cannot tie an inference tensor to a base that is none.
        with torch.inference_mode(False), torch.no_grad(), without_autograd():
            return below_autograd(*args, **options)

    @hide_from_compiler
    def for_autograd(keys: Any, *args: Any, **options: Any) -> Any:
        with without_torch_function():
            if (fast_path or not gate.function) and is_ordinary(keys, args):
                if not gate.function:
                    return boxed(keys, *args, **options)
                if switches.are_fast_paths_open:
                    with without_autograd():
                        if (result := gate.try_fast_path(args, options)) is not None:
                            return result
            return enter(functools.partial(boxed, keys), args, options)

    if stock.key in AUTOGRAD_KEYS:
        return for_autograd
    return for_a_view if gate.view else below_autograd


def _override(operator: Operator, name: str, key: str, **how: Any) -> Override:
    entry = Entry.AUTOGRAD if key in AUTOGRAD_KEYS else Entry.KERNEL
    names = [parameter.name for parameter in parameters(f"aten::{name}")]
    title, fast_path = name.partition(".")[0].strip("_"), operator.fast.get(name)
    gate = Gate(operator, entry, title, names, key=key, fast_path=fast_path, **how)
    return Override(f"aten::{name}", key, functools.partial(_kernel, gate))


def _guard(stock: Stock) -> Function:
    """Make a kernel that refuses a write to a slice, and leaves any other to stock."""
    is_in_place = stock.name.partition(".")[0].endswith("_")

    @hide_from_compiler
    def guarded(*args: Any, **options: Any) -> Any:
        if views.COPIES:
            views.require_writable(args[0] if is_in_place else options["out"])
        return stock(*args, **options)

    return guarded


@functools.cache
def table() -> list[Override]:
    """List every override. Raise if this PyTorch lacks one of the operators."""
    found = list(OTHERS)
    for op in OPERATORS.values():
        for names, writes in ((op.aten, None), (op.in_place, "self"), (op.out, "out")):
            found += [_override(op, n, key, writes=writes) for n in names for key in op.keys]
        for name, function in op.gradient.items():
            found += [_override(op, name, key, function=function) for key in SPARSE_KEYS]
    taken = {(entry.name, entry.key) for entry in found}
    assert len(taken) == len(found), "two records override one kernel"
    for key in SPARSE_KEYS:
        names = [name for name in writing_operators(key) if not name.startswith(_UNGUARDED)]
        found += [Override(name, key, _guard) for name in names if (name, key) not in taken]
    return found


def patch() -> None:
    """Replace PyTorch's sparse kernels with ours, for the whole process.

    ``import torchsparsefix`` does this already, unless ``TORCHSPARSEFIX_AUTOPATCH=0``. A second
    call does nothing.

    >>> torchsparsefix.patch()
    >>> torchsparsefix.is_patched()
    True
    """
    with _lock:
        if _installed:
            return
        kernels = [entry.kernel(fallback.kept(entry.name, entry.key)) for entry in table()]
        libraries = {space: Library(space) for space in {x.name.split("::")[0] for x in table()}}
        _installed.extend(libraries.values())
        for (name, key, _), kernel in zip(table(), kernels, strict=True):
            library = libraries[name.split("::")[0]]
            library.register(name, key, kernel, with_keys=key in AUTOGRAD_KEYS)
        _installed.extend(fallback.install(entry.name for entry in table()))
        shims.install()


def unpatch() -> None:
    """Give PyTorch its own kernels and Python functions back, for the whole process.

    `ops` and prepared matrices go on working. A second call does nothing.

    >>> torchsparsefix.unpatch()
    >>> torchsparsefix.is_patched()
    False
    >>> torchsparsefix.patch()
    """
    with _lock:
        while _installed:
            _installed.pop().close()
        shims.remove()


def is_patched() -> bool:
    """Return True if our kernels stand in for PyTorch's.

    >>> torchsparsefix.is_patched()
    True
    """
    return bool(_installed)


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """Run a block on unpatched PyTorch, and then restore the state from before it.

    The switch is for the whole process, so other threads are unpatched for that time too.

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

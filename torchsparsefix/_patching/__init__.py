"""Installs and removes the ATen overrides. The modules here adapt signatures to `ops`."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from .._distributed import all_reduce
from . import conversions, differentiable, elementwise, products, table, training  # noqa: F401

_lock = threading.RLock()
_installed: list[torch.library.Library] = []


def patch() -> None:
    """Installs the overrides for the whole process. Does nothing if they are installed.

    >>> torchsparsefix.patch()
    >>> torchsparsefix.is_patched()
    True
    """
    with _lock:
        if _installed:
            return
        table.keep_stock_kernels()
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when a kernel is replaced
            for entry in table.TABLE:
                for key in entry.keys:
                    table.install(library, entry, key)
            _installed.extend([library, *all_reduce.install()])


def unpatch() -> None:
    """Gives PyTorch its own kernels back. `torchsparsefix.ops` goes on working."""
    with _lock:
        while _installed:
            _installed.pop()._destroy()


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

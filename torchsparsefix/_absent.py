"""The switch on a PyTorch that cannot be patched, so that the program goes on with stock."""

import contextlib

unpatched = contextlib.contextmanager(lambda: (yield))


def is_patched() -> bool:
    return False


def unpatch() -> None:
    """There is nothing to remove."""

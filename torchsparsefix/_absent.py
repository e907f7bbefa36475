"""The switch on a PyTorch that cannot be patched, so that the program goes on with stock."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    yield


def is_patched() -> bool:
    return False


def unpatch() -> None:
    """There is nothing to remove."""

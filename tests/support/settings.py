"""The instruction sets and thread counts that the native kernels are tested under."""

import contextlib
import os
import unittest.mock
from collections.abc import Iterator

import torch

from torchsparsefix._primitives import backends


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def instruction_sets(device: str = "cpu") -> list[str]:
    """The CPU's instruction sets. Another device has one way to run, so it gets one name."""
    names = backends.available()[1:]
    return names if device == "cpu" else names[-1:]


def has_cpu_kernels(device: str) -> bool:
    """False where the CUDA kernels serve, which trust a flag and multiply repeats one by one."""
    return device == "cpu" and "TORCHSPARSEFIX_TEST_EMULATION" not in os.environ


def without_fast_paths():
    return unittest.mock.patch.object(backends.switches, "are_fast_paths_open", False)

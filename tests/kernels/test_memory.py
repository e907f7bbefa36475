"""Calls leave nothing behind, whether they return or raise, and need no clean memory."""

import contextlib
import ctypes
import gc

import pytest
import torch

from .samples import SAMPLES, assert_same, computed, entries, expected, numbers, pattern

CALLS = 2000


class HeapUse(ctypes.Structure):
    """glibc's ``struct mallinfo2``."""

    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def heap_bytes() -> int:
    gc.collect()
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("needs glibc's heap statistics")
    mallinfo.restype = HeapUse
    use = mallinfo()
    return use.field4 + use.field7  # mapped blocks, and blocks in the heap


def repeat(kernel, variants, count):
    for _ in range(count):
        for arguments in variants:
            with contextlib.suppress(RuntimeError):
                kernel(*arguments)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SAMPLES)
def test_nothing_leaks(name):
    kernel = getattr(torch.ops.sparsefix, name).default
    samples = [arguments for _, arguments in SAMPLES[name](torch.float32, False)]
    out_of_bounds = tuple(
        item - 5 if isinstance(item, torch.Tensor) else item for item in samples[0]
    )
    variants = [samples[0], samples[2], samples[-1], out_of_bounds]
    repeat(kernel, variants, 100)
    before = heap_bytes()
    repeat(kernel, variants, CALLS)
    assert heap_bytes() - before < 16 * CALLS  # the smallest block has 32 bytes


@pytest.fixture
def dirty_heap():
    """glibc fills every block that it hands out with a byte that is not zero."""
    mallopt, perturb = getattr(ctypes.CDLL(None), "mallopt", None), -6
    if mallopt is None or not mallopt(perturb, 0xAA):
        pytest.skip("needs glibc's M_PERTURB")
    yield
    mallopt(perturb, 0)


@pytest.mark.parametrize("count", [0, 3000])
def test_a_large_dense_form_is_zero_wherever_nothing_is_stored(count, dirty_heap):
    p = pattern("int64", (3001, 3003), count)  # large enough to take its zeros from the system
    arguments = (*p, numbers(torch.float32, entries(p)))
    assert_same(computed("_to_dense", arguments), expected("_to_dense", arguments), "36 MB")

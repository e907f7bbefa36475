"""How often each primitive waits for the device. The shim counts, so this runs only on it."""

import ctypes
import os

import pytest
import torch

from ..primitives.samples import SAMPLES, computed
from .emulation import LIBRARY_VARIABLE

# For canonical operands. Any beyond the first reads the size of a result.
WAITS = dict.fromkeys(SAMPLES, 1) | {"_merge": 2, "_spgemm": 3}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_primitive_waits_as_often_as_the_manual_says(name):
    count = ctypes.CDLL(os.environ[LIBRARY_VARIABLE]).shim_synchronisations
    count.restype = ctypes.c_int64
    _, arguments = next(iter(SAMPLES[name](torch.float32, False)))
    before = count()
    computed(name, arguments)
    assert count() - before == WAITS[name]

"""Where the CUDA kernels run in this process, and what a caller may know about their operands."""

import ctypes
import os
from pathlib import Path

import pytest
import torch

import torchsparsefix
from torchsparsefix._primitives import facts, reference
from torchsparsefix._primitives.schemas import SCHEMAS

from ..kernels.samples import mapped, pattern_slots
from .emulation import LIBRARY_VARIABLE

EMULATED = LIBRARY_VARIABLE in os.environ
CUDA_LIBRARY = next(Path(torchsparsefix.__file__).parent.glob("_cuda.*so"), None)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_shim = pytest.mark.skipif(not EMULATED, reason="runs on the host shim")

# The primitives that may need a size from the device.
WAITING = ("_check", "_sort", "_coalesce", "_merge", "_spgemm")
NEVER_WAITING = [name for name in SCHEMAS if name not in WAITING]


def library():
    return ctypes.CDLL(os.environ[LIBRARY_VARIABLE] if EMULATED else str(CUDA_LIBRARY))


def on(device, arguments):
    return mapped(lambda tensor: tensor.to(device, copy=True), arguments)


def patterns_among(arguments):
    """Each pattern, by the place of its pointers."""
    return {slot: arguments[slot : slot + 3] for slot in pattern_slots(arguments)}


def with_facts(name, arguments, known):
    """Adds what `_check` finds, or the flag on each canonical pattern, or nothing."""
    if known == "nothing" or "facts=" not in SCHEMAS[name]:
        return arguments
    found = [reference._check(*pattern) for pattern in patterns_among(arguments).values()]
    if known == "flags":
        found = [facts.FLAGGED * (bits == facts.CANONICAL) for bits in found]
    return (*arguments, *found)

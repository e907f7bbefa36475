"""Loads the native libraries, and says or chooses which kernels serve the primitives."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from . import reference
from .schemas import LIBRARY, SCHEMAS

_PACKAGE = Path(__file__).resolve().parent.parent

# In the order of `InstructionSet` in csrc/vector/simd.h.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")

_native_devices: set[str] = set()
_warned_devices: set[str] = set()
_forced_reference: list[torch.library.Library] = []


def _load(device: str) -> bool:
    path = next(_PACKAGE.glob(f"_{device}.*so"), None)
    if path is not None:
        torch.ops.load_library(str(path))
        _native_devices.add(device)
    return path is not None


def _without_facts(name: str) -> Callable[..., Any]:
    kernel = getattr(reference, name)
    return lambda *args: kernel(*args[: kernel.__code__.co_argcount])


def _fallback(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        device = next(arg for arg in args if isinstance(arg, torch.Tensor)).device.type
        if device not in _warned_devices:
            _warned_devices.add(device)
            warnings.warn(
                f"torchsparsefix has no native library for {device} tensors, so it uses its "
                "reference backend, which gives the same results but is slower.",
                stacklevel=2,
            )
        return kernel(*args)

    return run


def register() -> None:
    LIBRARY.define("_instruction_set(int limit) -> int")
    if not _load("cpu"):
        raise ImportError(
            f"torchsparsefix's native library is missing from {_PACKAGE}. Build it with "
            "`pip install --no-build-isolation .` or `make build` in the source folder."
        )
    if torch.version.cuda is not None:
        _load("cuda")
    for name in SCHEMAS:
        LIBRARY.impl(name, _fallback(_without_facts(name)), "CompositeExplicitAutograd")
    if choice := os.environ.get("TORCHSPARSEFIX_CPU_BACKEND"):
        select(choice)


def is_native(device: str) -> bool:
    return device in _native_devices


def current() -> str:
    """The backend that serves CPU tensors: an instruction set, or "reference"."""
    if _forced_reference:
        return "reference"
    return INSTRUCTION_SETS[torch.ops.sparsefix._instruction_set(-1)]


def available() -> list[str]:
    """The CPU backends that this processor can run, the fastest last."""
    before = torch.ops.sparsefix._instruction_set(-1)
    best = torch.ops.sparsefix._instruction_set(len(INSTRUCTION_SETS) - 1)
    torch.ops.sparsefix._instruction_set(before)
    return ["reference", *INSTRUCTION_SETS[: best + 1]]


def select(name: str) -> None:
    """Chooses the CPU backend for the whole process."""
    if name not in available():
        raise ValueError(f"the CPU backend must be one of {available()} here, not {name!r}")
    while _forced_reference:
        _forced_reference.pop()._destroy()
    if name != "reference":
        torch.ops.sparsefix._instruction_set(INSTRUCTION_SETS.index(name))
        return
    library = torch.library.Library("sparsefix", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is replaced
        for primitive in SCHEMAS:
            library.impl(primitive, _without_facts(primitive), "CPU")
    _forced_reference.append(library)


@contextlib.contextmanager
def using(name: str) -> Iterator[None]:
    before = current()
    select(name)
    try:
        yield
    finally:
        select(before)

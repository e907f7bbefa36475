"""Loads the native libraries, and chooses the backend that runs each call of a primitive.

The CPU always has native kernels. A GPU has three backends: our CUDA library, PyTorch's own
kernels (``vendor.py``), and the reference for what neither of those serves.
"""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._torch.library import Library, quickest
from .._torch.state import without_autograd
from . import reference, vendor
from .schemas import LIBRARY, SCHEMAS

_PACKAGE = Path(__file__).resolve().parent.parent

# In the order of `InstructionSet` in csrc/vector/simd.h.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
GPU_ROUTES = ("default", "ours", "stock")

# By primitive: a function that runs it on the right backend, outside autograd.
KERNELS: dict[str, Callable[..., Any]] = {}


class _Gpu:
    library: Any = None
    absence = "this PyTorch is not a CUDA build"  # why `library` is None
    faults: dict[int, str | None] = {}  # by device: why the library cannot serve it
    route = "default"
    is_emulated = False  # CPU tensors take the GPU's routes
    has_warned = False


class switches:
    # The short paths are native CPU code, so the reference and the GPU's routes go without them.
    are_short_paths_open = True


def _update_switches() -> None:
    switches.are_short_paths_open = not (_forced_reference or _Gpu.is_emulated)


_forced_reference: list[Library] = []
_instruction_set: Callable[[int], int]


def is_gpu(tensor: Tensor) -> bool:
    """Whether the work on `tensor` is queued, so that reading a result makes the host wait."""
    return tensor.is_cuda or _Gpu.is_emulated


def _warn_once(fault: str) -> None:
    if not _Gpu.has_warned:
        _Gpu.has_warned = True
        warnings.warn(
            f"torchsparsefix runs without its native kernels, because {fault}. Calls that PyTorch "
            "serves keep its kernels; the rest use a slower reference with the same results.",
            stacklevel=2,
        )


def gpu_fault(device: int) -> str | None:
    """Why our CUDA library cannot serve this device, or None if it can."""
    if device not in _Gpu.faults:
        fault = _Gpu.absence
        if _Gpu.library is not None:
            status = _Gpu.library.sparsefix_cuda_probe(max(device, 0))
            fault = status and f"its CUDA library has no kernel for this GPU (CUDA error {status})"
        _Gpu.faults[device] = fault or None
    return _Gpu.faults[device]


def _reference(name: str) -> Callable[..., Any]:
    kernel = getattr(reference, name)
    return lambda *args: kernel(*args[: kernel.__code__.co_argcount])  # less the facts


def _last_resort(name: str) -> Callable[..., Any]:
    kernel = _reference(name)

    def run(*args: Any) -> Any:
        tensor = next(arg for arg in args if isinstance(arg, Tensor))
        fault = is_gpu(tensor) and gpu_fault(tensor.get_device())
        _warn_once(fault or f"it has none for {tensor.device.type} tensors")
        return kernel(*args)

    return run


def _kernel(name: str) -> Callable[..., Any]:
    native, last_resort = quickest(f"sparsefix::{name}"), _last_resort(name)
    stock = vendor.KERNELS.get(name)
    slot = 2 if name.endswith("_add") else 1  # of an index array

    def run(*args: Any) -> Any:
        indices = args[slot]
        if not (indices.is_cuda or _Gpu.is_emulated) or type(indices) is not Tensor:
            return native(*args)
        fault = gpu_fault(indices.get_device())
        if stock and (fault or (name in vendor.PREFERRED and may_use_stock())):
            with without_autograd():
                result = stock(*args)
            if result is not None:
                return result
        if fault:
            return last_resort(*args)
        try:
            return native(*args)
        except RuntimeError as error:  # the stable ABI has only this one type
            if "out of memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(f"CUDA {error}") from None

    return run


def may_use_stock() -> bool:
    """Whether a GPU may take PyTorch's kernels, whose results need not repeat bit for bit."""
    return _Gpu.route != "ours" and not torch.are_deterministic_algorithms_enabled()


def prefers_stock(device: int, is_ours_first: bool) -> bool:
    """Whether a call on a GPU that stock serves should be left to it."""
    takes_ours = is_ours_first and _Gpu.route == "default" and gpu_fault(device) is None
    return may_use_stock() and not takes_ours


def cuda_absence() -> str | None:
    """Why our CUDA library is not loaded, or None if it is."""
    return _Gpu.absence if _Gpu.library is None else None


def _load_cuda() -> None:
    path = next(_PACKAGE.glob("_cuda.*so"), None)
    if os.environ.get("TORCHSPARSEFIX_CUDA") == "0":
        _Gpu.absence = "TORCHSPARSEFIX_CUDA is 0"
    elif path is None:
        _Gpu.absence = "it was installed without its CUDA library"
    else:
        try:
            _Gpu.library = ctypes.CDLL(str(path))
        except OSError as error:
            _Gpu.absence = f"its CUDA library does not load ({error})"


def register() -> None:
    global _instruction_set
    LIBRARY.define("_instruction_set(int limit) -> int")
    path = next(_PACKAGE.glob("_cpu.*so"), None)
    if path is None:
        raise ImportError(
            f"torchsparsefix's native library is missing from {_PACKAGE}. Build it with "
            "`pip install --no-build-isolation .` or `make build` in the source folder."
        )
    torch.ops.load_library(str(path))
    _instruction_set = quickest("sparsefix::_instruction_set")
    if torch.version.cuda is not None:
        _load_cuda()
    for name in SCHEMAS:
        LIBRARY.register(name, "CompositeExplicitAutograd", _last_resort(name))
        KERNELS[name] = _kernel(name)
    if choice := os.environ.get("TORCHSPARSEFIX_CPU_BACKEND"):
        select(choice)
    _set_gpu_route(os.environ.get("TORCHSPARSEFIX_GPU_ROUTE") or "default")


def is_native(device: str) -> bool:
    """Whether our library for "cpu" or "cuda" is loaded."""
    return device == "cpu" or (device == "cuda" and _Gpu.library is not None)


def current() -> str:
    """The backend that serves CPU tensors: an instruction set, or "reference"."""
    return "reference" if _forced_reference else INSTRUCTION_SETS[_instruction_set(-1)]


def available() -> list[str]:
    """The CPU backends that this processor can run, the fastest last."""
    before = _instruction_set(-1)
    best = _instruction_set(len(INSTRUCTION_SETS) - 1)
    _instruction_set(before)
    return ["reference", *INSTRUCTION_SETS[: best + 1]]


def select(name: str) -> None:
    """Chooses the CPU backend for the whole process."""
    if name not in available():
        raise ValueError(f"the CPU backend must be one of {available()} here, not {name!r}")
    while _forced_reference:
        _forced_reference.pop().close()
    if name == "reference":
        _forced_reference.append(Library("sparsefix"))
        for primitive in SCHEMAS:
            _forced_reference[0].register(primitive, "CPU", _reference(primitive))
    else:
        _instruction_set(INSTRUCTION_SETS.index(name))
    _update_switches()


@contextlib.contextmanager
def using(name: str) -> Iterator[None]:
    before = current()
    select(name)
    try:
        yield
    finally:
        select(before)


def _set_gpu_route(route: str) -> None:
    if route not in GPU_ROUTES:
        raise ValueError(f"the GPU route must be one of {GPU_ROUTES}, not {route!r}")
    _Gpu.route = route


@contextlib.contextmanager
def gpu_route(route: str) -> Iterator[None]:
    """For a block, GPU calls take our kernels ("ours"), or stock's wherever it is right."""
    before = _Gpu.route
    _set_gpu_route(route)
    try:
        yield
    finally:
        _Gpu.route = before


@contextlib.contextmanager
def emulated_gpu(fault: str | None) -> Iterator[None]:
    """Sends CPU tensors along the GPU's routes, with our library or, given a `fault`, without."""
    before = _Gpu.is_emulated, _Gpu.faults, _Gpu.has_warned
    _Gpu.is_emulated, _Gpu.faults, _Gpu.has_warned = True, _Gpu.faults | {-1: fault}, False
    _update_switches()
    try:
        yield
    finally:
        _Gpu.is_emulated, _Gpu.faults, _Gpu.has_warned = before
        _update_switches()

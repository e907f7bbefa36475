"""Load the native libraries, and choose the backend that runs each call of a primitive.

The CPU has native kernels. A GPU has three backends, in this order: PyTorch's own kernels
(``vendor.py``), our CUDA library, and the reference for what neither of those serves. Where no
library could be built, the CPU borrows a GPU's routes to PyTorch's kernels, but is no GPU: it still
checks every index and flag, and sums as accurately.
"""

import contextlib
import ctypes
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._torch.library import Library, Stock, quickest
from .._torch.schemas import signature
from .._torch.state import is_in_forward_mode, is_tracing, is_transforming, without_autograd
from . import forks, reference, vendor
from .facts import CANONICAL, UNIQUE
from .schemas import LIBRARY, SCHEMAS
from .vendor import emulation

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
    routers: Library  # kept for its registrations
    has_warned = False


class switches:
    # The fast paths are native CPU code, so the reference and the GPU's routes go without them.
    are_fast_paths_open = True


def _update_switches() -> None:
    switches.are_fast_paths_open = not (_forced_reference or emulation.is_on or _cpu_absence)


_forced_reference: list[Library] = []
_instruction_set: Callable[[int], int]
_cpu_absence: str | None = None
_checks_invariants = torch.sparse.check_sparse_tensor_invariants.is_enabled


def is_gpu(tensor: Tensor) -> bool:
    """Return True if work on `tensor` is queued, so that reading a result makes the host wait."""
    return tensor.is_cuda or emulation.is_on


def _warn_once(fault: str) -> None:
    if not _Gpu.has_warned:
        _Gpu.has_warned = True
        warnings.warn(
            f"torchsparsefix runs without its native kernels, because {fault}. Calls that PyTorch "
            "serves keep its kernels; the rest use a slower reference with the same results.",
            stacklevel=2,
        )


def gpu_fault(device: int) -> str | None:
    """Return why our CUDA library cannot serve this device, or None if it can."""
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
        fault = has_gpu_routes(tensor) and gpu_fault(tensor.get_device())
        _warn_once(fault or f"it has none for {tensor.device.type} tensors")
        return kernel(*args)

    return run


def _routed(name: str, native: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs a primitive on a GPU, with the first backend that serves it."""
    stock, last_resort = vendor.KERNELS.get(name), _last_resort(name)
    slot, is_write = _index_slot(name), name.endswith("_add")

    def run(*args: Any) -> Any:
        fault = gpu_fault(args[slot].get_device())
        if stock and (fault or may_use_stock()):
            with without_autograd():
                result = stock(*args)
            if result is not None:
                return None if is_write else result
        if fault:
            return last_resort(*args)
        try:
            return native(*args)
        except RuntimeError as error:  # the stable ABI has only this one type
            if "out of memory" not in str(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise torch.OutOfMemoryError(f"CUDA {error}") from None

    return run


def _index_slot(name: str) -> int:
    return 2 if name.endswith("_add") else 1


def _checked(name: str, routed: Callable[..., Any]) -> Callable[..., Any]:
    """Return `routed` behind a check of its patterns, which PyTorch's CPU kernels would trust.

    A primitive ends with the facts of each of its patterns, and gets those that were found.
    """
    names = signature(f"sparsefix::{name}").parameters
    slots = [
        (names.index(x.replace("facts", "pointers")), at)
        for at, x in enumerate(names)
        if x.endswith("facts")
    ]

    def run(*given: Any) -> Any:
        args = [*given, *[0] * (len(names) - len(given))]
        for start, at in slots:
            if args[at] & CANONICAL != CANONICAL:
                args[at] = vendor.KERNELS["_check"](*args[start : start + 3]) | args[at] & UNIQUE
        return routed(*args)

    return run if slots and name in vendor.KERNELS else routed


def _kernel(name: str) -> Callable[..., Any]:
    """Return the eager entry to a primitive, which spares a GPU the dispatcher where it can."""
    operator, slot = quickest(f"sparsefix::{name}"), _index_slot(name)
    routed = _routed(name, operator)
    checked = None if _cpu_absence is None else _checked(name, routed)

    def run(*args: Any) -> Any:
        indices = args[slot]
        if checked and indices.is_cpu and type(indices) is Tensor:
            return checked(*args)
        if (indices.is_cuda or emulation.is_on) and type(indices) is Tensor:
            return routed(*args)
        return operator(*args)

    return run


def _route_operators(key: str) -> Library:
    """Send the primitives' operators, which a compiled graph calls, along the GPU's routes."""
    library = Library("sparsefix")
    for name in SCHEMAS:
        kept = Stock(f"sparsefix::{name}", key)
        library.register(name, key, _routed(name, functools.partial(kept.boxed, kept.keys)))
    return library


def has_block_product(values: Tensor, dense: Tensor) -> bool:
    """Return True if a GPU should multiply these blocks by `vendor.block_product`."""
    if not (is_gpu(values) and may_use_stock()):
        return False
    is_followed = is_transforming() or is_in_forward_mode() or is_tracing()
    if is_followed or torch.compiler.is_dynamo_compiling():
        return False
    return vendor.has_block_kernel(values, dense) and (values.is_cuda or not values.is_complex())


def may_use_stock() -> bool:
    """Return True if a GPU may take PyTorch's kernels, whose sums need not repeat bit for bit."""
    return _Gpu.route != "ours" and not torch.are_deterministic_algorithms_enabled()


def is_route_forced() -> bool:
    """Return True if the user has forced our kernels on GPUs."""
    return _Gpu.route == "ours"


def cuda_absence() -> str | None:
    """Return why our CUDA library is not loaded, or None if it is."""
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


def _go_without_libraries() -> None:
    """Serve an installation that had no compiler: the CPU takes a library-less GPU's routes."""
    global _cpu_absence
    excuse = _PACKAGE / "_cpu_missing.txt"  # from setup.py
    if not excuse.is_file():
        raise ImportError(
            f"torchsparsefix's native library is missing from {_PACKAGE}. Build it with "
            "`pip install --no-build-isolation .` or `make build` in the source folder."
        )
    _cpu_absence = _Gpu.absence = excuse.read_text(encoding="utf-8")
    forks.release_threads_before_forks()
    _update_switches()


def cpu_absence() -> str | None:
    """Return why our CPU library is not loaded, or None if it is."""
    return _cpu_absence


def lacks_cpu_library(tensor: Tensor) -> bool:
    """Return True for a CPU tensor that takes the GPU's routes for want of our library."""
    return _cpu_absence is not None and tensor.is_cpu


def has_gpu_routes(tensor: Tensor) -> bool:
    """Return True if calls on `tensor` prefer PyTorch's kernels, as those on a GPU do."""
    return is_gpu(tensor) or lacks_cpu_library(tensor)


def checks_first(tensor: Tensor) -> bool:
    """Return True if a call on the GPU's routes checks the indices first, even if it must wait."""
    return _checks_invariants() or lacks_cpu_library(tensor)


def register() -> None:
    global _instruction_set
    LIBRARY.define("_instruction_set(int limit) -> int")
    path = next(_PACKAGE.glob("_cpu.*so"), None)
    if path is None:
        _go_without_libraries()
    else:
        torch.ops.load_library(str(path))
        _instruction_set = quickest("sparsefix::_instruction_set")
        if torch.version.cuda is not None:
            _load_cuda()
    for name in SCHEMAS:
        LIBRARY.register(name, "CompositeExplicitAutograd", _last_resort(name))
        KERNELS[name] = _kernel(name)
    if torch.version.cuda or torch.version.hip:
        _Gpu.routers = _route_operators("CUDA")
    if choice := os.environ.get("TORCHSPARSEFIX_CPU_BACKEND"):
        select(choice)
    # The table describes cuSPARSE. On a CPU only MKL has the same products.
    lacks_products = _cpu_absence and not torch.backends.mkl.is_available()
    default = "ours" if lacks_products else "default"
    _set_gpu_route(os.environ.get("TORCHSPARSEFIX_GPU_ROUTE") or default)


def is_native(device: str) -> bool:
    """Return True if our library for "cpu" or "cuda" is loaded."""
    return not _cpu_absence if device == "cpu" else device == "cuda" and _Gpu.library is not None


def current() -> str:
    """Return the backend that serves CPU tensors: an instruction set, or "reference"."""
    is_reference = _forced_reference or _cpu_absence
    return "reference" if is_reference else INSTRUCTION_SETS[_instruction_set(-1)]


def available() -> list[str]:
    """Return the CPU backends that this processor can run, the fastest last."""
    if _cpu_absence:
        return ["reference"]
    before = _instruction_set(-1)
    best = _instruction_set(len(INSTRUCTION_SETS) - 1)
    _instruction_set(before)
    return ["reference", *INSTRUCTION_SETS[: best + 1]]


def select(name: str) -> None:
    """Choose the CPU backend for the whole process."""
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
    """Make GPU calls in a block take our kernels ("ours"), or stock's wherever it is right."""
    before = _Gpu.route
    _set_gpu_route(route)
    try:
        yield
    finally:
        _Gpu.route = before


@contextlib.contextmanager
def emulated_gpu(fault: str | None) -> Iterator[None]:
    """Send CPU tensors along the GPU's routes, with our library or, given a `fault`, without."""
    before = emulation.is_on, _Gpu.faults, _Gpu.has_warned
    emulation.is_on, _Gpu.faults, _Gpu.has_warned = True, _Gpu.faults | {-1: fault}, False
    _update_switches()
    routers = _route_operators("CPU")
    try:
        yield
    finally:
        routers.close()
        emulation.is_on, _Gpu.faults, _Gpu.has_warned = before
        _update_switches()

"""Call stock's kernels, without passing the gate again on the way down.

Stock's sparse operators call each other: `mm` calls `addmm`, which calls `addmm.out`. Each step
enters one of our overrides, and so Python, which takes longer than many GPU kernels. A row of the
table can therefore name the kernel in which that chain ends.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._layouts.parts import COO
from ..._torch.library import Stock


class _Thread(threading.local):
    is_in_stock = False  # while it is set, the overrides pass every call straight on


thread = _Thread()


def run_stock(kernel: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Run one of stock's kernels, and stock's kernels for the calls that it makes."""
    try:
        thread.is_in_stock = True
        return kernel(*args, **options)
    finally:
        thread.is_in_stock = False


def stock_kernel(name: str) -> Callable[..., Tensor]:
    """Keep an operator's sparse kernels from before the patch, and return a function to call them.

    That function's first argument is the sparse operand, which picks the kernel. The operator's
    arguments follow it. None of them may be tracked by autograd.
    """
    kernels = {
        (key == "Sparse", device == "CUDA"): Stock(f"aten::{name}", key + device)
        for key in ("Sparse", "SparseCsr")
        for device in ("CPU", "CUDA")
    }

    def call(sparse: Tensor, *args: Any, **options: Any) -> Tensor:
        kernel = kernels[sparse.layout is COO, sparse.is_cuda]
        try:  # as in `run_stock`, which would add a microsecond
            thread.is_in_stock = True
            return kernel.boxed(kernel.keys, *args, **options)  # type: ignore[no-any-return]
        finally:
            thread.is_in_stock = False

    return call

"""PyTorch's own CSR product, which is cuSPARSE on CUDA, for the calls that it gets right.

It serves them until a measurement on a GPU shows our kernel at least as fast.
"""

from typing import Any

import torch
from torch import Tensor

from . import calls
from .calls import Pattern
from .recording import is_tracked

_KEYS = {"cpu": torch._C.DispatchKey.SparseCsrCPU, "cuda": torch._C.DispatchKey.SparseCsrCUDA}

# Taken at import, before PyTorch is patched.
_KERNELS: dict[str, Any] = {
    device: torch.library.get_kernel("aten::addmm.out", key)
    for device, key in _KEYS.items()
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::addmm.out", key)
}


def serves(pattern: Pattern, values: Tensor, dense: Tensor) -> bool:
    """Raises if the pattern is invalid. cuSPARSE's results do not repeat bit for bit."""
    return (
        dense.dtype in (torch.float32, torch.float64)
        and not torch.are_deterministic_algorithms_enabled()
        and not (is_tracked(values) or is_tracked(dense))
        and torch.version.hip is None
        and values.numel() > 0
        and dense.numel() > 0
        and dense.device.type in _KERNELS
        and bool(calls.check(*pattern))
    )


def spmm(pattern: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    pointers, indices, shape = pattern
    assert pointers is not None
    arrays = pointers.contiguous(), indices.contiguous(), values.resolve_neg().contiguous()
    matrix = torch.sparse_csr_tensor(*arrays, shape, device=dense.device, check_invariants=False)
    out = dense.new_zeros(shape[0], dense.shape[1])
    keys = torch._C.DispatchKeySet(_KEYS[dense.device.type])
    dense = dense.resolve_neg().contiguous()
    _KERNELS[dense.device.type].call_boxed(keys, out, matrix, dense, beta=0, alpha=1, out=out)
    return out

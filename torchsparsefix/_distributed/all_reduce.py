"""Overrides that give ``torch.distributed.all_reduce`` of COO tensors its missing dtypes.

Gloo adds with the overridden ``add_``, which is enough for most. But it cannot send int16, and it
is handed a complex tensor's real view, whose arrays it replaces without the tensor noticing.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet


def _with_values(tensor: Tensor, values: Tensor) -> Tensor:
    shape = (*tensor.shape[: tensor.sparse_dim()], *values.shape[1:])
    return torch.sparse_coo_tensor(
        tensor._indices(), values, shape, is_coalesced=tensor.is_coalesced(), check_invariants=False
    )


def _view_as_real(stock: Any, keys: DispatchKeySet, tensor: Tensor) -> Tensor:
    if stock is None:
        view = _with_values(tensor, torch.view_as_real(tensor._values()))
    else:
        view = stock.call_boxed(keys, tensor)
    vars(view)["_viewed"] = tensor  # `_base` is not recorded for inference tensors
    return view


def _start(tensors: list[Tensor], *args: Any) -> Any:
    """The dense key's kernel only hands the tensors to the backend, which takes sparse ones too.

    Calling the kept stock kernel would hold the GIL while waiting for gloo's queue, whose threads
    wait for the GIL to free tensors. `redispatch` releases it.
    """
    key = DispatchKey.CUDA if tensors[0].is_cuda else DispatchKey.CPU
    return torch.ops.c10d.allreduce_.default.redispatch(DispatchKeySet(key), tensors, *args)


def _all_reduce(tensors: list[Tensor], *args: Any) -> Any:
    if not any(tensor.dtype is torch.int16 or hasattr(tensor, "_viewed") for tensor in tensors):
        return _start(tensors, *args)
    sent = [tensor.int() if tensor.dtype is torch.int16 else tensor for tensor in tensors]
    _, work = _start(sent, *args)
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    with torch.no_grad():
        for tensor, total in zip(tensors, sent, strict=True):
            if total is not tensor:
                total.data = tensor.copy_(total.short())  # the work's future holds `total`
            elif (viewed := getattr(tensor, "_viewed", None)) is not None:
                viewed.copy_(_with_values(total, torch.view_as_complex(total._values())))
    return tensors, work


def install() -> list[torch.library.Library]:
    """The libraries that hold the overrides. Destroying them restores the stock kernels."""
    if not torch.distributed.is_available():
        return []
    aten, c10d = (torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d"))
    for key in ("SparseCPU", "SparseCUDA"):
        exists = torch._C._dispatch_has_kernel_for_dispatch_key("aten::view_as_real", key)
        stock = torch.library.get_kernel("aten::view_as_real", key) if exists else None
        aten.impl("view_as_real", functools.partial(_view_as_real, stock), key, with_keyset=True)
        c10d.impl("allreduce_", _all_reduce, key)
    return [aten, c10d]

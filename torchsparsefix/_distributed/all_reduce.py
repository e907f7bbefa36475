"""Overrides that give ``torch.distributed.all_reduce`` of COO tensors its missing dtypes.

Gloo adds with the overridden ``add_``, which is enough for most. But it cannot send int16, and it
is handed a complex tensor's real view, whose arrays it replaces without the tensor noticing.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._dispatch.overrides import OTHERS, Override
from .._torch.arrays import coo_indices, coo_values, new_coo
from .._torch.library import Stock


def _with_values(tensor: Tensor, values: Tensor) -> Tensor:
    shape = (*tensor.shape[: tensor.sparse_dim()], *values.shape[1:])
    return new_coo(coo_indices(tensor), values, shape, tensor.is_coalesced())


def _view_as_real(stock: Stock, tensor: Tensor) -> Tensor:
    if stock.exists:
        view = stock(tensor)
    else:
        view = _with_values(tensor, torch.view_as_real(coo_values(tensor)))
    vars(view)["_viewed"] = tensor  # its base is not recorded for inference tensors
    return view


def _all_reduce(start: Any, tensors: list[Tensor], *args: Any) -> Any:
    if not any(tensor.dtype is torch.int16 or hasattr(tensor, "_viewed") for tensor in tensors):
        return start(tensors, *args)
    sent = [tensor.int() if tensor.dtype is torch.int16 else tensor for tensor in tensors]
    _, work = start(sent, *args)
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    with torch.no_grad():
        for tensor, total in zip(tensors, sent, strict=True):
            if total is not tensor:
                total.data = tensor.copy_(total.short())  # the work's future holds `total`
            elif (viewed := getattr(tensor, "_viewed", None)) is not None:
                viewed.copy_(_with_values(total, torch.view_as_complex(coo_values(total))))
    return tensors, work


def _reducer(stock: Stock) -> Any:
    """Stock's kernel for COO is the dense one, which only hands the tensors to the backend.

    It must not hold the GIL while it waits for gloo's queue, whose threads wait for the GIL.
    """
    return functools.partial(_all_reduce, Stock(stock.name, "CPU").without_gil)


# A GPU keeps stock's kernel, which is not the dense one there.
if torch.distributed.is_available():
    OTHERS.append(Override("c10d::allreduce_", "SparseCPU", _reducer))
    OTHERS.append(
        Override(
            "aten::view_as_real", "SparseCPU", lambda stock: functools.partial(_view_as_real, stock)
        )
    )

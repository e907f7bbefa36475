"""The dense tensor that sparse parts stand for."""

import contextlib
import math
import os

import torch
from torch import Tensor

from .._primitives import calls
from .._torch.arrays import unmarked_view
from .convert import convert
from .elements import elements
from .parts import BY_COLUMNS, COO, CSR, TRANSPOSED, Parts, Shape


def densify(parts: Parts) -> Tensor:
    """Return the dense form, with duplicates summed."""
    if parts.layout in BY_COLUMNS:
        by_rows = parts.format._replace(layout=TRANSPOSED[parts.layout], index_dtype=torch.int64)
        parts = elements(parts) if parts.batch else convert(parts, by_rows)
    dense = calls.to_dense(parts.pattern, parts.values)
    if parts.layout not in (COO, CSR):
        dense = dense.transpose(1, 2).contiguous()  # each block's rows join the matrix's rows
    return dense if dense.shape == parts.shape else unmarked_view(dense, parts.shape)


def require_room_for_gradient(shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
    """Refuse a dense tensor that PyTorch's formula asks for and that memory cannot hold.

    One that fits is formed as in stock, however large it is.
    """
    size = math.prod(shape) * dtype.itemsize
    if size <= 2**30 or device.type != "cpu":
        return
    with contextlib.suppress(RuntimeError):
        # Unix may promise more memory than it has. Windows, which lacks `sysconf`, does not.
        sysconf = getattr(os, "sysconf", None)
        if not sysconf or size < sysconf("SC_PHYS_PAGES") * sysconf("SC_PAGE_SIZE"):
            torch.empty(size, dtype=torch.uint8, device=device)  # its pages are never touched
            return
    raise NotImplementedError(
        f"PyTorch's derivative formula needs a dense {tuple(shape)} tensor of {size / 2**30:.1f} "
        "GiB here. Run the forward pass in `with torchsparsefix.sparse_mode():`, whose gradients "
        "are sparse."
    )

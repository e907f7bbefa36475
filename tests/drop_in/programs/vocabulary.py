"""What a program's lines may name. A printed program carries the definitions that it uses."""

import copy  # noqa: F401

import numpy as np  # noqa: F401
import torch
import torch.nn.functional as F  # noqa: F401
from torch.utils.checkpoint import checkpoint  # noqa: F401
from torch.utils.flop_counter import FlopCounterMode  # noqa: F401

IMPORTS = {
    "copy": "import copy",
    "contextlib": "import contextlib",
    "io": "import io",
    "np": "import numpy as np",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "checkpoint": "from torch.utils.checkpoint import checkpoint",
    "FlopCounterMode": "from torch.utils.flop_counter import FlopCounterMode",
}


def masked(dense):
    """The twin of a sparse operand whose gradient is defined at its stored entries alone."""
    if not (dense.requires_grad and torch.is_grad_enabled()):
        return dense
    stored, view = dense != 0, dense.view_as(dense)
    view.register_hook(lambda grad: None if grad is None else grad * stored)
    return view


def weighted(dense):
    """A real loss in which each element has a weight of its own."""
    weights = (torch.arange(dense.numel()) % 17 + 1).reshape(dense.shape) / 8
    return torch.real((dense * weights).sum())


def values(a):
    return a._values() if a.is_sparse else a.values()


def like(a, new_values):
    """Other values on the index tensors of `a`."""
    if a.is_sparse:
        return torch.sparse_coo_tensor(
            a._indices(), new_values, a.shape, is_coalesced=a.is_coalesced()
        )
    if a.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = a.crow_indices(), a.col_indices()
    else:
        indices = a.ccol_indices(), a.row_indices()
    return torch.sparse_compressed_tensor(*indices, new_values, a.shape, layout=a.layout)


def empty(a):
    """A matrix with no entries, in the layout of `a`."""
    blocks = (2, 2) if a.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    return torch.zeros(a.shape, dtype=a.dtype).to_sparse(layout=a.layout, blocksize=blocks)


def unique(a):
    return a.coalesce() if a.is_sparse else a


def counter(t):
    """How often a hook on `t` has been given a gradient."""
    count = torch.zeros(())

    def hook(grad):
        count.add_(grad is not None)

    t.register_hook(hook)
    return count


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad

"""Whole calls as users make them, and how often one makes the host wait for the device."""

import ctypes
import os

import torch
import torch.nn.functional as F

from torchsparsefix import ops, sparse_mode

from .emulation import LIBRARY_VARIABLE

SIDE = 200
COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc

# The dense calls that read from a GPU.
_READS = {"_local_scalar_dense", "nonzero", "equal", "_unique2", "unique_consecutive", "bincount"}


def waits(call, device):
    """Counted on the shim. A GPU can only tell whether there was any, by staying busy meanwhile."""
    call()
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        busy = torch.cuda.Event()
        busy.record()
        call()
        return int(busy.query())
    count = ctypes.CDLL(os.environ[LIBRARY_VARIABLE]).shim_synchronisations
    count.restype = ctypes.c_int64
    before = count()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    reads = sum(event.name.removeprefix("aten::") in _READS for event in profile.events())
    return count() - before + reads


class Operands:
    """Each sparse operand is made from a dense one, so `sparse=False` gives the dense twins."""

    def __init__(self, device, dtype=torch.float32, sparse=True):
        generator = torch.Generator().manual_seed(0)

        def draw(*shape, share=1.0):
            kept = torch.rand(shape, generator=generator) < share
            return (torch.randint(1, 3, shape, generator=generator) * kept).to(device, dtype)

        def stored(dense, layout):
            return dense.to_sparse(layout=layout) if sparse else dense

        def gradient():
            ids, rows = torch.randint(SIDE, (1, 30), generator=generator).to(device), draw(30, 4)
            found = torch.sparse_coo_tensor(ids, rows, (SIDE, 4))
            return found if sparse else found.to_dense()

        self.mask, other = draw(SIDE, SIDE, share=0.02), draw(SIDE, SIDE, share=0.02)
        self.coo, self.csr, self.csc = (stored(self.mask, layout) for layout in (COO, CSR, CSC))
        self.other_coo, self.other_csr = stored(other, COO), stored(other, CSR)
        self.x, self.v, self.square = draw(SIDE, 4), draw(SIDE), draw(SIDE, SIDE)
        self.rows, self.more_rows = gradient(), gradient()


def _mm(a, x):
    return a @ x if a.layout is torch.strided else torch.sparse.mm(a, x)


def _features_gradient(product, a, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(product(a, x), x, x.detach())[0]


def _weights_gradient(product, a, o):
    a = a.detach().requires_grad_()
    (grad,) = torch.autograd.grad(product(a, o.x), a, o.x)
    return grad * o.mask.bool() if grad.layout is torch.strided else grad


def _coalesced(a):
    return a if a.layout is torch.strided else a.coalesce()


def _converted(a, layout):
    return a if a.layout is torch.strided else a.to_sparse(layout=layout)


# Stock's CUDA kernels do these without waiting.
NEVER_WAIT = {
    "csr @ dense": lambda o: o.csr @ o.x,
    "coo @ dense": lambda o: o.coo @ o.x,
    "csr @ vector": lambda o: o.csr @ o.v,
    "coo @ vector": lambda o: o.coo @ o.v,
    "addmm": lambda o: torch.addmm(o.x, o.csr, o.x, beta=2),
    "addmm_": lambda o: o.x.clone().addmm_(o.coo, o.x),
    "sparse.mm": lambda o: _mm(o.csr, o.x),
    "accumulate": lambda o: o.rows.clone().add_(o.more_rows),
    "dense += rows": lambda o: o.x.clone().add_(o.rows, alpha=2),
    "dense + coo": lambda o: o.square + o.coo,
    "rows * number": lambda o: o.rows * 2,
    "csr * number": lambda o: o.csr * 2,
    "csr *= number": lambda o: o.csr.clone().mul_(2),
    "coo *= number": lambda o: o.coo.clone().mul_(2),
    "coo * dense": lambda o: o.coo * o.square,
    "coo * row": lambda o: o.coo * o.v,
    "rows.to_dense()": lambda o: o.rows.to_dense(),
    "coo.to_dense()": lambda o: o.coo.to_dense(),
    "flagged coalesce": lambda o: _coalesced(o.coo),
    "coo to csr": lambda o: _converted(o.coo, CSR),
}

# These do not wait on our kernels, whatever stock's do.
OURS_NEVER_WAIT = {
    "dense @ csr": lambda o: o.x.T @ o.csr,
    "csc @ dense": lambda o: o.csc @ o.x,
    "linear": lambda o: F.linear(o.x.T, o.csr),
    "csr * row": lambda o: o.csr * o.v,
    "csr step": lambda o: _features_gradient(_mm, o.csr, o.x),
    "coo step": lambda o: _features_gradient(torch.mm, o.coo, o.x),
    "learnable csr": lambda o: _weights_gradient(_mm, o.csr, o),
    "learnable coo": lambda o: _weights_gradient(_mm, o.coo, o),
    "in the mode": lambda o: _weights_gradient(sparse_mode()(torch.mm), o.csr, o),
}

# Each of these needs one size from the device, or checks its operand at once.
WAIT_ONCE = {
    "coalesce": lambda o: _coalesced(o.rows),
    "coo + coo": lambda o: o.coo + o.other_coo,
    "csr + csr": lambda o: o.csr + o.other_csr,
    "coo * coo": lambda o: o.coo * o.other_coo,
    "csr * csr": lambda o: o.csr * o.other_csr,
    "ops.spmm": lambda o: ops.spmm(o.csr, o.x),
}

CALLS = NEVER_WAIT | OURS_NEVER_WAIT | WAIT_ONCE

"""What a program may name to use the mode, `ops`, prepared matrices and layers.

Stock has none of these. So each function has a second branch, which gets the same result from
stock's calls, and which the dense twin checks as it does any other line.
"""

import contextlib
import io

import torch

import torchsparsefix


def mode():
    """Without a learnable sparse operand, the mode changes no result."""
    return torchsparsefix.sparse_mode() if torchsparsefix.is_patched() else contextlib.nullcontext()


def is_sparse(t):
    return t.layout is not torch.strided


def prepared(t):
    return torchsparsefix.prepare(t) if torchsparsefix.is_patched() and is_sparse(t) else t


class AsInTheMode(torch.autograd.Function):
    """Gives an operand a gradient in its own layout, and at its stored entries alone."""

    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t.clone()

    @staticmethod
    def backward(ctx, grad):
        t, grad = ctx.saved_tensors[0].detach(), grad.to_dense()
        return grad.sparse_mask(coalesced(t)) if is_sparse(t) else grad


def as_in_the_mode(t):
    return AsInTheMode.apply(t) if t.requires_grad else t


def coalesced(t):
    """Whether a COO tensor is coalesced decides if a conversion of it shares its values."""
    return t.coalesce() if t.is_sparse else t


def in_mode(function, *operands):
    operands = operands if torchsparsefix.is_patched() else map(as_in_the_mode, operands)
    with mode():
        return coalesced(function(*operands))


def by_ops(name, *operands):
    if torchsparsefix.is_patched():
        return coalesced(getattr(torchsparsefix.ops, name)(*operands))
    on_stock = {
        "spmm": torch.matmul,
        "to_dense": torch.Tensor.to_dense,
        "sddmm": lambda a, x, y: torch.sparse.sampled_addmm(a.detach(), x, y, beta=0),
    }
    return coalesced((on_stock.get(name) or getattr(torch, name))(*map(as_in_the_mode, operands)))


def densified(way, function, *operands):
    """Return a dense result, which stock can compute from dense operands whatever the call."""
    if not torchsparsefix.is_patched():
        dense = (t.to_dense() if is_sparse(t) else as_in_the_mode(t) for t in operands)
        return function(*dense).clone()
    with mode() if "mode" in way else contextlib.nullcontext():
        result = function(*(map(prepared, operands) if "prepared" in way else operands))
    return result.to_dense().clone()


class MaskedLinear(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.values = torch.nn.Parameter(weight.clone())
        self.register_buffer("mask", weight != 0)

    def forward(self, x):
        # Like SparseLinear, this saves the values and the pattern themselves, and no copy.
        return x @ self.values.t() - x @ self.values.masked_fill(self.mask, 0).t()


def layer(x, first):
    """Keep every third element of `x`, so that layers differ in pattern and not in size."""
    assert x.shape[0] == x.shape[1]
    kept = (torch.arange(x.numel()) - first) % x.numel() % 3 == 1
    weight = (x.detach().abs() + 1) * kept.view(x.shape)
    if torchsparsefix.is_patched():
        return torchsparsefix.nn.SparseLinear(weight)
    return MaskedLinear(weight)


class Graph(torch.nn.Module):
    """Holds a matrix, sparse or prepared, as a buffer."""

    def __init__(self, matrix):
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, x):
        return self.matrix @ x


def matrix_of(module):
    """Return the dense matrix that a module multiplies by."""
    if isinstance(module, Graph):
        return module(torch.eye(module.matrix.shape[1], dtype=module.matrix.dtype))
    width = module.values.shape[1] if isinstance(module, MaskedLinear) else module.in_features
    return module(torch.eye(width, dtype=module.values.dtype)).detach()


def forget(module):
    """Drop the gradients, and spoil the graphs, that belong to a matrix about to be replaced."""
    module.zero_grad()
    torch.autograd.graph.increment_version([*module.parameters(), *module.buffers()])


def loaded_in_place(module, state):
    """Load as torch.distributed.checkpoint does."""
    for name, tensor in module.state_dict().items():
        tensor.copy_(state[name])


def emptied_and_loaded(module, state):
    module.to_empty(device="cpu").load_state_dict(state)


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))

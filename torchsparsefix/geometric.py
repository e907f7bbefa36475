"""Faster PyTorch Geometric layers, with no change to the program."""

import contextlib as _contextlib

from ._geometric import layers as _layers

__all__ = ["accelerate"]


def accelerate() -> _contextlib.AbstractContextManager[object]:
    """Fuse the gather, the message and the aggregation of every `MessagePassing` layer.

    It takes effect at once and in every thread, for layers that exist and those made later, your
    own too. Outputs and gradients stay the same up to rounding. Where a message is a neighbour's
    row, perhaps times a factor by edge or by head, no tensor of edges x features is formed.

    Returns:
        A context manager that undoes this call. If the layers were accelerated already, it leaves
        them so.

    Raises:
        ModuleNotFoundError: If PyTorch Geometric is not installed. A version whose internals differ
            is left as it is, with one warning.

    >>> from torch_geometric.nn import GCNConv
    >>> x, edge_index = torch.randn(1000, 64), torch.randint(1000, (2, 20_000))
    >>> with torchsparsefix.geometric.accelerate():
    ...     GCNConv(64, 32)(x, edge_index).shape
    torch.Size([1000, 32])
    """
    undo = _contextlib.ExitStack()
    if _layers.install():
        undo.callback(_layers.uninstall)
    return undo

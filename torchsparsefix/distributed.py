"""Row-sharded sparse products on ``torch.distributed``.

A shard is an ordinary sparse matrix: some rows of the full matrix, with all of its columns.
"""

import torch.distributed as _dist
from torch import Tensor as _Tensor

from ._distributed import product as _product
from ._distributed import split as _split

__all__ = ["split_rows", "spmm"]


def split_rows(a: _Tensor, shards: int) -> list[_Tensor]:
    """Split a matrix into shards of consecutive rows, balanced by nonzeros. Nothing is sent.

    Args:
        a: A sparse matrix of any layout.
        shards: How many to make, usually the number of ranks.

    Returns:
        CSR matrices on new arrays, whose gradients lead back to `a`. A row is never divided, so a
        shard is within one row's entries of an equal share, and may be empty.

    Raises:
        ValueError: `shards` is not a positive integer.
        RuntimeError: `a` is not a sparse matrix, or an index is invalid.

    >>> a = torch.tensor([[1, 2, 3], [0, 4, 0], [5, 0, 0], [0, 0, 6]]).to_sparse()
    >>> [shard.values() for shard in torchsparsefix.distributed.split_rows(a, 2)]
    [tensor([1, 2, 3]), tensor([4, 5, 6])]
    """
    return _split.row_shards(a, shards)


def spmm(a: _Tensor, x: _Tensor, *, group: "_dist.ProcessGroup | None" = None) -> _Tensor:
    """Compute this rank's rows of ``A @ X``, where both matrices are sharded by rows.

    Each rank receives only the rows of ``X`` that the entries of its shard name. Every rank of
    `group` must make the call, and run backward through it if `x` needs a gradient.

    Args:
        a: This rank's shard of the sparse ``A``.
        x: This rank's rows of the dense ``X``, which is every rank's `x` stacked in rank order. A
            rank may hold any number of them.
        group: The process group. With none initialised, the one process holds everything.

    Returns:
        A dense tensor with a row for each row of `a`. Both operands get gradients.

    Raises:
        RuntimeError: On all ranks, if the operands are invalid on any or disagree between them.

    >>> a = torch.tensor([[1.0, 0.0, 2.0]]).to_sparse_csr()
    >>> torchsparsefix.distributed.spmm(a, torch.tensor([[1.0], [10.0], [100.0]]))
    tensor([[201.]])
    """
    if group is None and not (_dist.is_available() and _dist.is_initialized()):
        return _product.whole_product(a, x)
    return _product.sharded_product(a, x, group)

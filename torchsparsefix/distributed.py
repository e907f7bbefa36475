"""Row-sharded sparse products on ``torch.distributed``.

A shard is an ordinary sparse matrix: some rows of the whole one, with all of its columns.
"""

import torch.distributed as _dist
from torch import Tensor as _Tensor

from ._distributed import product as _product
from ._distributed import split as _split

__all__ = ["split_rows", "spmm"]


def split_rows(a: _Tensor, shards: int) -> list[_Tensor]:
    """`a` as `shards` CSR matrices of consecutive rows, balanced by entries. Nothing is sent.

    A row is never divided, so a shard is within one row's entries of an equal share, and may be
    empty. The shards own their arrays, and their gradients lead back to `a`.

    >>> a = torch.tensor([[1, 2, 3], [0, 4, 0], [5, 0, 0], [0, 0, 6]]).to_sparse()
    >>> [shard.values() for shard in torchsparsefix.distributed.split_rows(a, 2)]
    [tensor([1, 2, 3]), tensor([4, 5, 6])]
    """
    return _split.row_shards(a, shards)


def spmm(a: _Tensor, x: _Tensor, *, group: "_dist.ProcessGroup | None" = None) -> _Tensor:
    """This rank's rows of ``A @ X``, from its shard `a` of ``A`` and its rows `x` of ``X``.

    ``X`` is every rank's `x`, stacked in rank order; a rank may hold any number of its rows. Each
    rank receives only the rows that the entries of its `a` name. Both operands get gradients.

    Every rank of `group` must make the call, and run backward through it if `x` needs a gradient.
    Operands that are invalid on any rank, or that disagree between ranks, raise `RuntimeError` on
    all of them. Without a process group, the one process holds everything.

    >>> a = torch.tensor([[1.0, 0.0, 2.0]]).to_sparse_csr()
    >>> torchsparsefix.distributed.spmm(a, torch.tensor([[1.0], [10.0], [100.0]]))
    tensor([[201.]])
    """
    if group is None and not (_dist.is_available() and _dist.is_initialized()):
        return _product.whole_product(a, x)
    return _product.sharded_product(a, x, group)

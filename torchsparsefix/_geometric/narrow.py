"""Gathering and normalising a few numbers for each edge, such as attention scores.

Such tensors are small enough to form, but PyTorch's `index_select` and `scatter` are slow on short
rows. Once the messages are fused, they would take half of an attention layer's time. PyTorch
Geometric's own code is the reference, and serves whatever `serves` declines.
"""

from typing import Any

import torch
from torch import Tensor

from .._autograd.node import Rule
from .._autograd.saving import save
from .._primitives import fused
from .._primitives.schemas import LIBRARY
from .._torch.library import quickest
from .deferred import is_ordinary
from .products import apply

LIBRARY.define("_narrow_take(Tensor rows, Tensor index) -> Tensor")
LIBRARY.define("_narrow_reduce(Tensor rows, Tensor index, int nodes, bool maximum) -> Tensor")
_TAKE, _REDUCE = quickest("sparsefix::_narrow_take"), quickest("sparsefix::_narrow_reduce")

_MOST_COLUMNS = 15  # from 16 on, PyTorch's kernels sort the edges and use every thread


def serves(rows: Tensor, index: Tensor, dim: int) -> bool:
    """Return True for short rows of floats along `dim`. The index's values are not looked at."""
    return (
        is_ordinary(rows)
        and is_ordinary(index)
        and index.dtype is torch.int64
        and rows.dim() > 0
        and dim in (0, -rows.dim())
        and 0 < rows.numel() <= _MOST_COLUMNS * len(rows)
        and fused.serves(rows)
    )


def _take(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
    if ctx:
        ctx.nodes = len(rows)
        save(ctx, index)
    return _TAKE(rows, index)  # type: ignore[no-any-return]


def _sum(ctx: Any, rows: Tensor, index: Tensor, nodes: int) -> Tensor:
    if ctx:
        save(ctx, index)
    return _REDUCE(rows, index, nodes, False)  # type: ignore[no-any-return]


_TAKEN: Rule = Rule(_take, lambda ctx, grad, index: [apply(_SUMMED, grad, index, ctx.nodes)])
_SUMMED: Rule = Rule(_sum, lambda ctx, grad, index: [apply(_TAKEN, grad, index)])


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Return ``rows.index_select(0, index)``, for valid indices."""
    return apply(_TAKEN, rows.reshape(len(rows), -1), index).view(-1, *rows.shape[1:])


def softmax(scores: Tensor, index: Tensor, nodes: int) -> Tensor:
    """Normalise the scores of each node's edges as `torch_geometric.utils.softmax` does."""
    rows = scores.reshape(len(scores), -1)
    terms = (rows - _TAKE(_REDUCE(rows.detach(), index, nodes, True), index)).exp()
    totals = apply(_SUMMED, terms, index, nodes) + 1e-16
    return terms.view(scores.shape) / take(totals, index).view(scores.shape)

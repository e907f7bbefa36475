"""The methods of `SparseTensor` that sample its graph, in which row i lists i's neighbours."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from ._entries import left_out
from ._neighbours import Graph, node_ids, sample_rows
from ._structure import values_at

if TYPE_CHECKING:
    from ._tensor import SparseTensor


def _graph(src: SparseTensor) -> Graph:
    p = src.storage._arrays()
    return Graph(p.pointers, p.indices)


def sample(src: SparseTensor, num_neighbors: int, subset: Tensor | None = None) -> Tensor:
    """Draw neighbours with replacement, one row for each node. An isolated node gives itself."""
    nodes = torch.arange(src.size(0), device=src.device()) if subset is None else subset
    nodes = node_ids("subset", nodes)
    found = _graph(src).step(nodes.repeat_interleave(num_neighbors))
    return found.view(len(nodes), num_neighbors)


def sample_adj(
    src: SparseTensor, subset: Tensor, num_neighbors: int, replace: bool = False
) -> tuple[SparseTensor, Tensor]:
    """Draw neighbours for each node of `subset`, or take all for -1.

    Return the matrix of the chosen entries, and the node of each of its columns. Those start with
    `subset`, which are its rows.
    """
    row, col, nodes, edges = sample_rows(_graph(src), subset, num_neighbors, replace)
    return src._new(row, None, col, values_at(src, edges), (len(subset), len(nodes))), nodes


def random_walk(src: SparseTensor, start: Tensor, walk_length: int) -> Tensor:
    """Return one row of ``walk_length + 1`` nodes for each start. A walk stays at a dead end."""
    return _graph(src).walk(start, walk_length)


def saint_subgraph(src: SparseTensor, node_idx: Tensor) -> tuple[SparseTensor, Tensor]:
    """Return the subgraph among these nodes, and where `src` stores each of its entries."""
    nodes = node_ids("node_idx", node_idx)
    row, col, edges = _graph(src).between(nodes, nodes)
    return src._new(row, None, col, values_at(src, edges), (len(nodes), len(nodes))), edges


def partition(src: SparseTensor, *args: Any, **options: Any) -> NoReturn:
    """Raise, since METIS is left out."""
    left_out("METIS partitioning")

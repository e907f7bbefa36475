"""PageRank, breadth-first search and triangle counting, in the calls of dense PyTorch.

Each function takes a dense, COO or CSR adjacency, and forms no dense matrix from a sparse one.
"""

import torch
from torch import Tensor

import torchsparsefix  # noqa: F401


def pagerank(adjacency: Tensor, damping: float = 0.85, steps: int = 30) -> Tensor:
    degree = adjacency.sum(1).to_dense()  # the sums of COO are sparse
    walk = (adjacency / degree.clamp(min=1)[:, None]).T
    rank = torch.full_like(degree, 1 / len(degree))
    for _ in range(steps):
        restart = 1 - damping + damping * rank[degree == 0].sum()
        rank = damping * (walk @ rank) + restart / len(degree)
    return rank


def hops_from(adjacency: Tensor, source: int) -> Tensor:
    """The distance to each node, or -1. A step reads only the rows of the frontier."""
    edges = adjacency != 0
    hops = torch.full((len(adjacency),), -1)
    frontier, distance = torch.arange(len(adjacency)) == source, 0
    while frontier.any():
        hops[frontier] = distance
        frontier, distance = edges[frontier].any(0) & (hops < 0), distance + 1
    return hops


def triangles(adjacency: Tensor) -> int:
    """Of an undirected graph. In the lower triangle, each is one path closed by one edge."""
    lower = (adjacency != 0).float().tril(-1)
    return int(((lower @ lower) * lower).sum())


if __name__ == "__main__":
    # A wheel: node 0 is the hub, nodes 1 to 6 are the rim, and node 7 stands alone.
    rim = torch.arange(1, 7)
    pairs = torch.cat([torch.stack([rim * 0, rim]), torch.stack([rim, rim.roll(1)])], 1)
    one_way = torch.sparse_coo_tensor(pairs, torch.ones(12), (8, 8), check_invariants=True)
    wheel = (one_way + one_way.T).to_sparse_csr()
    print(f"highest rank: node {pagerank(wheel).argmax()}")
    print(f"hops from node 1: {hops_from(wheel, 1).tolist()}")
    print(f"triangles: {triangles(wheel)}")

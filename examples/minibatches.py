"""Trains a graph network on neighbour-sampled mini-batches, cut from the adjacency by indexing.

Each step takes the rows of some nodes, drops edges at random, and keeps the columns that are left.
The code is what one would write for a dense matrix. Rows of CSR cost only what they hold.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import torchsparsefix  # noqa: F401

NODES, CLASSES, NEIGHBOURS = 600, 3, 12


def communities() -> tuple[Tensor, Tensor, Tensor]:
    """A COO adjacency that mostly joins nodes of one class, noisy features, and the classes."""
    labels = torch.arange(NODES) % CLASSES
    sources = torch.arange(NODES).repeat(NEIGHBOURS)
    strays = torch.rand(len(sources)) < 0.1
    targets = (sources + CLASSES * torch.randint(NODES, sources.shape) + strays) % NODES
    edges, weights = torch.stack([sources, targets]), torch.ones(len(sources))
    adjacency = torch.sparse_coo_tensor(edges, weights, (NODES, NODES), check_invariants=True)
    return adjacency, F.one_hot(labels) + torch.randn(NODES, CLASSES), labels


def neighbourhood(adjacency: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """The mean over a sample of each node's neighbours, as a small matrix, and those neighbours."""
    rows = adjacency[nodes] * (torch.rand(NODES) < 0.7)
    neighbours = rows.nonzero()[:, 1].unique()
    block = rows[:, neighbours]
    return block / block.sum(1, keepdim=True).clamp(min=1), neighbours


def train(adjacency: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """The scores of every node after training."""
    layer = torch.nn.Linear(CLASSES, CLASSES)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    for _ in range(3):
        for nodes in torch.randperm(NODES).split(100):
            block, neighbours = neighbourhood(adjacency, nodes)
            optimizer.zero_grad()
            F.cross_entropy(block @ layer(features[neighbours]), labels[nodes]).backward()
            optimizer.step()
    return (adjacency / adjacency.sum(1, keepdim=True)) @ layer(features).detach()


if __name__ == "__main__":
    torch.manual_seed(0)
    graph, inputs, classes = communities()
    scores = train(graph.to_sparse_csr(), inputs, classes)
    print(f"from a node's own features: {(inputs.argmax(1) == classes).float().mean():.2f}")
    print(f"from its neighbours: {(scores.argmax(1) == classes).float().mean():.2f}")

"""Learns one weight per edge of a 100,000-node graph.

Stock PyTorch's backward pass builds the dense 100,000 x 100,000 gradient, which takes 40 GB.
With the import, `torch.sparse.mm` computes the gradient at the stored entries only.
"""

import torch
import torch.nn.functional as F

import torchsparsefix  # noqa: F401

NODES, EDGES, WIDTH = 100_000, 300_000, 16

torch.manual_seed(0)
edges = torch.randint(NODES * NODES, (EDGES,)).unique()
edges = torch.stack([edges // NODES, edges % NODES])
features = torch.randn(NODES, WIDTH)


def propagate(weights: torch.Tensor) -> torch.Tensor:
    adjacency = torch.sparse_coo_tensor(edges, weights, (NODES, NODES), check_invariants=True)
    return torch.sparse.mm(adjacency, features)


hidden_weights = torch.rand(edges.shape[1])
target = propagate(hidden_weights)

weights = torch.zeros_like(hidden_weights, requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.01)
for step in range(31):
    optimizer.zero_grad()
    loss = F.mse_loss(propagate(weights), target, reduction="sum")
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step:>2}  loss {loss.item():.4g}")

print(f"mean error of the learned weights: {(weights - hidden_weights).abs().mean():.1e}")

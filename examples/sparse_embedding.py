"""Trains an embedding with sparse gradients, momentum, weight decay and gradient clipping.

On stock PyTorch, clipping and weight decay raise on a sparse gradient, and the momentum buffer
grows with every step. With the import the loop matches the same model with dense gradients.
"""

import torch
import torch.nn.functional as F

import torchsparsefix  # noqa: F401

ROWS, WIDTH, BATCH, STEPS = 100, 8, 64, 200


def train(sparse: bool, weight_decay: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the trained table and its momentum buffer."""
    torch.manual_seed(0)
    target = torch.randn(ROWS, WIDTH)
    table = torch.nn.Embedding(ROWS, WIDTH, sparse=sparse)
    optimizer = torch.optim.SGD(table.parameters(), lr=2, momentum=0.9, weight_decay=weight_decay)
    for _ in range(STEPS):
        rows = torch.randint(ROWS, (BATCH,))
        optimizer.zero_grad()
        F.mse_loss(table(rows), target[rows]).backward()
        torch.nn.utils.clip_grad_norm_(table.parameters(), max_norm=0.1)
        optimizer.step()
    return table.weight.detach(), optimizer.state[table.weight]["momentum_buffer"]


for weight_decay in (0.0, 1e-4):
    weights, momentum = train(True, weight_decay)
    dense_weights, _ = train(False, weight_decay)
    difference = (weights - dense_weights).abs().max()
    print(f"weight decay {weight_decay}: differs from dense training by {difference:.1e}")
    if momentum.is_sparse:
        print(f"  the momentum buffer holds {momentum._nnz()} rows after {STEPS * BATCH} lookups")

"""Trains a compiled graph transformer, in which each node attends to its neighbours only.

The graph is a prepared attention mask and the features are a prepared matrix, so the whole model
compiles with ``fullgraph=True``. It takes the files of gcn.py, such as Cora, or generates a graph.
Run it as ``python -m examples.graph_transformer``.
"""

import argparse
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchsparsefix
from examples import gcn

HIDDEN, HEADS, DROPOUT = 32, 4, 0.5


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(HIDDEN, 3 * HIDDEN)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.project(x).view(len(x), 3, HEADS, -1).permute(1, 2, 0, 3)
        heads = F.scaled_dot_product_attention(q, k, v, mask, DROPOUT * self.training)
        return heads.transpose(0, 1).flatten(1)


class GraphTransformer(nn.Module):
    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(nn.init.xavier_uniform_(torch.empty(words, HIDDEN)))
        self.layers = nn.ModuleList([Attention(), Attention()])
        self.classify = nn.Linear(HIDDEN, classes)

    def forward(self, mask: Tensor, features: Any) -> Tensor:
        features = features.with_values(F.dropout(features.values(), DROPOUT, self.training))
        x = features @ self.embedding
        for layer in self.layers:
            x = F.elu(layer(F.dropout(x, DROPOUT, self.training), mask))
        return self.classify(x)  # type: ignore[no-any-return]


def train(data: gcn.Dataset, epochs: int, backend: str) -> None:
    torch.manual_seed(0)
    mask, features = map(torchsparsefix.prepare, (data.adjacency.bool(), data.features))
    model = GraphTransformer(features.shape[1], int(data.labels.max()) + 1)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    seconds = []
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(compiled(mask, features)[data.train], data.labels[data.train])
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        if epoch == 1 or epoch % max(epochs // 5, 1) == 0:
            print(f"epoch {epoch:>4}/{epochs}  loss {loss.item():.4f}", flush=True)
    with torch.no_grad():
        guesses = model.eval()(mask, features).argmax(1)
    print(f"\ntest accuracy {(guesses == data.labels)[data.test].float().mean():.1%}")
    print(f"first step {seconds[0]:.1f} s, median step {statistics.median(seconds) * 1e3:.1f} ms")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", type=Path, help="nodes x nodes, as .mtx or .mtx.gz")
    parser.add_argument("--features", type=Path, help="nodes x features, as .mtx or .mtx.gz")
    parser.add_argument("--labels", type=Path, help="text with one class number per line")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    args = parser.parse_args(argv)
    paths = args.graph, args.features, args.labels
    if any(paths) and not all(paths):
        parser.error("--graph, --features and --labels go together")
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    try:
        data = gcn.load(*paths) if all(paths) else gcn.generate()
    except gcn.BadInput as error:
        sys.exit(f"error: {error}")
    train(data, args.epochs, args.backend)


if __name__ == "__main__":
    main()

"""An ordinary PyTorch Geometric program, which knows nothing of this package. Start it with

    python -m torchsparsefix run examples/geometric_cora.py [--cora FOLDER]

and neither torch_sparse nor torch_scatter need be installed. It trains a GCN and a GAT on the full
graph, and a GraphSAGE on batches that worker processes sample. On Cora each reaches about 80%.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GAT, GCN, GraphSAGE
from torch_geometric.transforms import NormalizeFeatures
from torch_geometric.utils import from_scipy_sparse_matrix, stochastic_blockmodel_graph
from torch_scatter import scatter_mean
from torch_sparse import SparseTensor

# Cora's standard split.
TRAIN, TEST = slice(0, 140), slice(-1000, None)


def read(folder: Path) -> Data:
    from scipy.io import mmread

    edge_index, _ = from_scipy_sparse_matrix(mmread(folder / "cora.mtx.gz"))
    x = torch.from_numpy(mmread(folder / "cora_features.mtx.gz").toarray()).float()
    y = torch.tensor([int(line) for line in (folder / "cora_labels.txt").read_text().split()])
    return Data(x=x, edge_index=edge_index, y=y)


def generate(classes: int = 7, size: int = 200, words: int = 140) -> Data:
    """Make documents that lean towards the words of their class, and mostly cite within it."""
    order = torch.randperm(classes * size)
    y = order.argsort() // size
    chances = (torch.eye(classes) * 4 + 0.2) / size
    edge_index = order[stochastic_blockmodel_graph([size] * classes, chances)]
    is_typical = torch.arange(words) % classes == y[:, None]
    return Data(x=torch.bernoulli(0.05 + 0.15 * is_typical), edge_index=edge_index, y=y)


def report(title: str, model: torch.nn.Module, data: Data, graph: Tensor | SparseTensor) -> None:
    with torch.no_grad():
        is_right = (model.eval()(data.x, graph).argmax(1) == data.y)[TEST].float()
    worst = scatter_mean(is_right, data.y[TEST]).min()
    print(f"{title:<28} test accuracy {is_right.mean():.1%}, and {worst:.1%} in the worst class")


def train_on_all(
    model: torch.nn.Module, data: Data, graph: Tensor | SparseTensor, epochs: int
) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(data.x, graph)[TRAIN], data.y[TRAIN]).backward()
        optimizer.step()


def train_on_batches(model: torch.nn.Module, data: Data, epochs: int, workers: int) -> None:
    loader = NeighborLoader(
        data,
        num_neighbors=[10, 10],
        input_nodes=torch.arange(data.num_nodes)[TRAIN],
        batch_size=70,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            seeds = slice(batch.batch_size)
            F.cross_entropy(model(batch.x, batch.edge_index)[seeds], batch.y[seeds]).backward()
            optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cora",
        type=Path,
        metavar="FOLDER",
        help="has cora.mtx.gz, cora_features.mtx.gz and cora_labels.txt; or a graph is generated",
    )
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)
    try:
        data = NormalizeFeatures()(read(args.cora) if args.cora else generate())
    except OSError as error:
        parser.error(str(error))
    sizes = {"in_channels": data.num_features, "out_channels": int(data.y.max()) + 1}
    sizes |= {"hidden_channels": 64, "num_layers": 2}
    adj_t = SparseTensor.from_edge_index(data.edge_index, sparse_sizes=data.size()).t()

    for title, model, graph in (
        ("GCN on a SparseTensor", GCN(**sizes, dropout=0.5), adj_t),
        ("GAT on an edge list", GAT(**sizes, heads=8, dropout=0.5), data.edge_index),
    ):
        train_on_all(model, data, graph, args.epochs)
        report(title, model, data, graph)
    model = GraphSAGE(**sizes, dropout=0.5)
    train_on_batches(model, data, args.epochs // 2, args.workers)
    report("GraphSAGE on sampled batches", model, data, data.edge_index)


if __name__ == "__main__":
    main()

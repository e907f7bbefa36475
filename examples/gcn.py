"""Trains a two-layer graph convolutional network, once patched and once on stock PyTorch.

The model is plain PyTorch with a sparse adjacency and sparse features: the import is the only
change. It trains on the first 20 nodes of each class and tests on the last 1,000 of the others,
which on Cora is the standard split. Without files it uses a generated graph.
"""

import argparse
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torchsparsefix

HIDDEN = 16
TRAIN_PER_CLASS = 20
TEST_NODES = 1000


class Dataset(NamedTuple):
    adjacency: Tensor
    features: Tensor
    labels: Tensor
    train: Tensor
    test: Tensor


class Run(NamedTuple):
    losses: Tensor
    accuracy: float
    step_seconds: float


class BadInput(Exception):
    """A problem with the user's files, described in one line."""


def coo(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool = False) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=False
    ).coalesce()


def with_values(matrix: Tensor, values: Tensor) -> Tensor:
    return coo(matrix.indices(), values, matrix.shape, coalesced=True)


class GCN(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first = torch.nn.Parameter(torch.empty(features, HIDDEN))
        self.second = torch.nn.Parameter(torch.empty(HIDDEN, classes))
        for weight in self.parameters():
            torch.nn.init.xavier_uniform_(weight)

    def forward(self, adjacency: Tensor, features: Tensor) -> Tensor:
        features = with_values(features, self.dropout(features.values()))
        hidden = torch.relu(adjacency @ (features @ self.first))
        return adjacency @ (self.dropout(hidden) @ self.second)

    def dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, 0.5, self.training)


def train(data: Dataset, epochs: int, seed: int = 0, progress: str | None = None) -> Run:
    """The seed fixes the weights and the dropout, so two runs differ only by their kernels."""
    torch.manual_seed(seed)
    model = GCN(data.features.shape[1], int(data.labels.max()) + 1)
    optimizer = torch.optim.Adam([model.second], lr=0.01)
    optimizer.add_param_group({"params": [model.first], "weight_decay": 5e-4})
    losses, seconds = [], []
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        scores = model(data.adjacency, data.features)
        loss = F.cross_entropy(scores[data.train], data.labels[data.train])
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
        if progress and (epoch == 1 or epoch % max(epochs // 5, 1) == 0):
            print(f"{progress:<8} epoch {epoch:>4}/{epochs}  loss {losses[-1]:.4f}", flush=True)
    with torch.no_grad():
        guesses = model.eval()(data.adjacency, data.features).argmax(1)
    accuracy = (guesses == data.labels)[data.test].float().mean().item()
    return Run(torch.tensor(losses), accuracy, statistics.median(seconds))


def prepare(graph: Tensor, features: Tensor, labels: Tensor) -> Dataset:
    """Adds self-loops, normalises both matrices and splits the nodes."""
    nodes = torch.arange(len(labels))
    graph = (graph + coo(nodes.repeat(2, 1), torch.ones(len(nodes)), graph.shape)).coalesce()
    rows, columns = graph.indices()
    scale = torch.zeros(len(nodes)).index_add(0, rows, graph.values()).rsqrt()
    graph = with_values(graph, scale[rows] * graph.values() * scale[columns])

    rows = features.indices()[0]
    totals = torch.zeros(len(nodes)).index_add(0, rows, features.values().abs())
    features = with_values(features, features.values() / totals[rows].clamp_min(1e-30))

    classes, labels = labels.unique(return_inverse=True)
    training = torch.cat([nodes[labels == label][:TRAIN_PER_CLASS] for label in labels.unique()])
    others = nodes[~torch.isin(nodes, training)]
    if len(others) == 0:
        raise BadInput(
            f"no node is left to test on: none of the {len(classes)} classes has more than "
            f"{TRAIN_PER_CLASS} nodes"
        )
    return Dataset(graph, features, labels, training, others[-TEST_NODES:])


def generate(nodes: int = 4000, words: int = 1400, classes: int = 7) -> Dataset:
    """Documents that lean towards the words of their own class, and mostly cite their own class."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(nodes) % classes

    def choose(per_node: int, choices: int, loyalty: float) -> Tensor:
        rows = torch.arange(nodes).repeat_interleave(per_node)
        picks = torch.randint(choices - classes, rows.shape, generator=generator)
        loyal = torch.rand(rows.shape, generator=generator) < loyalty
        return torch.stack(
            [rows, torch.where(loyal, picks - picks % classes + labels[rows], picks)]
        )

    links, uses = choose(3, nodes, 0.75), choose(20, words, 0.25)
    links = torch.cat([links, links.flip(0)], 1)
    graph = coo(links, torch.ones(links.shape[1]), (nodes, nodes))
    return prepare(graph, coo(uses, torch.ones(uses.shape[1]), (nodes, words)), labels)


def read_matrix(path: Path) -> Tensor:
    """A Matrix Market file, sparse or dense and perhaps gzipped, as a coalesced COO matrix."""
    try:
        import scipy.io
        import scipy.sparse
    except ImportError:
        raise BadInput(f"reading {path} needs SciPy: pip install scipy") from None
    if not path.is_file():
        raise BadInput(f"{path} is not a file")
    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(path))
    except Exception as error:  # the parser, gzip and zlib share no narrower type
        raise BadInput(f"cannot read {path} as a Matrix Market file: {error}") from None
    values = torch.from_numpy(matrix.data)
    if values.is_complex() or not values.float().isfinite().all():
        raise BadInput(f"{path} holds values that are complex, NaN or too large for float32")
    if len(values) == 0:
        raise BadInput(f"{path} has no entries")
    indices = torch.stack([torch.from_numpy(matrix.row), torch.from_numpy(matrix.col)])
    return coo(indices.long(), values.float(), matrix.shape)


def read_labels(path: Path) -> Tensor:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot read {path} as UTF-8 text: {error}") from None
    labels = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.isdecimal() and len(line) < 19:
            labels.append(int(line))
        elif line:
            raise BadInput(
                f"{path}, line {number}: expected one class number, 0 or more, not {line[:40]!r}"
            )
    return torch.tensor(labels, dtype=torch.int64)


def load(graph_path: Path, features_path: Path, labels_path: Path) -> Dataset:
    graph, features = read_matrix(graph_path), read_matrix(features_path)
    labels = read_labels(labels_path)
    nodes, columns = graph.shape
    if nodes != columns:
        raise BadInput(f"{graph_path} is {nodes} x {columns}, but a graph must be square")
    if (graph.values() < 0).any():
        raise BadInput(f"{graph_path} has negative edge weights")
    for path, count, what in (
        (features_path, features.shape[0], "rows"),
        (labels_path, len(labels), "labels"),
    ):
        if count != nodes:
            raise BadInput(f"{path} has {count} {what}, but {graph_path} has {nodes} nodes")
    return prepare(graph, features, labels)


def compare(data: Dataset, epochs: int, seed: int) -> None:
    nodes, words = data.features.shape
    print(
        f"{nodes:,} nodes, {len(data.adjacency.values()):,} entries with self-loops, "
        f"{words:,} features, {int(data.labels.max()) + 1} classes; "
        f"{len(data.train):,} nodes to train on and {len(data.test):,} to test on\n"
    )
    patched = train(data, epochs, seed, "patched")
    with torchsparsefix.unpatched():
        stock = train(data, epochs, seed, "stock")

    print(f"\n{'':<8} {'test accuracy':>14} {'final loss':>11} {'median step':>12}")
    for name, run in (("patched", patched), ("stock", stock)):
        step = f"{run.step_seconds * 1e3:.2f} ms"
        print(f"{name:<8} {run.accuracy:>14.1%} {run.losses[-1]:>11.4f} {step:>12}")
    print(
        f"\nA patched step runs at {stock.step_seconds / patched.step_seconds:.1f}x stock's speed."
    )
    print(f"The loss curves differ by at most {(patched.losses - stock.losses).abs().max():.1e}.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", type=Path, help="nodes x nodes, as .mtx or .mtx.gz")
    parser.add_argument("--features", type=Path, help="nodes x features, as .mtx or .mtx.gz")
    parser.add_argument("--labels", type=Path, help="text with one class number per line")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    paths = args.graph, args.features, args.labels
    if any(paths) and not all(paths):
        parser.error("--graph, --features and --labels go together")
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    try:
        data = load(*paths) if all(paths) else generate()
    except BadInput as error:
        sys.exit(f"error: {error}")
    torchsparsefix.patch()  # the import has done this, unless TORCHSPARSEFIX_AUTOPATCH=0
    compare(data, args.epochs, args.seed)


if __name__ == "__main__":
    main()

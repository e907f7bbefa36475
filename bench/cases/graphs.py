"""A training step of two PyTorch Geometric layers: one program, accelerated and on stock."""

import contextlib
import copy
import importlib.util
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsparsefix.geometric import accelerate

from ..harness.matrices import Matrix
from ..harness.results import OURS, STOCK
from ..harness.timing import Case, Contender, patched
from ..rivals.peers import Peers
from .operators import WIDTH

CLASSES = 16
COMPILED, CSR = "torch.compile", "CSR on stock"
IS_AVAILABLE = importlib.util.find_spec("torch_geometric") is not None
# Rounding can take an input of ReLU or of a maximum past another, which moves a whole term.
_GRADIENT_TOLERANCE = 1e-2


@cache
def _custom_class() -> Any:
    from torch_geometric.nn import MessagePassing

    class Gated(MessagePassing):
        """A user's layer, which weights each neighbour by a learned gate of the edge's two ends."""

        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__(aggr="mean")
            self.project, self.gate = nn.Linear(inputs, outputs), nn.Linear(inputs, 1)

        def forward(self, x: Tensor, edge_index: Tensor) -> Any:
            return self.propagate(edge_index, x=self.project(x), score=self.gate(x))

        def message(self, x_j: Tensor, score_i: Tensor, score_j: Tensor) -> Tensor:
            return (score_i - score_j).sigmoid() * x_j

    return Gated


# Each takes `torch_geometric.nn` and the numbers of input and output features.
LAYERS: dict[str, Callable[[Any, int, int], nn.Module]] = {
    "GCN": lambda pyg, a, b: pyg.GCNConv(a, b),
    "SAGE-mean": lambda pyg, a, b: pyg.SAGEConv(a, b),
    "SAGE-max": lambda pyg, a, b: pyg.SAGEConv(a, b, aggr="max"),
    "GIN": lambda pyg, a, b: pyg.GINConv(
        nn.Sequential(nn.Linear(a, b), nn.ReLU(), nn.Linear(b, b))
    ),
    "GAT": lambda pyg, a, b: pyg.GATConv(a, 16, heads=b // 16),
    "Cheb": lambda pyg, a, b: pyg.ChebConv(a, b, K=3),
    "Transformer": lambda pyg, a, b: pyg.TransformerConv(a, 16, heads=b // 16),
    "custom": lambda pyg, a, b: _custom_class()(a, b),
}


class _Network(nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        make = partial(LAYERS[layer], importlib.import_module("torch_geometric.nn"))
        self.first, self.second = make(WIDTH, WIDTH), make(WIDTH, CLASSES)

    def forward(self, x: Tensor, graph: Tensor) -> Any:
        return self.second(self.first(x, graph).relu(), graph)


@contextlib.contextmanager
def _accelerated() -> Iterator[None]:
    with patched(), accelerate():
        yield


def training_step(a: Matrix, peers: Peers, layer: str, compiles: bool = True) -> Case:
    """Classify every node, with Adam. The edges come in no order, and without loops.

    `torch.compile` counts as a peer, since compiling takes longer than all the timing.
    """
    a = a.graph()
    kept = a.rows != a.columns
    graph = Matrix(a.rows[kept], a.columns[kept], torch.ones_like(a.values[kept]), a.shape)
    edge_index = torch.stack([graph.columns, graph.rows])[:, torch.randperm(graph.entries)]
    x = torch.randn(graph.shape[0], WIDTH, device=a.device)
    labels = torch.randint(CLASSES, graph.shape[:1], device=a.device)
    model = _Network(layer).to(a.device)
    optimizer, initial = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    weight = next(p for p in model.parameters() if p.shape == (WIDTH, WIDTH))

    def step(forward: Callable[..., Tensor], adjacency: Tensor) -> tuple[Tensor, Any]:
        optimizer.zero_grad()
        scores = forward(x, adjacency)
        F.cross_entropy(scores, labels).backward()
        optimizer.step()
        return scores.detach(), weight.grad

    call = partial(step, model, edge_index)
    contenders = [Contender(OURS, call, context=_accelerated), Contender(STOCK, call)]
    contenders.append(Contender(CSR, partial(step, model, graph.csr())))
    if peers.members and compiles:
        torch.compiler.reset()  # or else the networks would use up one function's recompilations
        contenders.append(Contender(COMPILED, partial(step, torch.compile(model), edge_index)))
    reset = partial(model.load_state_dict, initial)
    return Case(contenders, call(), tolerance=_GRADIENT_TOLERANCE, reset=reset, cancels=True)

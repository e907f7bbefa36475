"""Whole jobs: one program, run with our matrices and with the strongest that users have otherwise.

Every contender builds its matrices beforehand. The models have no dropout, so that answers compare.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsparsefix.nn import sparsify

from ..harness import answers
from ..harness.matrices import Matrix
from ..harness.results import OURS
from ..harness.timing import Case, Contender
from ..rivals import by_hand
from ..rivals.peers import Peers
from . import jobs
from .jobs import DENSE, EDGE_LIST, HEAD_WIDTH, HEADS
from .operators import INT32, MOST_ATTENDED, REDUCE, WIDTH

CLASSES = 16
ITERATIONS, DAMPING = 30, 0.85
LAYERS, MODEL_WIDTH, ZEROS = 6, 768, 0.9  # the shape of DistilBERT
TRANSFORMER = f"{LAYERS}x{MODEL_WIDTH}"
_LONGEST_SEQUENCE, _MODEL_HEADS = 128, 12
# Rounding can take an input of ReLU across zero, which changes a gradient by a whole term.
_GRADIENT_TOLERANCE = 1e-2


class _Training:
    """Classifies every node, with Adam. The contenders share the model, and differ in the graph."""

    def __init__(self, model: nn.Module, graph: Matrix) -> None:
        self.model = model.to(graph.device)
        self.features = torch.randn(graph.shape[0], WIDTH, device=graph.device)
        self.labels = torch.randint(CLASSES, graph.shape[:1], device=graph.device)
        self.optimizer = torch.optim.Adam(model.parameters())
        self.initial = copy.deepcopy(model.state_dict())

    def step(self, graph: Any) -> tuple[Tensor, Tensor]:
        """The scores, and the first layer's gradient, which has passed through every other."""
        self.optimizer.zero_grad()
        scores = self.model(graph, self.features)
        F.cross_entropy(scores, self.labels).backward()
        self.optimizer.step()
        gradient: Any = next(self.model.parameters()).grad
        return scores.detach(), gradient

    def case(self, contenders: list[Contender], expected: Any, graph: Matrix, work: int) -> Case:
        """`work` counts the multiply-adds at the graph's entries."""
        first, *rest = (x.numel() for x in self.model.parameters() if x.dim() == 2)
        return Case(
            contenders,
            expected,
            [graph.csr(torch.int32), self.features, self.labels],
            _GRADIENT_TOLERANCE,
            reset=lambda: self.model.load_state_dict(self.initial),
            cancels=True,
            multiply_adds=work + graph.shape[0] * (2 * first + 3 * sum(rest)),
        )


class _Gcn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH, bias=False)
        self.second = nn.Linear(WIDTH, CLASSES, bias=False)

    def forward(self, adjacency: Any, x: Tensor) -> Any:
        return adjacency @ self.second(torch.relu(adjacency @ self.first(x)))


def gcn_step(a: Matrix, peers: Peers) -> Case:
    graph = a.graph().with_loops()
    scale = graph.pointers.diff().rsqrt()
    graph = replace(graph, values=scale[graph.rows] * scale[graph.columns])
    training = _Training(_Gcn(), graph)
    expected = training.step(answers.Reference(graph))
    contenders = jobs.trainers(graph, peers, training.step, [WIDTH, CLASSES], expected)
    # A kept transpose runs the same kernels as these two, and saves their conversions.
    contenders = [c for c in contenders if c.name not in (INT32, REDUCE)]
    return training.case(contenders, expected, graph, 2 * graph.entries * (WIDTH + CLASSES))


class _GraphTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 3 * HEADS * HEAD_WIDTH) for _ in range(2))
        self.classify = nn.Linear(WIDTH, CLASSES)

    def forward(self, attend: Callable[..., Tensor], x: Tensor) -> Any:
        for project in self.layers:
            q, k, v = project(x).view(len(x), 3, HEADS, HEAD_WIDTH).unbind(1)
            x = F.elu(attend(q, k, v).flatten(1))
        return self.classify(x)


def _masked(mask: Tensor, *by_node: Tensor) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in by_node)
    return F.scaled_dot_product_attention(q, k, v, mask).squeeze(0).transpose(0, 1)


def attention_step(a: Matrix, peers: Peers) -> Case:
    graph, model = a.graph(MOST_ATTENDED).with_loops(), _GraphTransformer()
    training = _Training(model, graph)
    masks = {name: partial(_masked, mask) for name, mask in jobs.attention_masks(graph).items()}
    routes = {**masks, **jobs.attention_by_hand(graph)}
    calls = {name: partial(training.step, attend) for name, attend in routes.items()}
    contenders = [jobs.ours(calls.pop(OURS)), *(Contender(*item) for item in calls.items())]
    work = len(model.layers) * jobs.attention_multiply_adds(graph)
    return training.case(contenders, calls[EDGE_LIST](), graph, work)


class _EncoderLayer(nn.Module):
    """Its projections are plain `nn.Linear` layers, as in the models that people download."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Any:
        q, k, v = (
            project(x).unflatten(2, (_MODEL_HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.out(attended))
        return self.second_norm(x + self.down(F.gelu(self.up(x))))


def transformer_inference(
    device: str, peers: Peers, tokens: int, layers: int = LAYERS, width: int = MODEL_WIDTH
) -> Case:
    dense = nn.Sequential(*(_EncoderLayer(width) for _ in range(layers)))
    dense.to(device).requires_grad_(False).eval()
    linears = {name: x for name, x in dense.named_modules() if isinstance(x, nn.Linear)}
    for weight in (layer.weight for layer in linears.values()):
        # The weights are uniform, so this prunes by magnitude without a sort.
        weight *= weight.abs() > ZEROS * weight.shape[1] ** -0.5
    sparse = sparsify(copy.deepcopy(dense), threshold=ZEROS / 2)
    length = min(tokens, _LONGEST_SEQUENCE)
    x = torch.randn(tokens // length, length, width, device=device)
    expected = dense(x)

    def by_hand_with(form: Callable[[Tensor], Any]) -> Callable[[], Any]:
        model = copy.deepcopy(dense)
        for name, layer in linears.items():
            twin = by_hand.CsrLinear(layer.weight, layer.bias, form, name.endswith(".up"))
            model.set_submodule(name, twin)
        return partial(model, x)

    contenders = [
        jobs.ours(partial(sparse, x)),
        Contender(DENSE, partial(dense, x)),
        *jobs.pruned_by_hand(by_hand_with, peers, tokens, expected),
    ]
    weights = [Matrix.of_dense(layer.weight).csr(torch.int32) for layer in linears.values()]
    per_token = sum(len(weight.values()) for weight in weights) + 2 * layers * length * width
    return Case(contenders, expected, [*weights, x], cancels=True, multiply_adds=tokens * per_token)


def _pagerank(walk: Any, rank: Any, dead_ends: Any) -> Any:
    """For NumPy's arrays and PyTorch's alike."""
    nodes = len(rank)
    for _ in range(ITERATIONS):
        restart = (1 - DAMPING + DAMPING * float(rank[dead_ends].sum())) / nodes
        rank = DAMPING * (walk @ rank) + restart
    return rank


def pagerank(a: Matrix, peers: Peers) -> Case:
    graph = a.graph()
    degrees = graph.pointers.diff()
    walk = replace(graph, values=1 / degrees[graph.rows]).transposed()
    arrays = walk.values.new_full(degrees.shape, 1 / len(degrees)), (degrees == 0).nonzero()[:, 0]
    expected = _pagerank(answers.Reference(walk), *arrays)
    contenders = jobs.iterators(walk, peers, _pagerank, arrays, expected)
    operands = walk.csr(torch.int32), *arrays
    return Case(contenders, expected, operands, multiply_adds=walk.entries, passes=ITERATIONS)

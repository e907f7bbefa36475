"""Graph attention on stock PyTorch's sparse kernels, with the backward pass written by hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..harness.matrices import Matrix


class CsrAttention:
    """Attend over a graph's edges, for operands of (nodes, heads, width).

    The pattern and its transpose are built once, with int32 indices.
    """

    def __init__(self, graph: Matrix) -> None:
        self.rows = graph.rows
        self.pattern, self.transposed = (a.csr(torch.int32) for a in (graph, graph.transposed()))
        self.order = graph.columns.argsort(stable=True).int()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return _Attention.apply(self, q, k, v)

    def dots(self, x: Tensor, y: Tensor, scale: float = 1) -> Tensor:
        """Return, for each edge, the dot product of its row of `x` with its column's row of `y`."""
        return torch.sparse.sampled_addmm(self.pattern, x, y.T, beta=0, alpha=scale).values()

    def by_row(self, values: Tensor, reduce: str) -> Tensor:
        start = values.new_full(self.pattern.shape[:1], -torch.inf if reduce == "amax" else 0)
        return start.scatter_reduce_(0, self.rows, values, reduce)

    def subtract(self, values: Tensor, by_row: Tensor) -> Tensor:
        return values.sub_(by_row.index_select(0, self.rows))

    def times(self, values: Tensor, x: Tensor, transpose: bool = False) -> Any:
        like = self.transposed if transpose else self.pattern
        values = values.index_select(0, self.order) if transpose else values
        matrix = torch.sparse_csr_tensor(
            like.crow_indices(), like.col_indices(), values, like.shape
        )
        return matrix @ x


def with_heads_joined(graph: Matrix, heads: int) -> Callable[..., Any]:
    """Attend with each head of each node as a node of a larger graph, which takes fewer calls."""
    head, nodes = torch.arange(heads, device=graph.device)[:, None], graph.shape[0] * heads
    rows, columns = ((x * heads + head).flatten() for x in (graph.rows, graph.columns))
    attend = CsrAttention(Matrix.of(rows, columns, (nodes, nodes)))
    return lambda q, k, v: attend(*(x.reshape(nodes, 1, -1) for x in (q, k, v))).view(v.shape)


class _Attention(torch.autograd.Function):
    """It takes a head at a time, and divides by the softmax's denominator by node, not by edge."""

    @staticmethod
    def forward(context: Any, graph: CsrAttention, *operands: Tensor) -> Tensor:
        context.graph, context.heads, outputs = graph, [], []
        for q, k, v in zip(
            *(x.detach().transpose(0, 1).contiguous() for x in operands), strict=True
        ):
            scores = graph.dots(q, k, q.shape[1] ** -0.5)
            weights = graph.subtract(scores, graph.by_row(scores, "amax")).exp_()
            # A row's largest weight is 1, so the clamp changes only the empty rows.
            totals = graph.by_row(weights, "sum").clamp_min_(0.5)[:, None]
            outputs.append(graph.times(weights, v).div_(totals))
            context.heads.append((q, k, v, weights, totals, outputs[-1]))
        return torch.stack(outputs, 1)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        graph, found = context.graph, []
        for above, head in zip(upstream[0].unbind(1), context.heads, strict=True):
            q, k, v, weights, totals, out = head
            above, scale = above / totals, q.shape[1] ** -0.5
            means = torch.linalg.vecdot(above, out).mul_(scale)
            to_scores = graph.subtract(graph.dots(above, v, scale), means).mul_(weights)
            to_q, to_k = graph.times(to_scores, k), graph.times(to_scores, q, transpose=True)
            found.append((to_q, to_k, graph.times(weights, above, transpose=True)))
        return None, *(torch.stack(heads, 1) for heads in zip(*found, strict=True))

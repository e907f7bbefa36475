"""What a careful user writes on stock PyTorch, where its sparse calls are missing or slow."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..harness.matrices import Matrix


@dataclass(frozen=True)
class Summed:
    """A CSR matrix whose product takes the kernel of `reduce="sum"`, which only the CPU has."""

    csr: Tensor

    def __matmul__(self, x: Tensor) -> Tensor:
        return torch.sparse.mm(self.csr, x, "sum")


class _ConstantProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pair: "KeptTranspose", x: Tensor) -> Any:
        context.transposed = pair.transposed
        return pair.matrix @ x.detach()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[None, Tensor]:
        return None, context.transposed @ upstream[0]


@dataclass(frozen=True)
class KeptTranspose:
    """A constant matrix beside its transpose, so that the backward pass is one more product."""

    matrix: Any
    transposed: Any

    def __matmul__(self, x: Tensor) -> Tensor:
        return _ConstantProduct.apply(self, x)


class CsrLinear(nn.Module):
    """A pruned layer for inference. `form` turns its CSR weight into what multiplies.

    The kernels want a token in each column. A layer that `feeds_a_layer` leaves its output so,
    which saves a transposition here and one in the next layer.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        form: Callable[[Tensor], Any] = lambda csr: csr,
        feeds_a_layer: bool = False,
    ) -> None:
        super().__init__()
        self.weight, self.bias = form(Matrix.of_dense(weight).csr(torch.int32)), bias
        self.feeds_a_layer = feeds_a_layer

    def forward(self, x: Tensor) -> Any:
        tokens = x.flatten(0, -2)
        if len(tokens) == 1:
            out = self.weight @ tokens[0]
        else:
            out = (self.weight @ tokens.T.contiguous()).T
            out = out if self.feeds_a_layer else out.contiguous()
        return out.add_(self.bias).view(*x.shape[:-1], -1)


def select_rows(csr: Tensor, chosen: Tensor) -> Tensor:
    """Gather rows of a CSR matrix from its arrays."""
    pointers = csr.crow_indices()
    starts = pointers.index_select(0, chosen)
    lengths = pointers.index_select(0, chosen + 1) - starts
    ends = F.pad(lengths.cumsum(0), (1, 0))
    count = int(ends[-1])
    sources = (starts - ends[:-1]).repeat_interleave(lengths, output_size=count)
    sources += torch.arange(count, device=csr.device)
    columns, values = (x.index_select(0, sources) for x in (csr.col_indices(), csr.values()))
    return torch.sparse_csr_tensor(ends, columns, values, (len(chosen), csr.shape[1]))


def _exponentials(scores: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The numerators of a softmax over each row's entries, and each row's denominator."""
    zeros = scores.new_zeros(count, *scores.shape[1:])
    spread = rows.view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    peaks = torch.full_like(zeros, -math.inf).scatter_reduce_(0, spread, scores.detach(), "amax")
    weights = (scores - peaks.index_select(0, rows)).exp_()
    return weights, zeros.scatter_add_(0, spread, weights)


def softmax(a: Matrix) -> Tensor:
    """The values of the softmax of each row."""
    weights, totals = _exponentials(a.values, a.rows, a.shape[0])
    return weights.div_(totals.index_select(0, a.rows))


def attention(graph: Matrix, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On the edge list, for operands of (nodes, heads, width). It scales and divides by node."""
    rows, columns = graph.rows, graph.columns
    scaled = q * q.shape[-1] ** -0.5
    scores = (scaled.index_select(0, rows) * k.index_select(0, columns)).sum(-1)
    weights, totals = _exponentials(scores, rows, len(q))
    messages = weights[..., None] * v.index_select(0, columns)
    # A row's largest weight is 1, so the clamp changes only the empty rows.
    return q.new_zeros(q.shape).index_add_(0, rows, messages) / totals.clamp_min(0.5)[..., None]


def dense_mask(graph: Matrix) -> Tensor:
    """For `F.scaled_dot_product_attention`, in the additive form that its kernel takes."""
    mask = graph.values.new_full(graph.shape, -math.inf)
    mask[graph.rows, graph.columns] = 0
    return mask

"""The stand-in for torch_scatter's `scatter`, forward and backward, beside `scatter_reduce`."""

import torch
from torch import Tensor

from torchsparsefix.compat._stand_ins.scatter import scatter

from ..harness.matrices import positive
from ..harness.results import OURS, STOCK
from ..harness.timing import Case, Contender, patched
from .operators import WIDTH

ROWS = 250_000
_ROWS_IN_A_GROUP = 17  # on average, as the edges of a node in fb15k237


def step(device: str, share: float, reduce: str) -> Case:
    """Reduce rows into random groups, and take the gradient."""
    rows = round(ROWS * share)
    groups = rows // _ROWS_IN_A_GROUP
    index, upstream = torch.randint(groups, (rows,), device=device), positive(groups, WIDTH)
    # No column holds a number twice, since the two share the gradient of a tie differently.
    src = (torch.rand(WIDTH, rows).argsort().T / rows + 0.5).contiguous().to(device)
    src, upstream, name = src.requires_grad_(), upstream.to(device), reduce.replace("max", "amax")

    def with_gradient(out: Tensor) -> tuple[Tensor, ...]:
        return out, *torch.autograd.grad(out, src, upstream)

    def ours() -> tuple[Tensor, ...]:
        return with_gradient(scatter(src, index, 0, dim_size=groups, reduce=reduce))

    def stock() -> tuple[Tensor, ...]:
        zeros, everywhere = torch.zeros_like(upstream), index[:, None].expand_as(src)
        return with_gradient(zeros.scatter_reduce(0, everywhere, src, name, include_self=False))

    expected = tuple(x.detach() for x in stock())
    return Case([Contender(OURS, ours, context=patched), Contender(STOCK, stock)], expected)

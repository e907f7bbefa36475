"""The calls that a training step is made of, each against the same call on stock alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..harness import answers
from ..harness.matrices import Matrix, positive
from ..harness.timing import Case
from ..rivals.peers import Peers
from .operators import MOST_DENSE_ELEMENTS, MOST_LOOKUPS, WIDTH, both

_RATE = 0.25


def against_stock(build: Callable[..., Case]) -> Callable[..., Case]:
    """The case of `build`, without its peers, other routes and copy."""

    def bare(a: Matrix, peers: Peers) -> Case:
        case = build(a, Peers())
        return replace(case, contenders=case.contenders[:2], operands=[])

    return bare


def product(a: Matrix, peers: Peers, form: str, dtype: torch.dtype) -> Case:
    """One of "csr", "coo", "vector", "transposed" and "reversed"."""
    a = a.astype(dtype)
    left = a.transposed() if form in ("transposed", "reversed") else a
    x = positive(left.shape[1], 1 if form == "vector" else WIDTH, device=a.device).to(dtype)
    sparse, expected = a.coo() if form == "coo" else a.csr(), answers.product(left, x).to(dtype)
    work = a.entries * x.shape[1]
    if form == "vector":
        x, expected = x[:, 0], expected[:, 0]
    if form == "reversed":
        x = x.T.contiguous()
        return Case(both(lambda: x @ sparse), expected.T, [sparse, x], multiply_adds=work)
    call = (lambda: sparse.t() @ x) if form == "transposed" else (lambda: sparse @ x)
    return Case(both(call), expected, [sparse, x], multiply_adds=work)


def constant_step(
    a: Matrix, peers: Peers, layout: str, multiply: Callable[..., Tensor] = torch.sparse.mm
) -> Case:
    """Forward and backward through a matrix that needs no gradient, as in a GCN."""
    sparse = getattr(a, layout)()
    upstream, x = (positive(size, WIDTH, device=a.device) for size in a.shape)
    expected = answers.product(a, x), answers.product(a.transposed(), upstream)
    x.requires_grad_()

    def step() -> tuple[Tensor, ...]:
        out = multiply(sparse, x)
        return out, *torch.autograd.grad(out, x, upstream)

    return Case(both(step), expected, [sparse, x, upstream], multiply_adds=2 * a.entries * WIDTH)


def scaling(a: Matrix, peers: Peers, layout: str) -> Case:
    sparse = getattr(a, layout)()
    return Case(both(lambda: sparse * 0.5), answers.entries(a.keys, a.values / 2), [sparse])


def conversion(a: Matrix, peers: Peers, layout: str) -> Case:
    """From COO to CSR, or back."""
    convert = a.coo().to_sparse_csr if layout == "coo" else a.csr().to_sparse_coo
    return Case(both(convert), answers.entries(a.keys, a.values))


def dense_update(a: Matrix, peers: Peers, layout: str) -> Case:
    a = a.head(a.rows.new_full(a.shape[:1], a.shape[1]), MOST_DENSE_ELEMENTS)
    sparse, dense = getattr(a, layout)(), a.values.new_zeros(a.shape)
    expected = dense.index_put((a.rows, a.columns), a.values)
    return Case(both(lambda: dense.add_(sparse)), expected, reset=dense.zero_)


def _lookups(a: Matrix) -> tuple[Tensor, Tensor, Tensor]:
    """An embedding's gradient: the rows, their values, and the sparse tensor of both."""
    rows = a.columns[torch.randperm(a.entries, device=a.device)[:MOST_LOOKUPS]]
    values = positive(len(rows), WIDTH, device=a.device)
    return rows, values, torch.sparse_coo_tensor(rows[None], values, (a.shape[1], WIDTH))


def accumulation(a: Matrix, peers: Peers) -> Case:
    """The sum of two uncoalesced embedding gradients, which autograd forms for a shared table."""
    rows, values, (first, second) = zip(_lookups(a), _lookups(a), strict=True)
    expected = answers.entries(torch.cat(rows), torch.cat(values))
    return Case(both(lambda: first + second), expected, [first, second])


def table_update(a: Matrix, peers: Peers) -> Case:
    """SGD's update of an embedding table."""
    rows, values, gradient = _lookups(a)
    table = values.new_zeros(gradient.shape)
    expected = table.index_add(0, rows, values, alpha=_RATE)
    return Case(both(lambda: table.add_(gradient, alpha=_RATE)), expected, reset=table.zero_)


def embedding_step(a: Matrix, peers: Peers, optimizer: Callable[..., Any]) -> Case:
    """Lookup, backward pass and update. It climbs from zero, so that no sum cancels."""
    rows, upstream, _ = _lookups(a)
    table = torch.nn.Embedding(a.shape[1], WIDTH, sparse=True, device=a.device)
    updater = optimizer(table.parameters(), lr=_RATE, maximize=True)
    gradient = torch.zeros_like(table.weight).index_add_(0, rows, upstream)
    # Adam's first step has the same length for every element that has a gradient.
    expected = _RATE * (gradient if optimizer is torch.optim.SGD else gradient.sign())

    def step() -> Tensor:
        updater.zero_grad()
        table(rows).backward(upstream)
        updater.step()
        return table.weight

    def reset() -> None:
        table.weight.detach().zero_()
        updater.state.clear()

    return Case(both(step), expected, reset=reset)

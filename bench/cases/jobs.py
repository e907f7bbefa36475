"""The calls that jobs spend their time in, each against what a user would run without us."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsparsefix import prepare

from ..harness import answers
from ..harness.matrices import Matrix, positive
from ..harness.results import OURS, STOCK
from ..harness.timing import Case, Contender, patched
from ..rivals import by_hand
from ..rivals.attention import CsrAttention, with_heads_joined
from ..rivals.peers import Peers
from .operators import INT32, MOST_ATTENDED, REDUCE, WIDTH, both, stock_routes

DENSE, EDGE_LIST, SCATTER, DENSE_MASK = "dense", "edge list", "scatter code", "dense mask"
KEPT, GATHERS = "kept transpose", "gather code"
HEADS, HEAD_WIDTH = 4, 16
MOST_DENSE_MASK_NODES = 4096
WEIGHT = 2048, 768
TOKENS = 1, 32, 384


def ours(call: Callable[[], Any]) -> Contender:
    return Contender(OURS, call, context=patched)


def trainers(
    a: Matrix, peers: Peers, step: Callable[[Any], Any], widths: Sequence[int], expected: Any
) -> list[Contender]:
    """`step` with each form of a constant matrix whose product has a gradient."""
    pair = a.csr(torch.int32), a.transposed().csr(torch.int32)
    forms = {
        STOCK: a.csr(),
        INT32: pair[0],
        REDUCE: by_hand.Summed(pair[0]),
        f"{KEPT}, int32": by_hand.KeptTranspose(*pair),
        f"{KEPT}, reduce": by_hand.KeptTranspose(*map(by_hand.Summed, pair)),
    }
    routes = stock_routes(a, {name: partial(step, form) for name, form in forms.items()})
    others = peers.enter("trained", expected, a, step, widths)
    return [ours(partial(step, prepare(a.csr()))), *routes, *others]


def iterators(
    a: Matrix, peers: Peers, program: Callable[..., Any], arrays: Sequence[Tensor], expected: Tensor
) -> list[Contender]:
    """`program(matrix, *arrays)` with each form of a matrix that multiplies many vectors."""
    forms = {STOCK: a.csr(), INT32: a.csr(torch.int32)}
    routes = stock_routes(a, {name: partial(program, m, *arrays) for name, m in forms.items()})
    others = peers.enter("iterated", expected, a, program, arrays)
    return [ours(partial(program, prepare(a.csr()), *arrays)), *routes, *others]


def product_step(a: Matrix, peers: Peers) -> Case:
    upstream, x = (positive(size, WIDTH, device=a.device) for size in a.shape)
    expected = answers.product(a, x), answers.product(a.transposed(), upstream)
    x.requires_grad_()

    def step(matrix: Any) -> tuple[Tensor, ...]:
        out = matrix @ x
        return out, *torch.autograd.grad(out, x, upstream)

    contenders = trainers(a, peers, step, [WIDTH], expected)
    operands = a.csr(torch.int32), x, upstream
    return Case(contenders, expected, operands, multiply_adds=2 * a.entries * WIDTH)


def vector_product(a: Matrix, peers: Peers) -> Case:
    x = positive(a.shape[1], device=a.device)
    expected = answers.Reference(a) @ x
    contenders = iterators(a, peers, operator.matmul, [x], expected)
    return Case(contenders, expected, [a.csr(torch.int32), x], multiply_adds=a.entries)


def set_up(a: Matrix, peers: Peers, width: int) -> Case:
    """From a plain CSR tensor to the first product. Width 1 stands for a vector."""
    csr, x = a.csr(), positive(a.shape[1], width, device=a.device).squeeze(1)
    expected = answers.Reference(a) @ x
    others = peers.enter("first_product", expected, a, x, width)
    return Case([ours(lambda: prepare(csr) @ x), *others], expected)


def transposed_vector_product(a: Matrix, peers: Peers) -> Case:
    csr, x = a.csr(), positive(a.shape[0], device=a.device)
    expected = answers.Reference(a.transposed()) @ x
    contenders = both(lambda: csr.t() @ x) + peers.enter("product", expected, a, x, True)
    return Case(contenders, expected, [csr, x], multiply_adds=a.entries)


def attention_masks(graph: Matrix) -> dict[str, Tensor]:
    """Ours, and the dense one where the graph is small enough for that to compete."""
    masks: dict[str, Tensor] = {OURS: prepare(graph.astype(torch.bool).csr())}
    if graph.shape[0] <= MOST_DENSE_MASK_NODES:
        masks[DENSE_MASK] = by_hand.dense_mask(graph)
    return masks


def attention_by_hand(graph: Matrix) -> dict[str, Callable[..., Tensor]]:
    """Return the ways to attend on stock, for operands of (nodes, heads, width)."""
    return {
        EDGE_LIST: partial(by_hand.attention, graph),
        f"{KEPT}, by head": CsrAttention(graph),
        f"{KEPT}, heads joined": with_heads_joined(graph, HEADS),
    }


def attention_multiply_adds(graph: Matrix) -> int:
    """Two products at the entries forward, and four backward."""
    return 6 * graph.entries * HEADS * HEAD_WIDTH


def attention(a: Matrix, peers: Peers) -> Case:
    """Forward and backward. Each contender's operands are contiguous in the layout it takes."""
    graph = a.graph(MOST_ATTENDED)
    by_node = torch.randn(4, graph.shape[0], HEADS, HEAD_WIDTH, device=a.device)

    def step(attend: Callable[..., Tensor], arrays: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        inputs, upstream = [x.clone().requires_grad_() for x in arrays[:3]], arrays[3].contiguous()

        def call() -> tuple[Tensor, ...]:
            out = attend(*inputs)
            return out, *torch.autograd.grad(out, inputs, upstream)

        return call

    def masked(name: str, mask: Tensor) -> Contender:
        by_head = by_node.transpose(1, 2)[:, None].contiguous()
        call = step(partial(F.scaled_dot_product_attention, attn_mask=mask), by_head)
        contender = ours(call) if name == OURS else Contender(name, call)
        return replace(contender, read=lambda r: tuple(x.detach()[0].transpose(0, 1) for x in r))

    rivals = attention_by_hand(graph)
    contenders = [masked(*item) for item in attention_masks(graph).items()]
    return Case(
        [*contenders, *(Contender(name, step(x, by_node)) for name, x in rivals.items())],
        tuple(x.detach().float() for x in step(rivals[EDGE_LIST], by_node.double())()),
        [graph.pointers.int(), graph.columns.int(), by_node],
        cancels=True,
        multiply_adds=attention_multiply_adds(graph),
    )


def pruned_by_hand(
    build: Callable[..., Callable[[], Any]], peers: Peers, tokens: int, expected: Tensor
) -> list[Contender]:
    """Return the rivals that `build(form)` makes from `by_hand.CsrLinear` layers."""
    others = peers.enter("pruned", expected, build, tokens)
    return [Contender(INT32, build(lambda csr: csr)), *others]


def linear(
    device: str,
    peers: Peers,
    zeros: float,
    tokens: int,
    block: int = 1,
    shape: tuple[int, int] = WEIGHT,
) -> Case:
    """A forward pass. Stock is the same call with a plain CSR or BSR weight."""
    grid = shape[0] // block, shape[1] // block
    kept = torch.randperm(math.prod(grid), device=device).view(grid) >= zeros * math.prod(grid)
    mask = kept.repeat_interleave(block, 0).repeat_interleave(block, 1)
    dense = positive(*shape, device=device) * mask
    bias, x = positive(shape[0], device=device), positive(tokens, shape[1], device=device)
    a = Matrix.of_dense(dense)
    plain = a.csr() if block == 1 else a.bsr(block)
    expected = F.linear(x.double(), dense.double(), bias.double()).float()

    def by_hand_with(form: Callable[[Tensor], Any]) -> Callable[[], Any]:
        return partial(by_hand.CsrLinear(dense, bias, form).forward, x)

    contenders = [
        ours(partial(F.linear, x, prepare(plain), bias)),
        Contender(STOCK, partial(F.linear, x, plain, bias)),
        Contender(DENSE, partial(F.linear, x, dense, bias)),
        *pruned_by_hand(by_hand_with, peers, tokens, expected),
    ]
    operands = plain.crow_indices().int(), plain.col_indices().int(), plain.values(), x, bias
    return Case(contenders, expected, operands, multiply_adds=a.entries * tokens)


def row_selection(a: Matrix, peers: Peers) -> Case:
    """A random quarter of the rows, in random order. Only those rows have to be read."""
    chosen = torch.randperm(a.shape[0], device=a.device)[: max(a.shape[0] // 4, 1)]
    places = chosen.new_full(a.shape[:1], -1)
    places[chosen] = torch.arange(len(chosen), device=a.device)
    csr, kept = a.csr(), places[a.rows] >= 0
    columns, values = a.columns[kept], a.values[kept]
    expected = answers.entries(places[a.rows[kept]] * a.shape[1] + columns, values)
    others = peers.enter("select_rows", expected, a, chosen)
    others.append(Contender(GATHERS, partial(by_hand.select_rows, csr, chosen)))
    return Case([ours(lambda: csr[chosen]), *others], expected, [chosen, columns, values])


def sums(a: Matrix, peers: Peers, dim: int) -> Case:
    csr, targets = a.csr(), a.rows if dim else a.columns
    totals = a.values.new_zeros(a.shape[1 - dim], dtype=torch.float64)
    expected = totals.index_add_(0, targets, a.values.double()).float()
    contenders = [
        ours(lambda: csr.sum(dim)),
        Contender(SCATTER, lambda: torch.zeros_like(expected).scatter_add_(0, targets, a.values)),
        *peers.enter("sum", expected, a, dim),
    ]
    if dim:
        ones = a.values.new_ones(a.shape[1])
        contenders.append(Contender(INT32, partial(torch.mv, a.csr(torch.int32), ones)))
    return Case(contenders, expected, [a.pointers if dim else a.columns, a.values])


def softmax(a: Matrix, peers: Peers) -> Case:
    """The scatter code is given each entry's row, and returns the values alone."""
    csr, powers = a.csr(), a.values.double().exp()
    totals = powers.new_zeros(a.shape[0]).index_add_(0, a.rows, powers)
    with_keys = partial(answers.entries, a.keys)
    contenders = [
        ours(lambda: torch.sparse.softmax(csr, 1)),
        Contender(SCATTER, partial(by_hand.softmax, a), with_keys),
    ]
    return Case(contenders, with_keys((powers / totals[a.rows]).float()), [csr])

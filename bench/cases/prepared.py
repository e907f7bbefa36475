"""Prepared matrices beside plain ones, and pruned layers beside dense ones."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsparsefix import prepare
from torchsparsefix.nn import SparseLinear

from ..harness import answers
from ..harness.matrices import Matrix, positive
from ..harness.results import OURS, STOCK
from ..harness.timing import Case, Contender, patched
from ..rivals.peers import Peers
from . import operators as cases
from . import steps

PLAIN = "ours, not prepared"
LAYER = "3072x768"
SHARES = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99)
TOKENS = (1, 128, 1024)


def _beside_plain(case: Case, prepared_call: Any) -> Case:
    plain, *others = case.contenders
    ours = replace(plain, call=prepared_call)
    return replace(case, contenders=[ours, replace(plain, name=PLAIN), *others])


def constant_step(a: Matrix, peers: Peers) -> Case:
    """Forward and backward through a matrix that needs no gradient."""
    case = steps.constant_step(a, peers, "csr")
    sparse, x, upstream = case.operands
    p = prepare(sparse)

    def step() -> tuple[Tensor, ...]:
        out = p @ x
        return out, *torch.autograd.grad(out, x, upstream)

    return _beside_plain(case, step)


def learnable_step(a: Matrix, peers: Peers) -> Case:
    """Forward and both gradients."""
    case = cases.gradients(a, Peers(), "csr")
    sparse, x, upstream = case.operands
    p, values, keys = prepare(sparse), a.values.clone().requires_grad_(), a.keys

    def step() -> tuple[Tensor, ...]:
        out = p.with_values(values) @ x
        return out, *torch.autograd.grad(out, (values, x), upstream)

    def read(result: tuple[Tensor, ...]) -> tuple[Any, ...]:
        return result[0].detach(), answers.entries(keys, result[1]), result[2]

    case = _beside_plain(replace(case, contenders=case.contenders[:2]), step)
    case.contenders[0].read = read
    return case


def set_up(a: Matrix, peers: Peers, layout: str) -> Case:
    """`prepare`, and the transposition that its first backward pass builds.

    Stock's counterpart is the conversion of the transpose to CSR. Both end with its values.
    """
    sparse = getattr(a, layout)()
    contenders = [
        Contender(OURS, lambda: prepare(sparse).t().values(), context=patched),
        Contender(STOCK, lambda: sparse.t().to_sparse_csr().values()),
    ]
    return Case(contenders, a.transposed().values)


def pruned_layer(
    device: str, share: float, tokens: int, shape: tuple[int, int] = (3072, 768)
) -> Case:
    """A forward pass. Stock is dense `F.linear` with the same weights, that share of them zeros."""
    weight = positive(*shape, device=device) * (torch.rand(shape, device=device) >= share)
    bias, x = positive(shape[0], device=device), positive(tokens, shape[1], device=device)
    layer = SparseLinear(weight, bias).requires_grad_(False)
    contenders = [
        Contender(OURS, lambda: layer(x), context=patched),
        Contender(STOCK, lambda: F.linear(x, weight, bias)),
    ]
    expected = F.linear(x.double(), weight.double(), bias.double()).float()
    a = Matrix.of_dense(weight)
    operands = a.csr(torch.int32), x, bias
    return Case(contenders, expected, operands, multiply_adds=a.entries * tokens)

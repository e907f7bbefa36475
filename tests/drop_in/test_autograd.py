"""Every hook and custom function runs, and autograd is told the truth about gradients."""

import contextlib

import torch
from torch.autograd import gradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torchsparsefix import ops

from ..support.samples import BSC, BSR, COO, CSC, CSR
from .common import LAYOUTS, SIDE, assert_stands_for, dense, features, in_mode, over, sparse
from .programs.vocabulary import NoGradient, Reversed

MULTIPLICATIONS = {"ops": ops.mul, "mode": in_mode(lambda a, b: a * b)}
# The second has over 2^22 elements, where a dense gradient of the expansion starts to hurt.
SIDES = [8, 2100]


def _corners(side, layout):
    indices = [[0, 3, side - 1], [side - 1, 2, 0]]
    a = torch.sparse_coo_tensor(indices, [4.0, -1.0, 0.5], (side, side)).coalesce()
    return a.to_sparse(layout=layout)


def _sums(side, dim):
    """Of the entries of `_corners`, along `dim`."""
    kept = [side - 1, 2, 0] if dim == 0 else [0, 3, side - 1]
    return torch.zeros(side).index_put_((torch.tensor(kept),), torch.tensor([4.0, -1.0, 0.5]))


def _expanded(vector, dim):
    return vector.unsqueeze(dim).expand(len(vector), len(vector))


@over("multiply", MULTIPLICATIONS)
@over("layout", [COO, CSR])
@over("side", SIDES)
@over("dim", [0, 1])
def test_a_custom_function_below_an_expanded_factor_runs(dim, side, layout, multiply):
    gains = torch.ones(side, requires_grad=True)
    product = multiply(_corners(side, layout), _expanded(Reversed.apply(gains), dim))
    product.values().sum().backward()
    assert_stands_for(gains.grad, -_sums(side, dim))


class _ReversedView(Reversed):
    @staticmethod
    def forward(ctx, t):
        return t.view(t.shape)


@over("multiply", MULTIPLICATIONS)
@over("side", SIDES)
@over("where", ["below", "above"])
def test_a_custom_function_that_returns_a_view_runs(where, side, multiply):
    gains = torch.ones(side, requires_grad=True)
    if where == "below":
        factor = _expanded(_ReversedView.apply(gains), 0)
    else:
        factor = _ReversedView.apply(_expanded(gains, 0))
    multiply(_corners(side, COO), factor).values().sum().backward()
    assert_stands_for(gains.grad, -_sums(side, 0))


@over("multiply", MULTIPLICATIONS)
@over("side", SIDES)
@over("hooked", ["view", "expansion"])
def test_a_hook_on_the_way_to_an_expanded_factor_runs(hooked, side, multiply):
    gains = torch.ones(side, requires_grad=True)
    view = gains[None]
    expansion = view.expand(side, side)
    (view if hooked == "view" else expansion).register_hook(lambda grad: grad * 3)
    multiply(_corners(side, COO), expansion).values().sum().backward()
    assert_stands_for(gains.grad, 3 * _sums(side, 0))


# Of a bias, a sparse matrix and a dense one, all square.
CALLS = {
    "sparse.mm": lambda y, a, x: torch.sparse.mm(a, x),
    "sparse.mm reversed": lambda y, a, x: torch.sparse.mm(x, a),
    "sparse.addmm": torch.sparse.addmm,
    "to_dense": lambda y, a, x: a.to_dense(),
    "ops.spmm": lambda y, a, x: ops.spmm(a, x),
    "ops.spmm amax": lambda y, a, x: ops.spmm(a, x, "amax"),
    "ops.add": lambda y, a, x: ops.add(a, x),
    "ops.mul": lambda y, a, x: ops.to_dense(ops.mul(a, x)),
    "ops.coalesce": lambda y, a, x: ops.to_dense(ops.coalesce(a)),
    "ops.sddmm": lambda y, a, x: ops.to_dense(ops.sddmm(a.detach(), x, y)),
    "torch.ops": lambda y, a, x: torch.ops.sparsefix.spmm(a, x),
    "addmm in the mode": in_mode(lambda y, a, x: torch.addmm(y, a, x)),
}


def _learnable(layout, dtype=torch.float32):
    y, x = (torch.rand(SIDE, SIDE, dtype=dtype) + 1 for _ in range(2))
    return [tensor.requires_grad_() for tensor in (y, sparse(layout, dtype), x)]


@over("call", CALLS)
@over("layout", LAYOUTS)
def test_no_gradient_in_gives_none_out(call, layout):
    leaves = _learnable(layout)
    NoGradient.apply(call(*leaves)).sum().backward()
    assert [leaf.grad is None for leaf in leaves] == [True] * 3


def test_an_optimizer_leaves_alone_what_got_no_gradient():
    x = features().requires_grad_()
    optimizer = torch.optim.AdamW([x], lr=1, weight_decay=0.5)
    NoGradient.apply(torch.sparse.mm(sparse(CSR), x)).sum().backward()
    optimizer.step()
    assert x.equal(features()) and not optimizer.state


@over("name", ["sparse.mm", "sparse.mm reversed", "sparse.addmm", "ops.spmm", "ops.add"])
@over("layout", [COO, CSR])
def test_gradcheck_passes_with_its_default_checks(name, layout):
    leaves = _learnable(layout, torch.float64)
    assert gradcheck(CALLS[name], leaves, masked=True)


@over("name", ["sparse.mm", "sparse.addmm", "ops.spmm", "ops.mul"])
@over("layout", [COO, CSR])
@over("reentrant", [False, True])
@over("watched", ["forward", "backward", "both"])
def test_checkpointing_works_under_a_dispatch_mode(watched, reentrant, layout, name):
    def during(phase):
        counting = watched in (phase, "both")
        return FlopCounterMode(display=False) if counting else contextlib.nullcontext()

    def layer(x):
        return CALLS[name](x, a, x).sin()

    a, x = sparse(layout), (features(width=SIDE) / 8).requires_grad_()
    (want,) = torch.autograd.grad(layer(x).sum(), x)
    with during("forward"):
        loss = checkpoint(layer, x, use_reentrant=reentrant).sum()
    with during("backward"):
        loss.backward()
    torch.testing.assert_close(x.grad, want)


@over("source", [COO, CSR, CSC])
@over("target", [COO, CSR, CSC])
def test_a_second_derivative_through_a_conversion_is_right_or_refused(source, target):
    """The first derivative is 0 at the entry that equals the offset, and the second is not."""
    a, offset = sparse(source).requires_grad_(), torch.full((SIDE, SIDE), 3.0)
    try:
        loss = (offset - a.to_sparse(layout=target)).pow(2).sum()
        (slope,) = torch.autograd.grad(loss, a, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.to_dense().sum(), a)
    except RuntimeError as error:
        assert "sparse_mode" in str(error)
    else:
        assert curvature.to_dense()[dense() != 0].tolist() == [2.0] * a._nnz()


@over("layout", [CSR, BSR, BSC])
def test_an_unused_product_does_not_disturb_the_gradient_of_a_plain_one(layout):
    alone, beside = (sparse(layout).requires_grad_() for _ in range(2))
    unused = torch.sparse.mm(beside, features())
    for a in (alone, beside):
        (a @ features()).sum().backward()
    assert unused.requires_grad
    assert_stands_for(beside.grad, alone.grad.to_dense())

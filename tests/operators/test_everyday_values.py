"""What the grid cannot say of reductions, elementwise functions, casts, dropout and attention."""

import contextlib
import resource
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from torchsparsefix import sparse_mode

from ..support.samples import (
    COO,
    FORMS,
    PLAIN_FORMS,
    arrays,
    assert_equal,
    dense_of,
    seeded,
    sparse_sample,
)
from .differentiable_calls import CALLS

EDGES = torch.tensor([[0.0, 1, 3], [0, 0, 0], [-2, 0, 6]])
SHAPE = (400_000, 600_000)
each_form = pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
both_layouts = pytest.mark.parametrize("layout", [COO, torch.sparse_csr], ids=str)


def _sample(form, pattern="repeated", shape=(4, 6), device="cpu"):
    return sparse_sample(seeded(form, shape), form, shape, torch.float64, pattern, [], device)


@both_layouts
def test_an_isolated_node_survives_normalisation(layout, device):
    a = EDGES.to(device).to_sparse(layout=layout)
    want = torch.tensor([[0, 0.25, 0.75], [0, 0, 0], [-0.5, 0, 1.5]])
    assert_equal(a / a.sum(1, keepdim=True), want)
    assert_equal(a * a.sum(1).pow(-1).to_dense()[:, None], want)
    assert_equal(a.mean(0), EDGES.mean(0))
    assert_equal(EDGES.to(device)[2:] / a.sum(0, keepdim=True), EDGES[2:] / EDGES.sum(0))


@both_layouts
@pytest.mark.parametrize(
    "call", [torch.exp, lambda a: a == 0, lambda a: ~(a > 0), lambda a: a.clamp(min=1)]
)
def test_moving_zeros_is_dense_for_a_vector_and_refused_for_a_matrix(call, layout):
    assert torch.equal(call(EDGES[:1].to_sparse(layout=layout)), call(EDGES[:1]))
    with pytest.raises(RuntimeError, match=r"to_dense\(\).*values\(\)"):
        call(EDGES.to_sparse(layout=layout))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("function", [torch.max, torch.min])
def test_extremes_come_with_their_first_positions(function, form, device):
    for shape, dim in (((4, 6), 0), ((4, 6), 1), ((2, 4, 6), 0), ((2, 4, 6), 2)):
        if form.holds(shape):
            a = _sample(form, shape=shape, device=device)
            got, want = function(a.tensor, dim), function(a.dense, dim)
            assert_equal(got.values, want.values)
            assert_equal(got.indices, want.indices)


@both_layouts
@pytest.mark.parametrize("context", [contextlib.nullcontext, sparse_mode])
def test_none_is_every_dimension_and_no_operand(layout, context):
    a = EDGES.to_sparse(layout=layout)
    with context():
        assert a.sum(dim=None).item() == a.sum(dim=()).item() == 8
        assert_equal(a.sum(None, keepdim=True), torch.tensor([[8.0]]))
        assert a not in [None]


def test_a_stored_nan_is_the_extreme():
    dense = torch.tensor([[0, torch.nan, 5], [-1, -2, 0]])
    assert_equal(dense.to_sparse_csr().amax(1), dense.amax(1))
    assert dense.to_sparse().argmax(1).tolist() == [1, 2]


def test_a_stored_zero_shares_the_gradient_of_amax_with_unstored_ones():
    a = torch.sparse_coo_tensor([[0, 0], [0, 1]], [0.0, -1.0], (2, 5), requires_grad=True)
    with sparse_mode():
        assert torch.autograd.grad(a.amax(1).sum(), a)[0].values().tolist() == [0.25, 0]
    with pytest.raises(RuntimeError, match="sparse_mode"):
        a.amax(1).sum().backward()


def test_a_cast_that_is_not_linear_sums_repeats_first():
    coo = torch.sparse_coo_tensor([[0, 0, 0], [2, 0, 2]], [0.5, 4.0, 0.5], (1, 3))
    csr = torch.sparse_csr_tensor([0, 3], [2, 0, 2], [0.5, 4.0, 0.5], (1, 3))
    for a in (coo, csr):
        assert dense_of(a.int()).tolist() == [[4, 0, 1]]
        assert arrays(a.double())[-1].tolist() == [0.5, 4.0, 0.5]
    flags = torch.sparse_coo_tensor([[1, 1]], [True, True], (2,))
    assert (dense_of(flags.float()).tolist(), flags.sum().item()) == ([0, 1], 1)


@each_form
@pytest.mark.parametrize("context", [contextlib.nullcontext, sparse_mode])
def test_dropout_draws_once_for_each_position(form, context, device):
    a = _sample(form, shape=(24, 24), device=device)
    leaf = a.tensor.requires_grad_()
    with context():
        dropped = F.dropout(leaf, 0.75)
        assert F.dropout(leaf, 0.75, training=False) is leaf
    kept, is_nonzero = dense_of(dropped) != 0, a.dense != 0
    assert dropped.layout is form.layout and 0.15 < kept.sum() / is_nonzero.sum() < 0.35
    assert_equal(dropped, 4 * a.dense * kept)
    (grad,) = torch.autograd.grad(dropped.to_dense().sum(), leaf)
    assert torch.equal(dense_of(grad)[is_nonzero], 4.0 * kept[is_nonzero].double())


@both_layouts
def test_the_steps_of_dropout_are_stocks_elsewhere(layout):
    a = EDGES.to_sparse(layout=layout)
    assert torch.empty_like(a)._nnz() == (0 if layout is COO else 4)
    with pytest.raises(NotImplementedError, match="bernoulli_"):
        a.bernoulli_(0.5)


@both_layouts
def test_the_fused_dropout_of_a_gpu_has_its_gradient(layout, device):
    a = EDGES.to(device).to_sparse(layout=layout).requires_grad_()
    dropped, mask = torch.native_dropout(a, 0.5, True)
    assert_equal(dropped, 2 * EDGES * dense_of(mask))
    assert_equal(torch.autograd.grad(dropped.to_dense().sum(), a)[0], 2.0 * dense_of(mask))


@both_layouts
def test_the_mode_writes_where_it_is_told_to(layout):
    a, out = (EDGES.to_sparse(layout=layout) for _ in range(2))
    with sparse_mode():
        assert torch.abs(a, out=out) is out
        assert F.leaky_relu(a, 0.5, inplace=True) is a
    assert_equal(out, EDGES.abs())
    assert_equal(a, F.leaky_relu(EDGES, 0.5))


@each_form
def test_a_dense_tensor_takes_a_sparse_mask(form):
    a, x = _sample(form), torch.arange(24.0).view(4, 6)
    want = x.masked_fill(a.dense > 0, -torch.inf)
    assert torch.equal(x.masked_fill(a.tensor > 0, -torch.inf), want)
    assert_equal(torch.where(a.tensor > 0, x, 0), x * (a.dense > 0))
    assert torch.equal(x.masked_fill_(a.tensor > 0, -torch.inf), want)


@each_form
def test_one_pattern_scores_a_batch_with_gradients(form, device):
    a = _sample(form, "unsorted", device=device)
    x, y = (torch.randn(3, *shape, dtype=torch.float64) for shape in ((4, 2), (2, 6)))
    got, want = ([z.clone().requires_grad_() for z in (x, y)] for _ in range(2))
    scores = torch.sparse.sampled_addmm(a.tensor, *(z.to(device) for z in got))
    scores.to_dense().square().sum().backward()
    ((want[0] @ want[1] + a.dense) * a.stored).square().sum().backward()
    torch.testing.assert_close([z.grad for z in got], [z.grad for z in want])


@contextlib.contextmanager
def _memory_cap():
    """Leaves 1 GiB, where the dense matrix would take hundreds even as Booleans."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def _huge(layout, shift=0):
    lines = torch.arange(1000)
    coords = torch.stack([lines * 399, (lines * 599 + shift) % SHAPE[1]])
    return torch.sparse_coo_tensor(coords, lines / 2000 + 0.25, SHAPE).to_sparse(layout=layout)


_HUGE_CALLS = CALLS | {
    "div by column": lambda a, b, row: a / row[: SHAPE[0], None],
    "sampled_addmm": lambda a, b, row: torch.sparse.sampled_addmm(
        a, row[: SHAPE[0], None], row[None]
    ),
    "dropout": lambda a, b, row: F.dropout(a),
}
_WITHOUT_GRADIENT = [
    *(lambda a, b, f=f: f(a, 1) for f in (torch.argmax, torch.argmin, torch.any, torch.all)),
    *(lambda a, b, f=f: f(a, b) for f in (torch.gt, torch.lt, torch.ne, torch.logical_xor)),
    *(torch.equal, torch.allclose, torch.logical_and, torch.logical_or),
    lambda a, b: (a >= 0.5) & (b <= -1) | (a == 0.25) ^ (a.long() != 0),
    lambda a, b: (a // 0.125).count_nonzero(0),
]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the cap needs /proc")


@on_linux
@pytest.mark.parametrize("layout", [COO, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_no_call_forms_a_dense_matrix(layout):
    a, b, row = _huge(layout), _huge(layout, 1), torch.ones(SHAPE[1])
    with _memory_cap():
        for call in _WITHOUT_GRADIENT:
            call(a, b)
        for name, call in _HUGE_CALLS.items():
            want = arrays(call(a, b, row))[-1]
            leaf = a.clone().requires_grad_()
            with sparse_mode():
                got = call(leaf, b, row)
                (grad,) = torch.autograd.grad(got.sum(), leaf)
            assert (grad.layout, grad._nnz()) == (layout, 1000), name
            if name != "dropout":
                torch.testing.assert_close(arrays(got)[-1], want)


@on_linux
@both_layouts
@pytest.mark.parametrize(
    "call", [torch.mean, torch.trace, lambda a: a.max(1).values, lambda a: a.sum(1).to_dense()]
)
def test_a_huge_dense_gradient_is_refused(call, layout):
    with _memory_cap(), pytest.raises(RuntimeError, match="sparse_mode"):
        call(_huge(layout).requires_grad_()).sum().backward()


def test_degrees_that_repeat_are_summed_in_their_own_dtype():
    a = torch.sparse_csr_tensor([0, 2], [0, 0], torch.tensor([100, 100], dtype=torch.int8), (1, 1))
    torch.testing.assert_close(a.deg2rad().to_dense(), torch.tensor([[-56.0]]).deg2rad())

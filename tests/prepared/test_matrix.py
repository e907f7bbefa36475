"""A prepared matrix: how it is made, what it owns, and how it behaves as a tensor."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torchsparsefix import Prepared, ops, prepare, sparse_mode, unpatched

from ..support.samples import (
    DTYPES,
    FORMS,
    PATTERNS,
    PLAIN_FORMS,
    arrays,
    assert_canonical,
    assert_equal,
    assert_stores,
    block_of,
    dense_of,
    seeded,
    sparse_sample,
)
from .common import BLOCKS, CSR, dense_with, is_prepared, matrix, randn


@pytest.mark.parametrize("form", [x for x in FORMS if x.holds((4, 6))], ids=str)
def test_any_matrix_becomes_canonical_rows_with_its_blocks(form, device):
    rng = seeded(form)
    for dtype in DTYPES:
        for pattern in PATTERNS:
            a = sparse_sample(rng, form, (4, 6), dtype, pattern, device=device)
            p = prepare(a.tensor)
            assert isinstance(p, torch.Tensor) and (p.shape, p.dtype) == ((4, 6), dtype)
            assert block_of(p) == form.block and prepare(p) is p
            for q, dense, stored in ((p, a.dense, a.stored), (p.t(), a.dense.T, a.stored.T)):
                assert_canonical(q)
                assert_stores(q, stored)
                assert_equal(q, dense)
                assert_equal(q.to_dense(), dense)


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_no_write_to_an_index_array_reaches_it(form):
    a = sparse_sample(seeded(form), form, (6, 6), torch.float64, "sorted", ["int32"])
    p, x = prepare(a.tensor), randn(6, 2)
    results = [p, p.t(), p * 2, p @ p, p + a.tensor, ops.eliminate_zeros(p), p.coalesce()]
    results += [p.to_sparse(), p.to_sparse_csr(), p.to_sparse_csc(), p.t().to_sparse_csr()]
    results += [p[1:], p[:, :], *p.__reduce_ex__(2)[1]]
    results += [] if form.block else [torch.ops.aten._to_sparse_csc(p)]
    for tensor in (a.tensor, *results):
        for index in arrays(tensor)[:-1]:
            index.numpy()[...] = 10**9
    assert_close((p @ x, p.t() @ x), (a.dense @ x, a.dense.T @ x))


def test_changed_values_show_in_every_view_and_the_source_is_apart():
    a = torch.tensor([[1.0, 2.0], [0.0, 3.0]]).to_sparse_csr()
    p, x = prepare(a), torch.tensor([1.0, 10.0])
    values = p.values().clone()
    views = p.t(), p.with_values(values).t()
    assert [(q @ x).tolist() for q in views] == [[1, 32]] * 2
    p.values().numpy()[1] = values.numpy()[1] = 5
    a.values().zero_()
    assert [(q @ x).tolist() for q in views] == [[1, 35]] * 2


class Primitives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "sparsefix":
            self.calls.append((func._opname, args))
        return func(*args, **kwargs or {})


def test_a_step_checks_nothing_and_transposes_once():
    p, x = matrix()[0], randn(6, 3, requires_grad=True)
    with Primitives() as seen:
        for _ in range(2):
            (p @ x).sum().backward()
    assert [name for name, _ in seen.calls] == ["_spmm", "_gather", "_spmm"] * 2
    products = [args for name, args in seen.calls if name == "_spmm"]
    assert all(args[1].dtype is torch.int32 and args[6] & 7 == 7 for args in products)
    assert products[1][1] is products[3][1] and not products[1][5]


BAD = {
    "col_indices": lambda: torch.sparse_csr_tensor([0, 1, 2], [0, 7], [1.0, 2.0], (2, 3)),
    "crow_indices": lambda: torch.sparse_csr_tensor([0, 3, 2], [0, 1], [1.0, 2.0], (2, 3)),
    "indices": lambda: torch.sparse_coo_tensor([[0], [-1]], [1.0], (2, 3), is_coalesced=True),
    "2-D sparse matrix, not torch.strided": lambda: torch.eye(2),
    "2-D sparse matrix, not torch.sparse_coo": lambda: torch.ones(2, 2, 2).to_sparse(),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_input_is_named(fault):
    with pytest.raises(RuntimeError, match=f"prepare: argument 'a' .*{fault}"):
        prepare(BAD[fault]())


def test_bad_values_and_bad_partners_are_named():
    p, _ = matrix((2, 2))
    with pytest.raises(RuntimeError, match="'values' must have shape"):
        p.with_values(torch.ones(9))
    with pytest.raises(RuntimeError, match="argument 'other' is not a valid sparse tensor"):
        p @ BAD["col_indices"]().double()


def test_sizes_beyond_int32_keep_wide_indices():
    p = prepare(torch.sparse_coo_tensor([[1], [2**40 - 1]], [3.0], (2, 2**40)))
    assert (p * 2).col_indices().tolist() == [2**40 - 1]


CALLS = {
    "matrix": lambda a, x: a @ x,
    "vector": lambda a, x: a @ x[:, 0],
    "batch": lambda a, x: a.t() @ torch.stack([x, x * x]),
    "reversed": lambda a, x: x.T @ a,
    "linear": lambda a, x: F.linear(x.T[None], a, x[:, 0]),
    "twice": lambda a, x: torch.addmm(x, a, a.T @ x, alpha=2),
    "sum": lambda a, x: ((a + a * 2) * a) @ x,
    "cast": lambda a, x: a.to(torch.complex128).clone() @ x.to(torch.complex128),
    "square": lambda a, x: (a @ a).to_dense() @ x,
    "with its transpose": lambda a, x: (a + a.t()).to_dense() @ x,
    "plain": lambda a, x: ops.spmm(a.to_sparse_csr(), x) if is_prepared(a) else a @ x,
    "COO": lambda a, x: ops.spmm(a.to_sparse(), x) if is_prepared(a) else a @ x,
    "checkpoint": lambda a, x: checkpoint(torch.matmul, a, x, use_reentrant=False),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("form", [CSR, BLOCKS], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_gradients_are_the_dense_ones(name, form, dtype, device):
    p, _ = matrix((6, 6), form, dtype, device=device)
    x = torch.randn(6, 3, dtype=dtype, device=device)
    leaves = p.values().clone().requires_grad_(), x.requires_grad_()

    def gradients(a):
        out = CALLS[name](a, x)
        first = torch.autograd.grad(out.abs().square().sum(), leaves, create_graph=True)
        return out, first, torch.autograd.grad(sum(g.abs().square().sum() for g in first), leaves)

    assert_close(gradients(p.with_values(leaves[0])), gradients(dense_with(p, leaves[0])))


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_gradient_reaches_the_source_unpatched_and_in_the_mode(form):
    a, x = sparse_sample(seeded(form), form, (4, 6), torch.float64, "repeated", []), randn(6, 2)
    for context in (unpatched, sparse_mode):
        leaf = a.tensor.clone().requires_grad_()
        with context():
            (grad,) = torch.autograd.grad((prepare(leaf) @ x).sum(), leaf)
        assert grad.layout is form.layout
        assert_close(dense_of(grad), x.sum(1) * a.stored)


ON_A_HUGE_MATRIX = {
    "rows": lambda p: p[torch.arange(0, p.shape[0], 2)],
    "symmetrised": lambda p: p + p.t(),
    "square": lambda p: p @ p,
    "triu": lambda p: p.triu(),
    "cat": lambda p: torch.cat([p, p]),
    "hstack": lambda p: torch.hstack([p, p]),
    "normalised": lambda p: p / p.sum(1, keepdim=True),
    "ATen's overload": torch.ops.aten.trace.default,
    "ATen's conversion": torch.ops.aten._to_sparse_csc.default,
    "special": torch.special.expm1,
    "to_sparse": lambda p: p.to_sparse(),
    "to_sparse_csc": lambda p: p.to_sparse_csc(),
    "to_sparse_bsr": lambda p: p.to_sparse_bsr((2, 2)),
}


@pytest.mark.parametrize("name", ON_A_HUGE_MATRIX)
def test_no_gradient_is_dense(name):
    """The large matrix's dense gradient would take 2 TB."""
    gradients, indices = [], [[0, 0, 1, 2], [1, 3, 0, 2]]
    for side in (4, 2**19):
        p = prepare(torch.sparse_coo_tensor(indices, [1.0, 2, 3, 4], (side, side)))
        values = p.values().clone().requires_grad_()
        ON_A_HUGE_MATRIX[name](p.with_values(values)).sum().backward()
        gradients.append(values.grad)
    assert_close(*gradients)


def test_the_class_is_public_and_cannot_be_called():
    assert type(matrix()[0]) is Prepared
    with pytest.raises(TypeError, match="use torchsparsefix.prepare"):
        Prepared(torch.eye(2))


def test_a_leaf_accumulates_a_prepared_gradient_and_sgd_trains_it():
    (p, dense), x = matrix(), randn(6, 2)
    p, seen = torch.nn.Parameter(p), []
    p.register_hook(seen.append)
    for _ in range(2):
        ((p @ x).sum() + p.values().sum()).backward()
    want = 2 * (x.sum(1) + 1) * (dense != 0)
    assert is_prepared(p.grad) and len(seen) == 2
    assert_close((p.grad.to_dense(), seen[0].to_dense()), (want, want / 2))
    torch.optim.SGD([p], lr=0.5, momentum=0.9).step()
    assert_close(p.to_dense(), dense - want / 2)


def test_results_on_the_same_pattern_stay_prepared():
    p, _ = matrix((6, 6))
    x = randn(6, 6)
    kept = [p * 2, 2 * p, p * x, p.relu(), p + p * 2, p * p, p.float(), p.clone(), p.mT, p.detach()]
    kept += [ops.sddmm(p, x, x), ops.mul(p, 3), torch.ops.sparsefix.mul(p, x), p.transpose(0, 1)]
    kept += [p / 2, -p, p.sqrt(), p > 1, torch.sparse.softmax(p, 1)]
    assert [is_prepared(q) for q in kept] == [True] * len(kept)
    for q in (p @ p, p + p.t()):
        assert type(q) is torch.Tensor and q.crow_indices().dtype is torch.int64


def test_a_write_keeps_the_pattern_or_changes_nothing():
    p, dense = matrix((6, 6))
    view = p.t()
    p *= 2
    p.add_(p, alpha=2)
    for write, message in (
        (lambda: p.add_(p.t()), "could change the pattern"),
        (lambda: p.t_(), "could change the pattern"),
        (lambda: p.__setitem__((0, 0), 1), "could change the pattern"),
        (lambda: p[1:3].mul_(2), "is a slice"),
        (lambda: p[1].zero_(), "is a slice"),
        (lambda: p.mul_(1j), "can't be cast"),
        (lambda: p.mul_(randn((), requires_grad=True)), "autograd cannot record"),
        (lambda: torch.mul(p, 2, out=p), "cannot be the destination"),
        (lambda: setattr(p, "data", p * 2), "cannot be assigned"),
    ):
        with pytest.raises(RuntimeError, match=message):
            write()
    assert_close(view.to_dense(), 6 * dense.T)
    assert_close(dense.clone().add_(p), 7 * dense)


def test_a_write_before_the_backward_pass_is_noticed():
    p, x = matrix()[0], randn(6, 2, requires_grad=True)
    out = (p @ x).sum()
    p.values().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


def test_autocast_lowers_the_product_and_keeps_the_gradient_dtype():
    p, _ = matrix(dtype=torch.float32)
    v, x = p.values().clone().requires_grad_(), torch.randn(6, 2)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = p.with_values(v) @ x, dense_with(p, v) @ x
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.sum(), v) for y in (got, want)), rtol=0.02, atol=0.02)


def test_pattern_made_in_inference_mode_serves_training():
    with torch.inference_mode():
        p, dense = matrix()
        p.t() @ randn(4, 2)
    x = randn(6, 2, requires_grad=True)
    (p @ x).sum().backward()
    assert_close(x.grad[:, 0], dense.sum(0))


def test_a_tangent_outside_torch_func_is_refused():
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="torch.func.jvp"):
        matrix()[0] @ forward_ad.make_dual(randn(6, 2), randn(6, 2))


def test_as_a_buffer_it_follows_casts_moves_copies_and_checkpoints():
    (p, dense), module = matrix(), torch.nn.Module()
    module.register_buffer("graph", p)
    twin = copy.deepcopy(module)
    p.values().zero_()
    assert_close(twin.graph.to_dense(), dense)
    assert_close(twin.float().graph.to_dense(), dense.float())
    module.load_state_dict(twin.state_dict())
    assert_close(p.to_dense(), dense.float().double())
    other, other_dense = matrix(seed=1)
    module.load_state_dict({"graph": other})
    assert_close(module.graph.t().to_dense(), other_dense.T)
    assert repr(twin.to("meta").graph) == (
        "prepared(size=(4, 6), nnz=8, dtype=torch.float32, device='meta')"
    )
    with pytest.raises(NotImplementedError, match="meta tensor"):
        twin.to_empty(device="cpu")


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GraphConv", "GATConv"])
def test_pytorch_geometric_takes_it_as_adj_t(name):
    layer = getattr(pytest.importorskip("torch_geometric.nn"), name)(3, 2).double()
    p, x = matrix((6, 6))[0], randn(6, 3, requires_grad=True)
    got, want = (layer(x, a) for a in (p, p.to_sparse_csr()))
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))


def test_the_mode_and_the_overrides_change_nothing_about_its_views():
    p, dense = matrix()
    with sparse_mode():
        views = p.t(), p.mT, p.T, p.transpose(0, 1), p.permute(1, 0)
        rows = p[1:3]
    p.values().mul_(2)
    for view in views:
        assert is_prepared(view)
        assert_close(view.mul_(1).to_dense(), 2 * dense.T)
    assert rows.shape == (2, 6) and not is_prepared(rows)

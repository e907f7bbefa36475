"""Prepared matrices under `torch.compile` and `torch.func`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close

from torchsparsefix import compat, ops, prepare
from torchsparsefix.nn import SparseLinear

from .common import BLOCKS, CSR, A, B, dense_with, is_prepared, matrix, randn


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def traced(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def spellings(a, x, is_dense=False):
    """Takes a 6 x 6 matrix, prepared or dense."""
    batch = torch.stack([x, x.sin()])
    return (
        a @ x
        + (x.T @ a.mT).T
        + a.t() @ x.cos()
        + torch.mm(a * 2, x)
        + (a @ x[:, 0])[:, None]
        + (a.T @ batch).sum(0)
        + F.linear(batch.mT, a, x[:, 1]).sum(0).T
        + (a * x[:, :1]).relu() @ x
        + (a if is_dense else a.to_dense())[:, :3]
    )


def with_gradients(function, *leaves):
    out = function(*leaves)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("form", [CSR, BLOCKS], ids=str)
def test_every_spelling_compiles_with_dense_gradients(form):
    p, _ = matrix((6, 6), form)
    leaves = p.values().clone().requires_grad_(), randn(6, 3, requires_grad=True)
    want = with_gradients(lambda v, x: spellings(dense_with(p, v), x, True), *leaves)
    closure = traced(lambda v, x: spellings(p.with_values(v), x))
    assert_close(with_gradients(closure, *leaves), want)


def test_gradient_reaches_the_values_of_an_argument_and_of_a_result():
    p, _ = matrix((6, 6))
    leaves = p.values().clone().requires_grad_(), randn(6, 3, requires_grad=True)

    def inner(a, x):
        scaled = a * 3
        return scaled, scaled @ x

    def outer(inner, a, x):
        scaled, y = inner(a, x)
        assert is_prepared(scaled) == is_prepared(a)
        return scaled.t() @ y

    got = with_gradients(lambda v, x: outer(traced(inner), p.with_values(v), x), *leaves)
    assert_close(got, with_gradients(lambda v, x: outer(inner, dense_with(p, v), x), *leaves))


def test_compiled_code_sees_new_values_and_other_patterns():
    product = traced(lambda a, x: a.t() @ (a @ x))
    for seed, shape in enumerate([(4, 6), (4, 6), (7, 5), (9, 8)]):
        p, dense = matrix(shape, seed=seed)
        x = randn(shape[1], 2)
        assert_close(product(p, x), dense.T @ dense @ x)
        p.values().mul_(2)
        assert_close(product(p, x), 4 * dense.T @ dense @ x)


def test_ops_reductions_and_attention_compile():
    p, _ = matrix((6, 6))

    def function(v, x):
        a, heads = p.with_values(v), torch.stack([x, x.cos()])
        scores = ops.sddmm(a, x, x.T)
        attended = F.scaled_dot_product_attention(heads, heads, heads, attn_mask=a)
        return ops.spmm(a, x, "amax") + torch.sparse.mm(scores, x, "mean") + attended

    leaves = p.values().clone().requires_grad_(), randn(6, 3, requires_grad=True)
    assert_close(with_gradients(traced(function), *leaves), with_gradients(function, *leaves))


def test_inductor_trains_a_model_with_a_buffer_and_a_sparse_layer():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("graph", matrix((6, 6))[0])
            self.layer = SparseLinear(matrix((4, 6))[0], randn(4))

        def forward(self, x):
            return self.graph @ self.layer(self.graph.t() @ x)

    model, x = Model().float(), torch.randn(6, 6, requires_grad=True)
    leaves = x, *model.parameters()
    compiled = torch.compile(model, fullgraph=True)
    assert_close(*(with_gradients(lambda *_, m=m: m(x), *leaves) for m in (compiled, model)))


@pytest.mark.sweep
def test_a_stored_graph_for_one_pattern_does_not_serve_two(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    p, q, x = prepare(A.to_sparse()), prepare(B.to_sparse()), torch.randn(4, 2)
    for second in (p * 2, q, copy.deepcopy(p), q * 2):
        torch.compiler.reset()  # which leaves only what another process would find on disk
        counters.clear()
        product = torch.compile(lambda p, q, x: q @ (p @ x), fullgraph=True)
        assert_close(product(p, second, x), second.to_dense() @ A @ x)
    if torch.__version__ >= "2.13":
        assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_compiled_copies_of_a_layer_follow_their_own_patterns():
    first = SparseLinear(A)
    model, x = torch.nn.Sequential(first, copy.deepcopy(first)), torch.randn(3, 4)
    compiled = traced(model)
    assert_close(compiled(x), x @ A.T @ A.T)
    model[1].load_state_dict(SparseLinear(B).state_dict())
    assert_close(compiled(x), x @ A.T @ B.T)
    first.rewire(B)
    assert_close(compiled(x), x @ (A * B.sign()).T @ B.T)
    first.col_indices[0] = 99
    with pytest.raises(RuntimeError, match="buffers hold no valid pattern"):
        compiled(x)


@pytest.mark.sweep
def test_a_compiled_layer_trains_while_its_pattern_shrinks():
    layer, x = SparseLinear(torch.rand(4, 4)), torch.randn(3, 4)
    compiled = traced(layer)
    for diagonal in (-2, -1, 0, 1):
        layer.rewire(torch.ones(4, 4).triu(diagonal))
        found = (with_gradients(lambda _, m=m: m(x), layer.values) for m in (compiled, layer))
        assert_close(*found)


@pytest.mark.sweep
def test_rows_are_normalised_in_one_graph():
    def mean(a, x):
        return (a / a.sum(1, keepdim=True)) @ x

    p, x = prepare((A + B).to_sparse()), torch.randn(4, 2)
    assert_close(traced(mean)(p, x), mean(A + B, x))


def _loss(function):
    return lambda v, x: function(v, x).square().sum()


TRANSFORMS = {
    "grad": lambda f, v, x: torch.func.grad(_loss(f), (0, 1))(v, x),
    "jacrev": lambda f, v, x: torch.func.jacrev(f, (0, 1))(v, x),
    "jvp": lambda f, v, x: torch.func.jvp(f, (v, x), (v.cos(), x.sin())),
    "vmap of x": lambda f, v, x: torch.vmap(f, (None, 2))(v, torch.stack([x, x.exp()], 2)),
    "vmap of values": lambda f, v, x: torch.vmap(f, (0, None))(torch.stack([v, v.exp()]), x),
    "per-sample grad": lambda f, v, x: torch.vmap(torch.func.grad(_loss(f)), (None, 0))(
        v, torch.stack([x, x.exp()])
    ),
    "hessian": lambda f, v, x: torch.func.hessian(_loss(f), 1)(v, x),
}


@pytest.mark.parametrize("form", [CSR, BLOCKS], ids=str)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_gives_the_dense_result(name, form):
    p, _ = matrix((6, 6), form)
    arguments = p.values().clone(), randn(6, 3)
    got = TRANSFORMS[name](lambda v, x: spellings(p.with_values(v), x), *arguments)
    want = TRANSFORMS[name](lambda v, x: spellings(dense_with(p, v), x, True), *arguments)
    assert_close(got, want)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_of_attention_amax_and_compat_spmm(name):
    p, dense = matrix((6, 6))
    stored, index = dense != 0, dense.nonzero().T

    def ours(v, x):
        a = p.with_values(v)
        attended = F.scaled_dot_product_attention(x, x, x, attn_mask=a)
        return attended + ops.spmm(a, x, "amax") + compat.spmm(index, v, 6, 6, x)

    def theirs(v, x):
        a, is_filled = dense_with(p, v), stored.any(1, keepdim=True)
        scores = (x @ x.T / 3**0.5 + a).masked_fill(~stored & is_filled, -torch.inf)
        best = (a[:, :, None] * x).masked_fill((~stored & is_filled)[:, :, None], -torch.inf)
        return (scores.softmax(1) @ x + best.amax(1)) * is_filled + a @ x

    arguments = p.values().clone(), randn(6, 3)
    assert_close(TRANSFORMS[name](ours, *arguments), TRANSFORMS[name](theirs, *arguments))


def test_matrix_may_be_an_argument_of_the_transformed_function():
    (p, dense), x = matrix(), randn(6, 3)
    gradient = torch.func.grad(lambda x, a: (a.t() @ (a @ x)).square().sum())
    assert_close(gradient(x, p), gradient(x, dense))


def test_transposition_first_needed_under_a_transform_outlives_it():
    (p, dense), x = matrix(), randn(4, 3)
    torch.func.grad(lambda x: (p.t() @ x).sum())(x)
    assert_close(traced(lambda x: p.t() @ x)(x), dense.T @ x)


def test_ordinary_autograd_passes_through_vmap():
    (p, _), x = matrix(), randn(5, 6)
    v = p.values().clone().requires_grad_()
    got, want = (
        with_gradients(lambda v, a=a: torch.vmap(lambda row: a @ row)(x), v)
        for a in (p.with_values(v), dense_with(p, v))
    )
    assert_close(got, want)


def test_a_new_pattern_is_refused_under_a_transform():
    p, _ = matrix((6, 6))
    with pytest.raises(NotImplementedError, match="torch.func cannot"):
        torch.func.grad(lambda v: (p.with_values(v) @ p).to_dense().sum())(p.values())

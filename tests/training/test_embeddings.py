"""The sparse gradients of embeddings and embedding bags, against dense formulas."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchsparsefix

from ..support.profiling import primitives_run_by
from ..support.settings import threads, without_fast_paths

ROWS = 20


def lookups(count, dtype=torch.int64):
    """Ids with repeats, and the starts of bags of which the first is empty."""
    starts = torch.randint(count + 1, (count // 4 + 2,)).sort().values
    starts[:2] = 0
    return torch.randint(ROWS, (count,), dtype=dtype), starts.to(dtype)


def expected_gradient(ids, starts, upstream, mode, weights, padding, by_frequency):
    """The transposed matrix of lookups, formed densely, times `upstream`."""
    bags = torch.bucketize(torch.arange(len(ids)), starts, right=True) - 1
    terms = (ids != padding) * (torch.ones(len(ids)) if weights is None else weights).double()
    matrix = terms.new_zeros(len(starts), ROWS).index_put_((bags, ids), terms, accumulate=True)
    if mode == "mean":
        matrix /= matrix.sum(1, keepdim=True).clamp_min(1)
    if by_frequency:
        matrix /= ids.bincount(minlength=ROWS).clamp_min(1)
    return matrix.T @ upstream.double()


@pytest.mark.sampled(16)
@pytest.mark.parametrize("route", [contextlib.nullcontext, without_fast_paths])
@pytest.mark.parametrize("by_frequency", [False, True])
@pytest.mark.parametrize("padding", [None, 0, 7, ROWS - 1])
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
def test_the_gradient_of_a_bag_is_the_transposed_product(mode, padding, by_frequency, route):
    for count, width, index_dtype in (
        (0, 3, torch.int64),
        (3, 1, torch.int32),
        (9000, 70, torch.int64),
    ):
        ids, starts = lookups(count, index_dtype)
        table = torch.randn(ROWS, width, dtype=torch.float64, requires_grad=True)
        weights = torch.randn(count).double() if mode == "weighted" else None
        how = "mean" if mode == "mean" else "sum"
        out = F.embedding_bag(
            ids, table, starts, None, 2, by_frequency, how, True, weights, False, padding
        )
        upstream = torch.randn(width, len(starts)).double().T
        with route(), threads(2):
            (found,) = torch.autograd.grad(out, table, upstream)
        expected = expected_gradient(ids, starts, upstream, mode, weights, padding, by_frequency)
        assert_close(found.to_dense(), expected)
        if route is contextlib.nullcontext:
            assert found._indices()[0].tolist() == sorted({*ids.tolist()} - {padding})


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("form", ["matrix", "last offset", "only padding"])
def test_a_bag_has_the_gradient_that_stock_gives(form, mode, dtype):
    ids, options = torch.randint(ROWS, (4, 3)), {"mode": mode, "sparse": True}
    weights = torch.randn(4, 3, dtype=dtype, requires_grad=True)
    if form == "last offset":
        ids, weights = ids.flatten(), weights.flatten()
        options |= {"offsets": torch.tensor([0, 2, 2, 12]), "include_last_offset": True}
    if form == "only padding":
        ids, options["padding_idx"] = ids * 0, 0
    table = torch.randn(ROWS, 5, dtype=dtype, requires_grad=True)

    def gradients():
        out = F.embedding_bag(
            ids, table, per_sample_weights=weights if mode == "sum" else None, **options
        )
        found = torch.autograd.grad(out.sum(), (table, weights), materialize_grads=True)
        return [x.to_dense() for x in found]

    with torchsparsefix.unpatched():
        expected = gradients()
    assert_close(gradients(), expected, rtol=0.01, atol=0.02)


def test_ids_beyond_the_last_offset_raise_the_error_that_stock_raises():
    bag = torch.nn.EmbeddingBag(ROWS, 4, mode="sum", sparse=True, include_last_offset=True)
    with pytest.raises(IndexError, match="last offset"):
        bag(torch.arange(6), torch.tensor([0, 2, 4])).sum().backward()


def test_only_a_sparse_bag_reaches_our_kernel():
    for is_sparse in (False, True):
        out = torch.nn.EmbeddingBag(ROWS, 4, sparse=is_sparse)(torch.randint(ROWS, (3, 2)))
        assert primitives_run_by(out.sum().backward) == ({"_bag_gradient"} if is_sparse else set())


@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_a_moment_is_read_at_a_gradient_as_stock_reads_it(sparse_dim):
    moment, mask = torch.randn(3000, 7), (torch.rand(3000, 7) < 0.2).float().to_sparse(sparse_dim)
    with torchsparsefix.unpatched():
        expected = moment.sparse_mask(mask)
    with threads(2):
        found = moment.sparse_mask(mask)
    assert found.is_coalesced() and torch.equal(found.indices(), expected.indices())
    assert torch.equal(found.values(), expected.values())
    assert primitives_run_by(lambda: moment.sparse_mask(mask)) == {"_fast_mask"}


def test_the_backward_operator_of_a_bag_is_still_differentiable():
    grad, ids = torch.ones(1, 2, requires_grad=True), torch.tensor([1, 1])
    arguments = ids, ids[:1] * 0, ids * 0, ids[:1] * 2, ROWS, False, 0, None
    torch.ops.aten._embedding_bag_sparse_backward(grad, *arguments).to_dense().sum().backward()
    assert grad.grad.tolist() == [[2, 2]]


@pytest.mark.parametrize("shape", [(), (0,), (6, 9)])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_scaling_by_frequency_gives_the_dense_gradient(shape, padding, index_dtype):
    ids, table = (
        torch.randint(ROWS, shape, dtype=index_dtype),
        torch.randn(ROWS, 4, requires_grad=True),
    )
    found = []
    for is_sparse in (True, False):
        out = F.embedding(ids, table, padding, scale_grad_by_freq=True, sparse=is_sparse)
        found += torch.autograd.grad(out.sin().sum(), table)
    assert found[0].is_sparse
    assert_close(found[0].to_dense(), found[1])

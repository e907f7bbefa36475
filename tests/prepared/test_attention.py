"""Attention with a sparse mask, against dense attention with the same mask."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from torchsparsefix import prepare, sparse_mode

from ..support.samples import COO, PLAIN_FORMS, Form, dense_of, seeded, sparse_sample
from .common import matrix, randn

attention = F.scaled_dot_product_attention


def dense_mask(sample):
    if sample.dense.dtype is torch.bool:
        return sample.dense
    return sample.dense.masked_fill(~sample.stored, -torch.inf)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float64], ids=str)
@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("is_prepared", [True, False])
def test_values_and_gradients_are_the_dense_ones(is_prepared, form, dtype, device):
    rng = seeded(form, dtype)
    sums_repeats = is_prepared or form.layout is COO  # a GPU's gradient trusts the others
    for pattern, heads, options in (
        ("single", (), {}),
        ("empty", (2,), {}),
        ("repeated" if sums_repeats else "sorted", (2, 3), {"scale": 40.0}),
        ("unsorted", (2, 2), {"enable_gqa": True}),
    ):
        mask = sparse_sample(rng, form, (4, 6), dtype, pattern, [], device)
        query_heads = (2, 4) if "enable_gqa" in options else heads
        shapes = (*query_heads, 4, 5), (*heads, 6, 5), (*heads, 6, 2)
        leaves = [randn(shape, device=device, requires_grad=True) for shape in shapes]
        sparse, dense = (
            x.clone().to(device).requires_grad_(dtype.is_floating_point)
            for x in (mask.tensor, dense_mask(mask))
        )
        if is_prepared:
            got = attention(*leaves, attn_mask=prepare(sparse), **options)
        else:
            got = sparse_mode()(attention)(*leaves, sparse, **options)
        want = attention(*leaves, dense, **options)
        assert_close(got, want)
        got, want = (
            torch.autograd.grad(y.square().sum(), leaves + [m] * m.requires_grad)
            for y, m in ((got, sparse), (want, dense))
        )
        assert_close([*map(dense_of, got)], [*map(dense_of, want)])


@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (2, 1, 4, 6), (3, 1, 6), (1, 6)])
def test_a_plain_mask_broadcasts(shape):
    mask = sparse_sample(seeded(shape), Form(COO), shape, torch.float64, "repeated", [])
    q, k, v = randn(2, 3, 4, 5), randn(2, 1, 6, 5), randn(6, 2)
    want = attention(q, k, v, dense_mask(mask))
    assert_close(sparse_mode()(attention)(q, k, v, mask.tensor), want)


def test_dropout_zeroes_some_weights_and_scales_the_rest():
    mask, q, v = matrix((30, 30))[0].t(), randn(30, 4), torch.eye(30).double()
    weights, dropped = attention(q, q, v, mask), attention(q, q, v, mask, dropout_p=0.25)
    kept = dropped != 0
    assert 0.6 < kept.sum() / weights.count_nonzero() < 0.9
    assert_close(dropped, weights * kept / 0.75)


def test_autocast_lowers_the_result_and_leaves_a_boolean_mask():
    dense, q = torch.rand(6, 6) < 0.5, torch.randn(2, 6, 4)
    mask = prepare(torch.ones(6, 6).to_sparse()).with_values(dense.flatten())
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(attention(q, q, q, mask), attention(q, q, q, dense), rtol=0.02, atol=0.02)


def test_memory_follows_the_entries():
    """Dense scores would take 640 GB."""
    nodes = torch.arange(400_000)
    index = torch.stack([nodes, nodes.roll(1)])
    mask = prepare(torch.sparse_coo_tensor(index, nodes >= 0))
    x = torch.randn(len(nodes), 2, requires_grad=True)
    out = attention(x, x, x, mask)
    out.sum().backward()
    assert_close((out, x.grad), (x.roll(1, 0), torch.ones_like(x)))


def test_bad_arguments_are_named():
    mask, q, k = matrix()[0], randn(4, 2), randn(6, 2)
    for call, message in (
        (lambda: attention(k, k, k, mask), "do not broadcast"),
        (lambda: attention(q, k, q, mask), "do not fit each other"),
        (lambda: attention(q, k, k.float(), mask), "same dtype"),
        (lambda: attention(q, k, k, mask.long()), "Boolean or floating-point mask"),
        (lambda: attention(q, k, k, mask, is_causal=True), "is_causal"),
        (lambda: attention(mask, k, k), "must be dense"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()

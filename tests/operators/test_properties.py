"""Laws that hold between the operators, on shapes and formats that Hypothesis chooses."""

import random

import pytest
import torch

from torchsparsefix import ops

from ..support.samples import BSC, BSR, COO, CSC, CSR, Form, arrays, assert_equal, sparse_sample

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
seeded = hypothesis.settings(derandomize=True, max_examples=120, deadline=None, database=None)
sizes = st.integers(0, 6)
rings = st.sampled_from([torch.bool, torch.int8, torch.int64, torch.float64, torch.complex64])


def draw_sample(data, shape, dtype):
    layout = data.draw(st.sampled_from([COO, CSR, CSC, BSR, BSC]))
    dense_dim = data.draw(st.integers(0, len(shape) - (0 if layout is COO else 2)))
    block = tuple(
        data.draw(st.sampled_from([edge for edge in (1, 2, 3) if size % edge == 0]))
        for size in shape[: len(shape) - dense_dim][-2:]
        if layout in (BSR, BSC)
    )
    rng = random.Random(data.draw(st.integers(0, 2**32)))
    return sparse_sample(rng, Form(layout, block, dense_dim), shape, dtype)


@seeded
@hypothesis.given(st.data(), st.lists(sizes, max_size=1), sizes, sizes, sizes, rings)
def test_product_distributes_over_sum(data, batch, m, k, n, dtype):
    a = draw_sample(data, (*batch, m, k), dtype).tensor
    b, c = (draw_sample(data, (k, n), dtype).tensor for _ in "bc")
    assert_equal(ops.spmm(a, b + c), (ops.spmm(a, b) + ops.spmm(a, c.to_dense())))


@seeded
@hypothesis.given(st.data(), st.lists(sizes, min_size=2, max_size=4), rings)
def test_add_and_mul_commute_under_broadcasting(data, shape, dtype):
    a, b = (
        draw_sample(data, tuple(data.draw(st.sampled_from([n, n, 1])) for n in shape), dtype)
        for _ in "ab"
    )
    for function in (torch.add, torch.mul):
        assert_equal(function(a.tensor, b.tensor), function(a.dense, b.dense))
        assert_equal(function(b.tensor, a.tensor), function(a.dense, b.dense))


@seeded
@hypothesis.given(st.data(), st.lists(sizes, min_size=2, max_size=4), rings)
def test_coalesce_is_idempotent(data, shape, dtype):
    once = ops.coalesce(draw_sample(data, tuple(shape), dtype).tensor)
    assert all(map(torch.equal, arrays(once), arrays(ops.coalesce(once))))
    assert once.coalesce() is once

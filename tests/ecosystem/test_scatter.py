"""The stand-in for torch_scatter, against a loop over the groups."""

import itertools
import math

import pytest
import torch
from torch import tensor
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from torchsparsefix.compat._stand_ins import groups, segments
from torchsparsefix.compat._stand_ins import scatter as s

BY_GROUP = {"sum": torch.sum, "mean": torch.mean, "min": min, "max": max, "mul": torch.prod}
# The shape of an index for a (2, 6, 3) tensor, along its middle dimension.
INDEX_SHAPES = [(6,), (2, 6), (1, 6, 3), (2, 6, 3), (2, 1, 3)]


@pytest.fixture(autouse=True, params=["torch calls", "primitives"])
def route(request, monkeypatch):
    monkeypatch.setattr(groups, "_FEWEST_NATIVE", 1 if request.param == "primitives" else math.inf)


def looped(function, src, index, size, empty=0):
    index = index[None] if index.dim() == 1 else index
    index = index.view(*index.shape[:2], -1).expand_as(src)
    out = src.new_full((2, size, 3), empty)
    for i, group, k in itertools.product(*map(range, out.shape)):
        if (chosen := index[i, :, k] == group).any():
            out[i, group, k] = function(src[i, chosen, k])
    return out


@pytest.mark.parametrize("shape", INDEX_SHAPES, ids=str)
@pytest.mark.parametrize("reduce", BY_GROUP)
def test_reductions_and_their_gradients(reduce, shape):
    src, index = torch.randn(2, 6, 3, requires_grad=True), torch.randint(4, shape)
    got = s.scatter(src, index.int(), -2, dim_size=5, reduce=reduce)
    want = looped(BY_GROUP[reduce], src, index, 5, reduce == "mul")
    assert_close(got, want)
    assert got.is_contiguous()
    if reduce != "mul":  # whose gradient needs its result
        got.mul_(2), want.mul_(2)
    assert_close(*(torch.autograd.grad(y.sin().sum(), src) for y in (got, want)))


def test_a_sum_goes_into_the_corner_of_a_larger_out():
    src, index = torch.randn(2, 6, 3, requires_grad=True), torch.randint(4, (2, 6, 3))
    out = torch.randn(3, 5, 4)
    want = out.scatter_add(1, index, src)
    assert s.scatter_sum(src, index, -2, out) is out
    assert_close(out, want)
    assert_close(*(torch.autograd.grad(y.sin().sum(), src) for y in (out, want)))


@pytest.mark.parametrize("shape", INDEX_SHAPES[:3], ids=str)
def test_deviation_and_log_sum_exp(shape):
    src, index = torch.randn(2, 6, 3).double() + 1000, torch.randint(3, shape)
    for got, function in (
        (s.scatter_logsumexp(src, index, 1, dim_size=4), lambda x: x.logsumexp(0)),
        (s.scatter_std(src, index, 1, dim_size=4), lambda x: x.std() if len(x) > 1 else 0),
        (s.scatter_std(src, index, 1, None, 4, False), lambda x: x.std(correction=0)),
    ):
        assert_close(got, looped(function, src, index, 4))


def test_softmax_is_within_each_group():
    src, index = tensor([[900.0, 1, 901, -math.inf]]), tensor([0, 2, 0, 2])
    want = tensor([[1 / (1 + math.e), 1, 1 / (1 + 1 / math.e), 0]])
    assert_close(s.scatter_softmax(src, index), want)
    assert_close(s.scatter_log_softmax(src, index), want.log())
    assert s.scatter_logsumexp(src[0, 3:], index[3:]).tolist() == [0, 0, -math.inf]


def test_second_derivatives():
    src = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    index = tensor([3, 0, 3, 1, 0])
    for function in (s.scatter, s.scatter_std, s.scatter_logsumexp, s.scatter_max):
        call = lambda x, f=function: f(x, index, 0)  # noqa: E731
        assert gradcheck(call, src, fast_mode=True) and gradgradcheck(call, src, fast_mode=True)


def test_the_first_extreme_wins_and_masked_groups_count_as_empty():
    src = tensor([2.0, 2, -math.inf, 1, math.nan, 0], requires_grad=True)
    best, place = s.scatter_max(src, tensor([0, 0, 1, 3, 3, 4]))
    assert_close(best, tensor([2, 0, 0, math.nan, 0]), equal_nan=True)
    assert place.tolist() == [0, 6, 6, 4, 5]
    best.sum().backward()
    assert src.grad.tolist() == [1, 0, 0, 0, 1, 1]
    rows = s.scatter_min(tensor([[5, 4], [1, 2]]), tensor([[0, 0], [1, 1]]))
    assert [x.tolist() for x in rows] == [[[4, 0], [0, 1]], [[1, 2], [2, 0]]]


def test_out_takes_part_in_the_reduction_and_in_the_gradient():
    index = tensor([0, 0, 1])
    for reduce, want, to_src, to_out in (
        ("sum", [8, 5, 4], [1, 1, 1], [1, 1, 1]),
        ("mean", [4, 5, 4], [0.5, 0.5, 1], [0.5, 1, 1]),
        ("mul", [10, 4, 4], [10, 2, 4], [5, 1, 1]),
        ("max", [5, 4, 4], [0, 1, 0], [0, 1, 1]),
        ("min", [1, 1, 4], [1, 0, 1], [0, 0, 1]),
    ):
        src, start = (tensor(x, requires_grad=True) for x in ([1.0, 5, 1], [2.0, 4, 4]))
        out = start.clone()
        assert s.scatter(src, index, out=out, reduce=reduce) is out and out.tolist() == want
        out.sum().backward()
        assert (src.grad.tolist(), start.grad.tolist()) == (to_src, to_out)


def test_sums_keep_their_dtype_and_round_once():
    index = torch.zeros(3000, dtype=torch.long)
    with torch.autocast("cpu", torch.bfloat16):
        assert s.scatter_sum(torch.ones(3000), index).tolist() == [3000]
    assert s.scatter_sum(torch.ones(3000).half(), index).tolist() == [3000]
    assert s.scatter_mean(torch.full([3000], 500.0).half(), index).tolist() == [500]
    assert s.scatter_mean(torch.full([3000], 100, dtype=torch.int8), index).tolist() == [100]
    assert s.scatter_sum(tensor([True, True, False]), tensor([0, 0, 1])).tolist() == [True, False]
    odd = tensor([-1, -2]), index[:2]
    assert (s.scatter_mean(*odd).item(), segments.segment_mean_coo(*odd).item()) == (-2, -1)


def test_offsets_may_leave_elements_out_and_differ_by_batch():
    src, indptr = torch.arange(10.0).view(2, 5), tensor([[1, 3, 3], [0, 1, 5]])
    assert segments.segment_csr(src, indptr).tolist() == [[3, 0], [5, 30]]
    assert segments.segment_max_csr(src, indptr)[1].tolist() == [[2, 5], [0, 4]]
    assert segments.segment_csr(src, indptr[1:], reduce="mean").tolist() == [[0, 2.5], [5, 7.5]]
    out = segments.gather_csr(src[:, :2], indptr, torch.full((2, 5), -1.0))
    assert out.tolist() == [[-1, 0, 0, -1, -1], [5, 6, 6, 6, 6]]
    assert segments.gather_csr(src[0, 1:3], indptr[1]).tolist() == [1, 2, 2, 2, 2]
    assert segments.gather_coo(src, tensor([[0, 4], [1, 1]])).tolist() == [[0, 4], [6, 6]]


@pytest.mark.sweep
def test_transforms_and_the_compiler_follow_a_scatter():
    src, index = torch.randn(4, 5, 2), tensor([1, 0, 1, 3, 0])
    for reduce in ("mean", "max"):
        call = lambda x, r=reduce: s.scatter(x, index, -2, dim_size=4, reduce=r)  # noqa: E731
        assert_close(torch.vmap(call)(src), call(src))
        assert_close(torch.func.jacfwd(call)(src[0]), torch.func.jacrev(call)(src[0]))
        assert_close(torch.compile(call, fullgraph=True, backend="eager")(src), call(src))


def test_bad_input_is_named_and_writes_nothing():
    src, out = torch.ones(3), torch.zeros(2)
    for error, message, call in (
        (
            RuntimeError,
            r"\[2\] is 2, out .* size 2",
            lambda: s.scatter(src, tensor([0, 1, 2]), 0, out),
        ),
        (RuntimeError, r"index\[1\] is -1", lambda: s.scatter_max(src, tensor([0, -1, 2]))),
        (RuntimeError, "does not broadcast", lambda: s.scatter(src, tensor([0, 1]))),
        (RuntimeError, "int32 or int64", lambda: s.scatter(src, src)),
        (RuntimeError, "'out' must be", lambda: s.scatter(src.double(), src.long(), 0, out)),
        (IndexError, "dim is 1", lambda: s.scatter(src, src.long(), 1)),
        (ValueError, "reduce must be", lambda: s.scatter(src, src.long(), reduce="median")),
        (ValueError, "floating-point", lambda: s.scatter_softmax(src.long(), src.long())),
        (
            RuntimeError,
            r"indptr\[2\] is 1",
            lambda: segments.segment_csr(src, tensor([0, 2, 1]), out),
        ),
        (RuntimeError, r"indptr\[1\] is 4", lambda: segments.segment_csr(src, tensor([0, 4]))),
        (RuntimeError, r"index\[0\] is 3", lambda: segments.gather_coo(src, tensor([3]))),
    ):
        with pytest.raises(error, match=message):
            call()
    assert not out.any()

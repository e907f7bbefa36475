import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from torchsparsefix import compat

from ..support.samples import DTYPES, Form, assert_equal, numbers, seeded, sparse_sample, wide


def pair(shape, dtype, device, seed=0):
    a = sparse_sample(seeded(seed), Form(torch.sparse_coo), shape, dtype, "repeated", [], device)
    return a.tensor._indices(), a.tensor._values(), a.dense


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_and_transpose_match_dense(dtype, device):
    (index, value, a), (other, other_value, b) = (
        pair(shape, dtype, device) for shape in [(4, 5), (5, 3)]
    )
    x = numbers(seeded(dtype), (2, 5, 3), dtype)
    assert_equal(compat.spmm(index, value, 4, 5, x.to(device)), (wide(a) @ wide(x)).to(dtype))
    assert compat.spmm(index.int(), value, 4, 5, x[0, :, 0].to(device)).shape == (4, 1)
    for result, want in [
        (compat.spspmm(index, value, other, other_value, 4, 5, 3), (wide(a) @ wide(b)).to(dtype)),
        (compat.transpose(index, value, 4, 5), a.t()),
        (compat.coalesce(index, value, 4, 5), a),
    ]:
        checked = torch.sparse_coo_tensor(
            *result, want.shape, is_coalesced=True, check_invariants=True
        )
        assert_equal(checked, want)


def test_spmm_promotes_after_summing_duplicates():
    index, mask = torch.tensor([[0, 0], [0, 0]]), torch.tensor([True, True])
    assert compat.spmm(index, mask, 1, 1, torch.tensor([[5.0]])).tolist() == [[5]]


@pytest.mark.parametrize(
    ("op", "ints", "bools"),
    [
        ("add", [7, -1], [True, True]),
        ("mean", [7, -1], [True, False]),
        ("min", [7, -3], [True, False]),
        ("max", [7, 2], [True, True]),
        ("mul", [7, -6], [True, False]),
    ],
)
def test_coalesce_combines_duplicates(op, ints, bools, device):
    index = torch.tensor([[1, 0, 1], [1, 0, 1]], device=device)
    for value, want in (([2, 7, -3], ints), ([True, True, False], bools)):
        got = compat.coalesce(index, torch.tensor(value, device=device), 2, 2, op)
        assert [x.tolist() for x in got] == [[[0, 1], [0, 1]], want]
    assert compat.coalesce(index, None, 2, 2, op)[1] is None


def test_every_function_is_differentiable_twice():
    index, value, _ = pair((4, 4), torch.float64, "cpu")
    functions = [
        lambda v: compat.spmm(index, v[:, 0], 4, 4, v[:4]),
        lambda v: compat.spspmm(index, v[:, 0], index.flip(0), v[:, 1], 4, 4, 4)[1],
        lambda v: compat.transpose(index, v, 4, 4)[1],
        *(lambda v, op=op: compat.coalesce(index, v, 4, 4, op)[1] for op in compat._functions._OPS),
    ]
    inputs = torch.randn(len(value), 2, dtype=torch.float64, requires_grad=True)
    for function in functions:
        assert gradcheck(function, inputs) and gradgradcheck(function, inputs)


def test_spmm_needs_no_temporary_by_entries_and_width():
    index, x = torch.randint(50, (2, 20_000)), torch.ones(50, 64, requires_grad=True)
    value = torch.ones(20_000, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        compat.spmm(index, value, 50, 50, x).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 20_000 * 64 * 4 / 3


@pytest.mark.parametrize(
    ("backend", "dtype"), [("inductor", torch.float32), ("aot_eager", torch.bfloat16)]
)
def test_spmm_compiles_whole(backend, dtype):
    def layer(index, value, x):
        return compat.spmm(index, value, x.shape[0], x.shape[0], x)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for side in (5, 7):
        index, value, _ = pair((side, side), torch.float32, "cpu")
        inputs = value.requires_grad_(), torch.randn(side, 3, dtype=dtype, requires_grad=True)
        results = [run(index, *inputs) for run in (compiled, layer)]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in results))


def test_bad_input_is_named():
    index, value = torch.tensor([[0, 1], [0, 3]]), torch.ones(2)
    for call in (
        lambda: compat.spmm(index, value, 2, 3, torch.ones(3, 1)),
        lambda: compat.coalesce(index, value, 2, 3),
        lambda: compat.transpose(index, value, 2, 3, coalesced=False),
        lambda: compat.spspmm(index, value, index, value, 2, 3, 4),
    ):
        with pytest.raises(RuntimeError, match=r"'indexA?' .* indices\[1, 1\] is 3.* size 3"):
            call()
    with pytest.raises(RuntimeError, match="2 entries"):
        compat.coalesce(index, torch.ones(3), 2, 4)
    with pytest.raises(ValueError, match="op must be"):
        compat.coalesce(index, value, 2, 4, "median")

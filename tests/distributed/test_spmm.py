"""`distributed.spmm` against the product of the whole matrices in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from torchsparsefix import distributed, ops

from .layouts import LAYOUTS
from .ranks import DTYPES, assert_equal, small_integers

# For each number of ranks, how many rows of A and of X each holds.
SPLITS = {
    "uneven": {2: ([4, 8], [6, 4]), 3: ([2, 6, 4], [2, 5, 3])},
    "empty shard": {2: ([0, 12], [4, 6]), 3: ([6, 0, 6], [3, 4, 3])},
    "no dense rows": {2: ([6, 6], [10, 0]), 3: ([4, 4, 4], [0, 7, 3])},
    "idle rank": {2: ([12, 0], [10, 0]), 3: ([0, 8, 4], [0, 5, 5])},
}


def _operands(dtype, tail=(3,)):
    return small_integers((12, 10), dtype, 1, density=0.3), small_integers((10, *tail), dtype, 2)


def _product_and_gradients(rank, size, split, layout, dtype, tail=(3,)):
    (a, x), (rows, dense_rows) = _operands(dtype, tail), SPLITS[split][size]
    weights = small_integers((12, *tail), dtype, 3)
    shard = LAYOUTS[layout](a.split(rows)[rank]).requires_grad_()
    mine = x.split(dense_rows)[rank].clone().requires_grad_()
    out = distributed.spmm(shard, mine)
    out.backward(weights.split(rows)[rank])

    expected = a.requires_grad_() @ x.requires_grad_()
    expected.backward(weights)
    assert_equal(out, expected.split(rows)[rank])
    assert_equal(mine.grad, x.grad.split(dense_rows)[rank])
    stored = ops.coalesce(shard.detach())
    stored.values().fill_(1)
    assert shard.grad.layout == shard.layout and shard.grad._nnz() == stored._nnz()
    assert_equal(shard.grad.to_dense(), a.grad.split(rows)[rank] * stored.to_dense())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("split", SPLITS)
def test_product_and_both_gradients_match_one_process(ranks, split, layout):
    ranks.run(_product_and_gradients, split, layout, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64], ids=str)
def test_gradients_in_other_dtypes(ranks, dtype):
    ranks.run(_product_and_gradients, "empty shard", "csr", dtype)


@pytest.mark.parametrize("tail", [(), (1,), (0,)], ids=str)
def test_vectors_and_narrow_matrices(ranks, tail):
    ranks.run(_product_and_gradients, "empty shard", "csr", torch.float64, tail)


def _product(rank, size, dtype):
    (a, x), (rows, dense_rows) = _operands(dtype), SPLITS["empty shard"][size]
    wide = torch.complex128 if dtype.is_complex else torch.int64
    expected = (a.to(wide) @ x.to(wide).conj()).to(dtype)
    strided = x.t().contiguous().t().conj().split(dense_rows)[rank]
    out = distributed.spmm(a.split(rows)[rank].to_sparse_csr(), strided)
    assert_equal(out, expected.split(rows)[rank])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_with_a_strided_conjugate_operand(ranks, dtype):
    ranks.run(_product, dtype)


def _two_layers(rank, size):
    """Shards that lead back to one learnable matrix, and a second derivative."""
    a = small_integers((30, 30), torch.float64, 4, density=0.2).to_sparse().requires_grad_()
    x = small_integers((30, 2), torch.float64, 5).requires_grad_()
    shards = distributed.split_rows(a, size)
    rows = [shard.shape[0] for shard in shards]

    def derivatives(matrix, dense, multiply):
        loss = multiply(matrix, multiply(matrix, dense)).square().sum()
        (slope,) = torch.autograd.grad(loss, dense, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (a, x))

    grads = derivatives(shards[rank], x.split(rows)[rank], distributed.spmm)
    for grad, expected in zip(grads, derivatives(a.to_dense(), x, torch.mm), strict=True):
        dist.all_reduce(grad)
        assert_equal(grad.to_dense(), expected.to_dense())


def test_second_derivatives_through_split_rows_and_two_products(ranks):
    ranks.run(_two_layers)


def _autocast(rank, size):
    (a, x), (rows, dense_rows) = _operands(torch.float32), SPLITS["uneven"][size]
    mine = x.split(dense_rows)[rank].clone().requires_grad_()
    with torch.autocast("cpu"):
        out = distributed.spmm(a.split(rows)[rank].to_sparse(), mine)
    out.sum().backward()
    assert_equal(out, (a @ x).bfloat16().split(rows)[rank])
    assert_equal(mine.grad, a.sum(0)[:, None].expand(10, 3).split(dense_rows)[rank])


def test_autocast(ranks):
    ranks.run(_autocast)


def _traffic(rank, size, held):
    """Each rank needs two rows of the next one, three times over, and one row of its own."""
    start = (rank + 1) % size * held
    columns = torch.tensor([start, start + held - 1] * 3 + [rank * held])
    indices = torch.stack([torch.arange(7), columns])
    shard = torch.sparse_coo_tensor(indices, torch.ones(7), (7, size * held))
    x = torch.arange(rank * held, (rank + 1) * held).float()[:, None].expand(held, 5)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        out = distributed.spmm(shard, x.requires_grad_())
        out.sum().backward()
    assert_equal(out, columns.float()[:, None].expand(7, 5))
    received = [call.args[0].nbytes for call in exchange.call_args_list]
    assert received == [8 * size, 3 * 8, 3 * 5 * 4, 3 * 5 * 4]


@pytest.mark.parametrize("held", [4, 100_000])
def test_a_rank_receives_only_the_rows_it_needs_and_each_once(ranks, held):
    ranks.run(_traffic, held)


def _subgroup(rank, size):
    members = list(range(1, size))
    group = dist.new_group(members)
    a, x = _operands(torch.float32)
    if rank == 0:
        with pytest.raises(RuntimeError, match="not a member"):
            distributed.spmm(a.to_sparse(), x, group=group)
        return
    shard, mine, expected = (m.chunk(len(members))[rank - 1] for m in (a, x, a @ x))
    assert_equal(distributed.spmm(shard.to_sparse(), mine, group=group), expected)


def test_a_subgroup_multiplies_among_its_members(ranks):
    ranks.run(_subgroup)


def _bad_column(a, x):
    return torch.sparse_coo_tensor([[0], [77]], [1.0], a.shape), x


def _bad_pointers(a, x):
    return torch.sparse_csr_tensor([0, 2, 1], [0], [1.0], a.shape), x


FAULTS = {
    "columns": (lambda a, x: (torch.ones(2, 5).to_sparse(), x), "disagree on the number of col"),
    "width": (lambda a, x: (a, x[:, :2]), r"row of 'x': \(3,\) on rank 0, \(2,\) on rank 1"),
    "vector": (lambda a, x: (a, x[:, 0]), r"row of 'x': \(3,\) on rank 0, \(\) on rank 1"),
    "dense rows": (lambda a, x: (a, x[:1]), r"columns, but the ranks hold \[2, 1"),
    "dtype": (lambda a, x: (a.int(), x.int()), "float32 on rank 0, torch.int32 on rank 1"),
    "mixed dtypes": (lambda a, x: (a, x.double()), "rank 1: .* same dtype"),
    "gradient": (lambda a, x: (a, x.clone().requires_grad_()), "whether 'x' needs a gradient"),
    "index": (_bad_column, "rank 1: .*'a'.*77"),
    "pointers": (_bad_pointers, "rank 1: .*'a'.*crow_indices"),
    "dense shard": (lambda a, x: (a.to_dense(), x), "rank 1: .*'a' must be a sparse matrix"),
    "batch": (lambda a, x: (a[None], x), "rank 1: .*'a' must be a sparse matrix"),
    "sparse x": (lambda a, x: (a, x.to_sparse()), "rank 1: .*'x' must be a dense matrix"),
    "no tensor": (lambda a, x: (a, None), "rank 1: .*'x' must be a Tensor"),
}


def _fault_on_rank_one(rank, size, name):
    spoil, message = FAULTS[name]
    a, x = torch.ones(2, 2 * size).to_sparse(), torch.ones(2, 3)
    operands = spoil(a, x) if rank == 1 else (a, x)
    with pytest.raises(RuntimeError, match=message):
        distributed.spmm(*operands)
    assert_equal(distributed.spmm(a, x), torch.full((2, 3), 2.0 * size))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_raises_on_all_and_leaves_the_group_usable(ranks, name):
    ranks.run(_fault_on_rank_one, name)


def test_without_a_process_group_one_process_holds_everything():
    a, x = _operands(torch.float32)
    assert_equal(distributed.spmm(a.to_sparse(), x), a @ x)
    with pytest.raises(RuntimeError, match="'a' has 10 columns, but 'x' has 5 rows"):
        distributed.spmm(a.to_sparse(), x[:5])

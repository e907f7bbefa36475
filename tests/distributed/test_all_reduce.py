"""PyTorch's own sparse collectives: ``all_reduce`` of COO tensors, and DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torchsparsefix

from .ranks import DTYPES, assert_equal, small_integers


def _contribution(rank, dtype, tail):
    """Uncoalesced, and empty on rank 1 if it has no dense dimensions."""
    count = 0 if rank == 1 and not tail else 6
    indices = torch.randint(3, (2, count), generator=torch.Generator().manual_seed(rank))
    values = small_integers((count, *tail), dtype, rank, density=0.7)
    return torch.sparse_coo_tensor(indices, values, (3, 4, *tail))


def _total(size, dtype, tail):
    total = torch.zeros(3, 4, *tail, dtype=dtype)
    stored = set()
    for part in (_contribution(rank, dtype, tail) for rank in range(size)):
        for position, value in zip(part._indices().t().tolist(), part._values(), strict=True):
            total[tuple(position)] += value
            stored.add(tuple(position))
    return total, [list(position) for position in sorted(stored)]


def _all_reduce(rank, size, dtype):
    for tail in ((), (2,)):
        total, stored = _total(size, dtype, tail)
        for mode in (torch.enable_grad, torch.inference_mode):
            for async_op in (False, True):
                with mode():
                    tensor = _contribution(rank, dtype, tail)
                    work = dist.all_reduce(tensor, async_op=async_op)
                    if async_op:
                        (result,) = work.get_future().wait()
                        assert dtype.is_complex or result.dtype == dtype
                        work.wait()
                    assert tensor.is_coalesced() and tensor.indices().t().tolist() == stored
                    assert_equal(tensor.to_dense(), total)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_reduce_sums_every_dtype(ranks, dtype):
    ranks.run(_all_reduce, dtype)


def _wraps(rank, size):
    tensor = torch.sparse_coo_tensor([[1]], [30000], (2,), dtype=torch.int16)
    dist.all_reduce(tensor)
    assert_equal(tensor.to_dense(), torch.tensor([0, 30000], dtype=torch.int16) * size)


def test_int16_wraps_as_dense_does(ranks):
    ranks.run(_wraps)


def _mismatch(rank, size, dtype):
    tensor = torch.ones(3 + rank, dtype=dtype).to_sparse()
    with pytest.raises(RuntimeError, match="dimensions do not match"):
        dist.all_reduce(tensor)
    assert_equal(tensor.to_dense(), torch.ones(3 + rank, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int16, torch.complex64], ids=str)
def test_shapes_that_disagree_raise_on_every_rank(ranks, dtype):
    ranks.run(_mismatch, dtype)


def _gloo_with_one_worker(store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_default_device()]
    options._threads, options._timeout = 1, timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def _overlapping(rank, size):
    """Gloo's threads free finished tensors, which takes the GIL, while more are being queued.

    The two threads belong to two groups. Two of one group can crash any PyTorch process, patched
    or not, when they finish together: see "Overlapping calls" in docs/distributed.md.
    """
    dist.Backend.register_backend("one_worker", _gloo_with_one_worker, devices=["cpu"])
    groups = [dist.new_group(backend="one_worker") for _ in range(2)]
    for _ in range(10):
        for group in groups * 30:
            dist.all_reduce(torch.ones(4).to_sparse(), group=group, async_op=True)
        for group in groups:
            last = torch.ones(4).to_sparse()
            dist.all_reduce(last, group=group)
            assert_equal(last.to_dense(), torch.full((4,), float(size)))


def test_queueing_does_not_deadlock_with_the_backend(ranks):
    ranks.run(_overlapping)


def test_unpatch_restores_the_stock_collective():
    def kernels():
        return [
            torch._C._dispatch_dump(name) for name in ("c10d::allreduce_", "aten::view_as_real")
        ]

    patched = kernels()
    with torchsparsefix.unpatched():
        stock = kernels()
    assert all(torchsparsefix.__path__[0] in table for table in patched)
    assert not any(torchsparsefix.__path__[0] in table for table in stock)


def _train(rank, size, dtype, bag):
    kind = torch.nn.EmbeddingBag if bag else torch.nn.Embedding
    options = {"mode": "sum"} if bag else {}
    weights = small_integers((10, 3), dtype, 0)
    alone = kind.from_pretrained(weights, freeze=False, **options)
    together = copy.deepcopy(alone)
    together.sparse = True
    model = DistributedDataParallel(together)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    reference = torch.optim.SGD(alone.parameters(), lr=1, momentum=0.5)
    words = torch.randint(8, (2, 2, size, 2, 2))
    for first, second in words:
        optimizer.zero_grad()
        reference.zero_grad()
        with model.no_sync():
            (model(first[rank]).sum() * size).backward()
        (model(second[rank]).sum() * size).backward()
        alone(torch.cat([first, second]).flatten(0, 1)).sum().backward()
        assert together.weight.grad.is_sparse
        assert_equal(together.weight.grad.to_dense(), alone.weight.grad)
        optimizer.step()
        reference.step()
    assert_equal(together.weight, alone.weight)


@pytest.mark.parametrize("bag", [False, True], ids=["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.is_floating_point], ids=str)
def test_ddp_with_sparse_gradients_trains_as_one_dense_process_does(ranks, dtype, bag):
    ranks.run(_train, dtype, bag)

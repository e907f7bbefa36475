"""`distributed.split_rows`, which needs no process group."""

import pytest
import torch

from torchsparsefix.distributed import split_rows

from .layouts import LAYOUTS
from .ranks import assert_equal, small_integers


@pytest.mark.parametrize("count", [1, 2, 3, 20])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_are_valid_csr_and_stack_to_the_matrix(layout, count, device):
    dense = small_integers((12, 10), torch.float32, 0, density=0.3).to(device)
    dense[:2] = dense[-2:] = 0
    shards = split_rows(LAYOUTS[layout](dense), count)
    assert len(shards) == count
    for shard in shards:
        arrays = shard.crow_indices(), shard.col_indices(), shard.values()
        torch.sparse_csr_tensor(*arrays, shard.shape, check_invariants=True)
    assert_equal(torch.cat([shard.to_dense() for shard in shards]), dense)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_shards_are_within_one_row_of_an_equal_share(count):
    triangle = torch.ones(200, 200).tril()
    shards = split_rows(triangle.to_sparse(), count)
    assert all(abs(shard._nnz() - triangle.sum() / count) <= 200 for shard in shards)
    assert shards[0].shape[0] > 2 * shards[-1].shape[0]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)])
def test_a_matrix_without_entries(shape):
    shards = split_rows(torch.zeros(shape).to_sparse(), 2)
    assert_equal(torch.cat([shard.to_dense() for shard in shards]), torch.zeros(shape))


def test_a_shard_does_not_keep_the_whole_matrix_alive():
    for shard in split_rows(torch.ones(8, 8).to_sparse_csr(), 4):
        for array in (shard.crow_indices(), shard.col_indices(), shard.values()):
            assert array.untyped_storage().nbytes() == array.nbytes


def test_bad_arguments_are_refused():
    a = torch.eye(2).to_sparse()
    for count in (0, -1, 1.5):
        with pytest.raises(ValueError, match="'shards' must be a positive integer"):
            split_rows(a, count)
    for other in (a.to_dense(), a[0]):
        with pytest.raises(RuntimeError, match="'a' must be a sparse matrix"):
            split_rows(other, 2)
    with pytest.raises(RuntimeError, match="'a'.*9"):
        split_rows(torch.sparse_coo_tensor([[9], [0]], [1.0], (2, 2)), 2)

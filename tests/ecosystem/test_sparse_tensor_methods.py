"""`compat.SparseTensor`'s storage, its writes, and values with several numbers an entry."""

import copy
import io
import pickle

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from torchsparsefix.compat import SparseTensor
from torchsparsefix.compat._structure import cat

STORED = tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]], dtype=torch.bool)
DENSE = (torch.arange(24.0).view(3, 4, 2) - 10.5) * STORED[:, :, None]


@pytest.fixture
def a():
    return SparseTensor.from_dense(DENSE)


def test_the_storage_derives_its_arrays_and_survives_writes_to_them(a):
    want = {
        "row": [0, 0, 2, 2, 2],
        "rowptr": [0, 2, 2, 5],
        "col": [0, 2, 0, 1, 2],
        "rowcount": [2, 0, 3],
        "colptr": [0, 2, 3, 5, 5],
        "colcount": [2, 1, 2, 0],
        "csr2csc": [0, 2, 3, 1, 4],
        "csc2csr": [0, 3, 1, 2, 4],
    }
    for name, numbers in want.items():
        with torch.inference_mode():
            array = getattr(a.storage, name)()
        assert array is getattr(a.storage, name)()
        array.fill_(99)
        assert getattr(a.storage, name)().tolist() == numbers
    assert a.storage.num_cached_keys() == 5 and not a.clear_cache_().storage.cached_keys()
    assert_close(a.to_dense(), DENSE)


def test_selections_act_on_rows_columns_and_features(a):
    picks, mask = tensor([1, 0, 1]), tensor([True, False, True])
    assert a.sizes() == [3, 4, 2] and a.numel() == 10
    for got, want in (
        *((a.narrow(dim, -2, 1), DENSE.narrow(dim, -2, 1)) for dim in range(3)),
        *((a.index_select(dim, picks), DENSE.index_select(dim, picks)) for dim in range(3)),
        (a.select(1, 2), DENSE[:, 2:3]),
        (a.masked_select(0, mask), DENSE[mask]),
        (a[::2, ..., 1:], DENSE[::2, :, 1:]),
        (a.t(), DENSE.transpose(0, 1)),
        (a[:, :3].permute(tensor([2, 0, 1])), DENSE[[2, 0, 1]][:, [2, 0, 1]]),
        (a.sparse_reshape(-1, 6), DENSE.view(2, 6, 2)),
        (a.sparse_resize((3, 3)), DENSE[:, :3]),
        (a.to_torch_sparse_csc_tensor(), DENSE),
    ):
        assert_close(got.to_dense(), want)
    assert_close(a.get_diag(), DENSE.diagonal().T)
    assert a.fill_diag(7).get_diag().tolist() == [[7, 7]] * 3


def test_entries_may_be_counted_by_columns(a):
    second = a.index_select_nnz(tensor([1]), "csc")
    assert [x.tolist() for x in second.coo()[:2]] == [[2], [0]]
    assert a.masked_select_nnz(torch.arange(5) == 1, "csc") == second
    assert a.add_nnz(a.csc()[2], "csc") == a.mul_nnz(tensor(2), "coo") == a + a


def test_matrices_join_along_each_dimension_and_come_apart(a):
    b = a[1:, :3]
    padded = torch.zeros(3, 4, 2)
    padded[:2, :3] = b.to_dense()
    assert_close(cat([a, b], 0).to_dense(), torch.cat([DENSE, padded[:2]]))
    assert_close(cat([a, b], 1).to_dense(), torch.cat([DENSE, padded[:, :3]], 1))
    assert_close(cat([a, a], -1).to_dense(), torch.cat([DENSE, DENSE], 2))
    assert cat([a, b, a], (0, 1)).__narrow_diag__((3, 4), (2, 3)) == b
    with pytest.raises(RuntimeError, match="share a pattern"):
        cat([a, a.set_diag()], 2)


def test_reductions_range_over_stored_entries(a):
    hidden = ~STORED[:, :, None]
    for dim in (0, 1):
        count = STORED.sum(dim)[:, None]
        assert_close(a.sum(dim), DENSE.sum(dim))
        assert_close(a.mean(dim), DENSE.sum(dim) / count.clamp(min=1))
        assert_close(a.max(dim), DENSE.masked_fill(hidden, -99).amax(dim) * (count > 0))
        assert_close(a.min(dim), DENSE.masked_fill(hidden, 99).amin(dim) * (count > 0))
    assert_close((a.sum(2), a.max()), (DENSE.sum(2)[STORED], DENSE.max()))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_each_head_is_multiplied_by_its_values(a, reduce):
    value, x = a.requires_grad_().storage.value(), torch.randn(4, 2, 3, requires_grad=True)
    got = a.matmul(x, reduce)
    want = torch.stack([a.set_value(value[:, h]).matmul(x[:, h], reduce) for h in (0, 1)], 1)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.square().sum(), (value, x)) for y in (got, want)))
    with pytest.raises(RuntimeError, match=r"starts with \[4, 2\]"):
        a @ x[:, 0]


def test_in_place_methods_write_to_the_values_and_the_others_do_not(a):
    shallow, deep, column = a.copy(), a.clone(), tensor([[2.0], [3.0], [4.0]])
    a * column, a.set_value(None), a.half()
    assert a == deep and a.mul_(column) is a
    assert_close(shallow.to_dense(), DENSE * column[:, :, None])
    assert a.fill_value_(1.0).dim() == 2 and shallow.dim() == 3 and deep != shallow
    assert not deep.set_value(None).long().has_value() and deep.long().dtype() is torch.int64
    assert not deep.is_shared() and deep.share_memory_().is_shared()


def test_facts_about_the_pattern(a):
    assert (a.bandwidth(), a.avg_bandwidth(), a.bandwidth_proportion(1)) == (2, 1, 0.6)
    assert a.density() == 5 / 12 and not a.is_symmetric() and a.to_symmetric().is_symmetric()
    path = SparseTensor.from_edge_index(tensor([[0, 4, 1, 3], [4, 1, 3, 2]]))
    assert path.reverse_cuthill_mckee()[0].bandwidth() == 1


@pytest.mark.parametrize("is_zip", [True, False])
def test_copies_and_files_keep_the_values_and_a_users_attributes(a, is_zip):
    a.name, file = "mine", io.BytesIO()
    torch.save(a, file, _use_new_zipfile_serialization=is_zip)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for twin in (loaded, copy.deepcopy(a), pickle.loads(pickle.dumps(a))):
        assert twin == a and twin.name == "mine"

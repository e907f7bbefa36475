"""`prepare` of SciPy's matrices and arrays."""

import pytest
import torch
from torch.testing import assert_close

from torchsparsefix import prepare

from ..support.samples import assert_canonical
from .common import A

numpy, sparse = pytest.importorskip("numpy"), pytest.importorskip("scipy.sparse")


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("name", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
def test_every_format_and_dtype(name, kind):
    for dtype in (torch.bool, torch.int16, torch.float32, torch.complex128):
        for dense in (A[:, :3].to(dtype), torch.zeros(2, 3, dtype=dtype)):
            p = prepare(getattr(sparse, f"{name}_{kind}")(dense.numpy()))
            assert_canonical(p)
            assert_close(p.to_dense(), dense)


def test_unsorted_and_repeated_columns_are_summed_in_a_copy():
    a = sparse.csr_array(([1.0, 2, 4, 0], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    p = prepare(a)
    assert a.indices.tolist() == [2, 0, 2, 1]
    a.data[:], a.indices[:] = 9, 99
    assert p.col_indices().tolist() == [0, 2, 1] and p.values().tolist() == [2, 5, 0]


def test_blocks_stay():
    assert prepare(sparse.bsr_array(A.numpy(), blocksize=(2, 2))).values().shape == (4, 2, 2)


def test_bad_input_is_named():
    a = sparse.csr_array(A.numpy())
    a.indices[0] = 99
    with pytest.raises(RuntimeError, match="prepare: argument 'a' .*col_indices"):
        prepare(a)
    with pytest.raises(RuntimeError, match="must be a 2-D sparse matrix"):
        prepare(sparse.coo_array(numpy.ones(3)))
    with pytest.raises(RuntimeError, match="uint32"):
        prepare(sparse.csr_array(A.numpy().astype(numpy.uint32)))
    with pytest.raises(TypeError, match="must be a Tensor, not ndarray"):
        prepare(A.numpy())

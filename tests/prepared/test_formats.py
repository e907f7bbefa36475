"""The stored formats. The files in saved/ are never written again: every version must open them."""

import io
import pickle
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from torchsparsefix import prepare
from torchsparsefix.nn import SparseLinear

from .common import BLOCKS, CSR, is_prepared, matrix

SAVED = Path(__file__).parent / "saved"
DENSE = torch.tensor([[0, 1.5, 0, -2], [0, 0, 0, 0], [3, 0, 0, 0], [0, 4, 0, 0]])


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def test_committed_matrices_open():
    found = torch.load(SAVED / "matrices.pt")
    assert all(map(is_prepared, found.values())) and found["blocks"].values().shape == (3, 2, 2)
    assert_close([p.to_dense() for p in found.values()], [DENSE, DENSE.double()])


def test_committed_layer_opens_and_is_what_a_layer_saves():
    layer, state = SparseLinear(torch.eye(4), torch.ones(4)), torch.load(SAVED / "sparse_linear.pt")
    layer.load_state_dict(state)
    assert_close(layer(torch.eye(4)), DENSE.T + torch.arange(4))
    assert_close(layer.state_dict(), state)


@pytest.mark.parametrize("name", ["entries", "blocks"])
def test_committed_pickled_layers_open_and_train(name):
    layer = torch.load(SAVED / "pickled_layers.pt", weights_only=False)[name]
    out = layer(torch.eye(4))
    assert_close(out, DENSE.T + torch.arange(4))
    out.sum().backward()
    assert_close(layer.values.grad, torch.ones_like(layer.values))
    assert layer.state_dict().keys() == torch.load(SAVED / "sparse_linear.pt").keys()


@pytest.mark.parametrize("form", [CSR, BLOCKS], ids=str)
def test_a_matrix_and_its_transpose_come_back(form):
    p, dense = matrix(form=form)
    for loaded in (torch.load(saved([p, p.t()])), pickle.loads(pickle.dumps([p, p.t()]))):
        assert all(map(is_prepared, loaded))
        assert_close([q.to_dense() for q in loaded], [dense, dense.T])


def test_a_file_names_nothing_private_of_ours():
    data = zipfile.ZipFile(saved(matrix()[0])).read("archive/data.pkl")
    names = {x for code, x, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert {x for x in names if "sparsefix" in x} == {"torchsparsefix prepare"}


def test_loading_checks_the_indices():
    class Damaged:
        def __reduce__(self):
            return prepare, (torch.sparse_csr_tensor([0, 1], [9], [1.0], (1, 2)),)

    with pytest.raises(RuntimeError, match="col_indices"):
        torch.load(saved(Damaged()))

"""Sparse tensors made from nothing, from a vector, and from a complex dense tensor."""

import pytest
import torch

import torchsparsefix

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr]


def test_a_huge_identity_is_a_leaf_that_learns():
    eye = torch.eye(10**6, layout=torch.sparse_csr, requires_grad=True)
    x = torch.arange(1e6)[:, None]
    torch.sparse.mm(eye, x).sum().backward()
    assert eye.dtype is torch.float32 and torch.equal(eye.grad.values(), x[:, 0])


def test_a_negative_size_is_refused():
    with pytest.raises(RuntimeError, match="m must be greater or equal to 0, got -1"):
        torch.eye(2, -1, layout=torch.sparse_coo)


@pytest.mark.parametrize("diag", [torch.diag, torchsparsefix.sparse_mode()(torch.diag)])
def test_the_diagonal_of_a_huge_matrix_gets_its_gradient(diag):
    values, side = torch.tensor([2.0, 3.0, 4.0], requires_grad=True), 10**6
    vector = torch.sparse_coo_tensor([[7, 1, 7]], values, (side,))
    torch.sparse.mm(diag(vector, 1), torch.arange(side + 1.0)[:, None]).sum().backward()
    assert values.grad.tolist() == [8, 2, 8]


def test_diag_of_a_prepared_matrix_is_its_diagonal():
    dense = torch.arange(6.0).view(2, 3)
    assert torch.diag(torchsparsefix.prepare(dense.to_sparse()), 1).tolist() == [1, 5]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_complex_tensor_gets_its_gradient_through_to_sparse(layout):
    z = (torch.arange(1.0, 9).view(2, 4) * (1 - 2j)).cdouble().requires_grad_()
    block = (2, 2) if layout is torch.sparse_bsr else None

    def function(z):
        return z.conj().to_sparse(layout=layout, blocksize=block).to_dense() ** 2

    assert torch.autograd.gradcheck(function, z) and torch.autograd.gradgradcheck(function, z)

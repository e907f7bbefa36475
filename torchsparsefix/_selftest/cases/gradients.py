"""Gradients that are wrong or missing."""

import torch
from torch import Tensor

from ..case import Group, coo, matrices, require, same, tensor

fault = Group("Gradients")


def _same_where_stored(weight: Tensor, expected: Tensor) -> None:
    require(weight.grad is not None, "there is no gradient")
    assert weight.grad is not None
    stored = weight.detach().to_dense() != 0
    same(weight.grad.to_dense()[stored], expected[stored])


@fault("Second derivatives through sparse_coo_tensor vanish", "The dense second derivative")
def second_derivative(device: str) -> None:
    values = tensor([2, 5], device).requires_grad_()
    cubes = coo([[0, 2]], values, (3,)).to_dense().pow(3).sum()
    (slope,) = torch.autograd.grad(cubes, values, create_graph=True)
    (curvature,) = torch.autograd.grad((slope + values).sum(), values)
    same(curvature, [13, 31])


@fault("CSR @ CSR has no gradient", "The dense gradient at the stored positions")
def sparse_product_gradient(device: str) -> None:
    a, b, _ = matrices(device)
    weight = a.to_sparse_csr().requires_grad_()
    torch.sparse.mm(weight, b.to_sparse_csr()).to_dense().sum().backward()
    _same_where_stored(weight, b.sum(1).expand(4, 4))


@fault("A CSR weight cannot train under autocast", "A float32 gradient at the stored positions")
def autocast_gradient(device: str) -> None:
    a, _, x = matrices(device)
    weight = a.to_sparse_csr().requires_grad_()
    with torch.autocast(x.device.type):
        product = torch.sparse.mm(weight, x)
    product.float().sum().backward()
    _same_where_stored(weight, x.sum(1).expand(4, 4))

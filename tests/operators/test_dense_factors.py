"""A dense tensor that a compressed one is multiplied or divided by gets a dense gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

COUNTS = torch.tensor([[0.0, 1, 0, 3], [2, 0, 0, 4], [0, 0, 0, 0], [5, 0, 6, 0]]).double()
LAYOUTS = {
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
}
LOSSES = {
    "leaf": lambda a, x: (a * x).sum(),
    "on the left": lambda a, x: (x.tanh() * a).to_dense().square().sum(),
    "divisor": lambda a, x: (a / x.exp()).sum(),
    "second output": lambda a, x: (a * torch.stack([x, 2 * x]).unbind()[1]).sum(),
    "expanded": lambda a, x: (a * x[:, :1].exp().expand(4, 4)).sum(),
    "checkpoint": lambda a, x: checkpoint(lambda: (a * x.sin()).sum(), use_reentrant=False),
}


def _factor():
    return torch.linspace(-1, 1, 16).double().view(4, 4).requires_grad_()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_dense_factor_gets_its_gradient(layout, loss):
    x, twin = _factor(), _factor()
    LOSSES[loss](LAYOUTS[layout](COUNTS), x).backward()
    LOSSES[loss](COUNTS, twin).backward()
    assert x.grad.layout is torch.strided or loss == "expanded"
    torch.testing.assert_close(x.grad.to_dense(), twin.grad)


def test_the_compressed_factor_keeps_a_compressed_gradient():
    a, x = COUNTS.to_sparse_csr().requires_grad_(), _factor()
    (a * x * a).to_dense().sum().backward()
    assert a.grad.layout is torch.sparse_csr
    torch.testing.assert_close(a.grad.to_dense(), 2 * COUNTS * x.detach())
    torch.testing.assert_close(x.grad, COUNTS**2)


def test_a_learnable_compressed_matrix_is_normalised_outside_the_mode():
    a, twin = COUNTS.to_sparse_csr().requires_grad_(), COUNTS.clone().requires_grad_()
    for matrix in (a, twin):
        (F.normalize(matrix, dim=1).to_dense() * _factor() * (COUNTS != 0)).sum().backward()
    torch.testing.assert_close(a.grad.to_dense(), twin.grad * (COUNTS != 0))


def test_a_view_that_has_lost_its_history_still_scales_without_gradients():
    base = torch.stack([_factor(), _factor()])
    view = base.unbind()[0]
    with torch.no_grad():
        base.mul_(2)
        assert torch.equal((COUNTS.to_sparse_csr() * view).to_dense(), COUNTS * view)

"""A backward pass that names a prepared matrix runs the user's code as any other does."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchsparsefix import prepare

DENSE = torch.tensor([[1.0, 0.0], [2.0, 3.0]])
X = torch.tensor([[1.0, 2.0], [10.0, 20.0]])


def _by_grad(y, a):
    return torch.autograd.grad(y.to_dense().sum(), a)[0]


def _by_inputs(y, a):
    torch.autograd.backward(y.to_dense().sum(), inputs=[a])
    return a.grad


def _from_the_matrix(y, a):
    y.backward(torch.ones(2, 2))
    return a.grad


@pytest.mark.skipif(
    not hasattr(torch.overrides, "redispatch_function"), reason="this PyTorch cannot redispatch"
)
@pytest.mark.parametrize("differentiate", [_by_grad, _by_inputs, _from_the_matrix])
def test_a_checkpoint_recomputes_the_same_calls(differentiate):
    def step(a):
        return a * (a[1:] @ X).sin()

    p, twin = prepare(DENSE.to_sparse()).requires_grad_(), DENSE.clone().requires_grad_()
    got = differentiate(checkpoint(step, p, use_reentrant=False), p)
    assert_close(got.to_dense(), differentiate(step(twin), twin) * (DENSE != 0))

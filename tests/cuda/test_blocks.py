"""Products with blocks on a GPU's routes take stock's block kernel, or unroll the blocks once."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from torchsparsefix import prepare, sparse_mode
from torchsparsefix._operators.products import sparse_dense
from torchsparsefix._primitives import backends
from torchsparsefix.nn import SparseLinear


def _weight(block):
    torch.manual_seed(0)
    mask = torch.tensor([[1.0, 0, 1], [0, 0, 0], [1, 1, 0]]).kron(torch.ones(block))
    return torch.randn(mask.shape) * mask


def _unrollings(linear, dense):
    """Check two steps against the dense layer, and count how often they unroll the blocks."""
    x = torch.randn(2, 3, dense.shape[1], requires_grad=True)
    expected = F.linear(x, dense)
    expected = expected, *torch.autograd.grad(expected.sin().sum(), x)
    with mock.patch.object(sparse_dense, "_unrolled", wraps=sparse_dense._unrolled) as unrolled:
        for _ in range(2):
            out = linear(x)
            assert_close((out, *torch.autograd.grad(out.sin().sum(), x)), expected)
    return unrolled.call_count


@pytest.mark.parametrize("fault", [None, "it is absent"])
def test_square_blocks_are_never_unrolled(fault):
    dense = _weight((4, 4))
    with backends.emulated_gpu(fault):
        bsr = dense.to_sparse_bsr((4, 4))
        assert _unrollings(SparseLinear(bsr), dense) == 0
        with sparse_mode():
            assert _unrollings(lambda x: F.linear(x, bsr), dense) == 0


def test_a_prepared_matrix_unrolls_other_blocks_once():
    dense = _weight((2, 4))
    with backends.emulated_gpu(None):
        p = prepare(dense.to_sparse_bsr((2, 4)))
        assert _unrollings(lambda x: F.linear(x, p), dense) == 1
        assert _unrollings(lambda x: x @ p, dense.T) <= 2


@pytest.mark.parametrize("block", [(4, 4), (2, 4)])
def test_the_blocks_learn(block):
    dense = _weight(block).requires_grad_()
    x = torch.randn(5, dense.shape[1])
    F.linear(x, dense).sin().sum().backward()
    with backends.emulated_gpu(None):
        layer = SparseLinear(dense.detach().to_sparse_bsr(block))
        layer(x).sin().sum().backward()
        found = layer.weight.with_values(layer.values.grad).to_dense()
    assert_close(found, dense.grad * (dense != 0))

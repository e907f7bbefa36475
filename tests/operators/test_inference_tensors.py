"""A tensor that inference mode made is an ordinary operand after the block."""

import torch
from torch.testing import assert_close

from torchsparsefix import prepare

DENSE = torch.tensor([[2.0, 0.0], [3.0, 4.0]])


def test_a_power_of_coo():
    with torch.inference_mode():
        a = DENSE.to_sparse().clone()
    assert_close((a**2).to_dense(), DENSE**2)


def test_a_triangular_solve_with_a_prepared_matrix():
    p = prepare(DENSE.to_sparse())
    with torch.inference_mode():
        p = p.clone()
    assert_close(torch.linalg.solve_triangular(p, DENSE, upper=False), torch.eye(2))

import torch

import torchsparsefix

from ..support.samples import Form, seeded, sparse_sample

CSR = Form(torch.sparse_csr)
BLOCKS = Form(torch.sparse_bsr, (2, 3))

# Two patterns with one number of entries, so that no error of shape tells them apart.
A = torch.tensor([[0.0, 3, 0, 1], [2, 0, 0, 0], [0, 0, 0, 0], [4, 0, 5, 0]])
B = A.T.contiguous()


def matrix(shape=(4, 6), form=CSR, dtype=torch.float64, seed=0, device="cpu"):
    """A prepared matrix with no zero among its values, and its dense twin."""
    a = sparse_sample(seeded(shape, form, seed), form, shape, dtype, "sorted", [], device).tensor
    p = torchsparsefix.prepare(a)
    p.values().copy_(torch.rand(p.values().shape, dtype=dtype) + 0.5)
    return p, dense_with(p, p.values())


def dense_with(p, values):
    """The dense matrix with these values on the pattern of `p`, by dense calls alone."""
    pointers, cols = p.crow_indices(), p.col_indices()
    rows = torch.repeat_interleave(pointers.diff(), output_size=len(cols))
    height, width = values.shape[1:] or (1, 1)
    grid = values.new_zeros(p.shape[0] // height, p.shape[1] // width, height, width)
    grid = grid.index_put((rows, cols), values.reshape(-1, height, width))
    return grid.transpose(1, 2).reshape(p.shape)


def is_prepared(x):
    return hasattr(x, "with_values")


def randn(*shape, **options):
    return torch.randn(*shape, dtype=torch.float64, **options)

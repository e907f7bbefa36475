"""Unusual operands that stock takes: empty ones of other dimensions, and mixed index dtypes."""

import pytest
import torch

from torchsparsefix import ops

from ..support.samples import COO, CSR
from .common import (
    COMPRESSED,
    assert_stands_for,
    build,
    dense,
    features,
    indices_of,
    over,
    sparse,
)

# Each with the sign of the operand that has entries.
SUMS = {
    "empty + a": (lambda empty, a: empty + a, 1),
    "a + empty": (lambda empty, a: a + empty, 1),
    "empty - a": (lambda empty, a: empty - a, -1),
    "empty += a": (lambda empty, a: empty.add_(a), 1),
    "a += empty": (lambda empty, a: a.clone().add_(empty), 1),
    "out": (lambda empty, a: torch.add(empty, a, out=empty.clone()), 1),
}


@over("case", SUMS)
@over("dtype", [torch.float32, torch.int64, torch.complex128])
@over("dims", {"1 and 3": (1, 3), "2 and 3": (2, 3), "3 and 1": (3, 1), "1 and 2": (1, 2)})
def test_a_sum_with_an_empty_tensor_has_the_dimensions_of_the_other(dims, dtype, case, device):
    (add, sign), cube = case, dense(dtype, device).view(6, 2, 3)
    a, empty = cube.to_sparse(dims[0]), torch.zeros_like(cube).to_sparse(dims[1])
    total = add(empty, a)
    assert (total.sparse_dim(), total.dense_dim()) == (a.sparse_dim(), a.dense_dim())
    assert total._indices().equal(a._indices()) and total._values().equal(sign * a._values())


def test_an_accumulator_that_starts_empty_collects_the_rows_of_embedding_gradients(device):
    table = torch.nn.Embedding(9, 2, sparse=True, device=device)
    total = torch.zeros(9, 2, layout=COO, device=device)
    for rows in ([7, 0, 7], [3, 0]):
        table.zero_grad()
        table(torch.tensor(rows, device=device)).sum().backward()
        total += table.weight.grad
    total = total.coalesce()
    assert total.indices().tolist() == [[0, 3, 7]]
    assert total.values().tolist() == [[2, 2], [1, 1], [2, 2]]


def _mixed(layout, pointer_dtype, index_dtype):
    a = sparse(layout)
    pointers, indices = indices_of(a)
    return build(layout, [pointers.to(pointer_dtype), indices.to(index_dtype)], a.values())


MIXTURES = {
    "narrow pointers": (torch.int32, torch.int64),
    "narrow indices": (torch.int64, torch.int32),
}
# Each does the same to dense tensors.
CALLS = {
    "to_dense": lambda a: a.to_dense(),
    "product": lambda a: a @ features(),
    "reversed product": lambda a: features().T @ a,
    "vector": lambda a: a @ features()[:, 0],
    "addmm": lambda a: torch.addmm(features(), a, features(), alpha=2),
    "sparse product": lambda a: a @ a,
    "add": lambda a: a + a,
    "mul": lambda a: a * a,
    "scaling": lambda a: a * 2,
    "scaling in place": lambda a: a.mul_(2),
    "add in place": lambda a: a.add_(a),
    "into dense": lambda a: torch.ones(a.shape).add_(a),
    "to COO": lambda a: a.to_sparse(),
    "to CSR": lambda a: a.to_sparse(layout=CSR),
}


@over("call", CALLS)
@over("layout", COMPRESSED)
@over("dtypes", MIXTURES)
def test_pointers_and_indices_may_differ_in_dtype(dtypes, layout, call):
    assert_stands_for(call(_mixed(layout, *dtypes)), call(dense()).to_dense())


@over("multiply", {"sparse.mm": torch.sparse.mm, "ops": ops.spmm})
@over("layout", COMPRESSED)
@over("dtypes", MIXTURES)
def test_mixed_index_dtypes_pass_gradients_on(dtypes, layout, multiply):
    x = features().requires_grad_()
    multiply(_mixed(layout, *dtypes), x).backward(features() + 1)
    torch.testing.assert_close(x.grad, dense().T @ (features() + 1))


def test_scaling_in_place_follows_no_index_and_passes_a_bad_one_on():
    a = torch.sparse_csr_tensor([0, 1], [9], [3.0], (1, 2))
    assert a.mul_(2).values().tolist() == [6]
    for call in (a.to_dense, lambda: a.mul_(torch.ones(1, 1))):
        with pytest.raises(RuntimeError, match=r"col_indices\[0\] is 9"):
            call()

"""A fast path gives the very arrays that its operator gives through the gate."""

from unittest import mock

import pytest
import torch

from torchsparsefix._dispatch.record import OPERATORS
from torchsparsefix._primitives import fast_paths

from ..support.profiling import primitives_run_by
from ..support.samples import COO, CSC, CSR, Form, arrays, dense_sample, seeded, sparse_sample
from ..support.settings import without_fast_paths

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
FORMS = [Form(COO), Form(COO), Form(CSR), Form(CSR), Form(CSC), Form(COO, (), 1)]


def _embedding_gradient(a, b, x):
    return torch.ops.aten.embedding_sparse_backward(x.unflatten(0, (2, 3)), IDS, 9, -1, False)


IDS = torch.tensor([[8, 0, 8], [1, 2, 1]])
CALLS = {
    "add.Tensor": [lambda a, b, x: a + b, lambda a, b, x: torch.add(x, a, alpha=2)],
    "sub.Tensor": [lambda a, b, x: x - a],
    "div.Tensor": [
        lambda a, b, x: a / 3,
        lambda a, b, x: a / x.where(x != 0, 3)[:, :1],
        lambda a, b, x: (a / x[0]).to_dense().nan_to_num(7),
    ],
    "add_.Tensor": [lambda a, b, x: x.add_(a), lambda a, b, x: x.add_(a, alpha=2)],
    "sub_.Tensor": [lambda a, b, x: x.sub_(a, alpha=2)],
    "mul.Tensor": [
        lambda a, b, x: a * b,
        lambda a, b, x: x * a,
        lambda a, b, x: a * 0.1,
        lambda a, b, x: a * x[1],
        lambda a, b, x: x[:, 2:3] * a,
        lambda a, b, x: a * x.T,
        lambda a, b, x: a * x[1, 1],
    ],
    "mul.Scalar": [lambda a, b, x: torch.ops.aten.mul.Scalar(a, 3)],
    "mm": [lambda a, b, x: a @ x, lambda a, b, x: x[:4] @ a, lambda a, b, x: a @ b],
    "mm.out": [lambda a, b, x: torch.mm(a, x, out=x)],
    "mv": [lambda a, b, x: a @ x[:, 1]],
    "bmm": [
        lambda a, b, x: torch.bmm(torch.stack([a.to_sparse()] * 2), x.expand(2, 6, 6)),
        lambda a, b, x: torch.bmm(torch.stack([a.to_sparse()] * 2), torch.stack([x, x.T])),
    ],
    "addmm": [
        lambda a, b, x: torch.addmm(x[0], a, x),
        lambda a, b, x: torch.addmm(x, a, x, beta=2, alpha=3),
        lambda a, b, x: torch.addmm(x, x, a, alpha=0),
        lambda a, b, x: torch.addmm(x[0], a, b, alpha=2),
        lambda a, b, x: torch.addmm(x / 0 if x.is_floating_point() else x, a, x, beta=0),
    ],
    "addmm_": [lambda a, b, x: x.addmm_(a, x, beta=2)],
    "addmm.out": [lambda a, b, x: torch.addmm(x[0].clone(), a, x, out=x)],
    "addmv": [lambda a, b, x: torch.addmv(x[0], a, x[1], alpha=2)],
    "addmv_": [lambda a, b, x: x[0].addmv_(a, x[0])],
    "addmv.out": [lambda a, b, x: torch.addmv(x[0], a, x[1], out=x[2])],
    "_sparse_addmm": [lambda a, b, x: torch.sparse.addmm(x, a, x)],
    "_sparse_mm": [lambda a, b, x: torch.sparse.mm(a, x), lambda a, b, x: torch.sparse.mm(a, b)],
    "_sparse_mm.reduce": [
        lambda a, b, x: torch.sparse.mm(a, x, "mean"),
        lambda a, b, x: torch.sparse.mm(a, x, "amin"),
    ],
    "sparse_mask": [lambda a, b, x: x.sparse_mask(a), lambda a, b, x: x.sparse_mask(a.coalesce())],
    "_to_dense": [lambda a, b, x: a.to_dense()],
    "coalesce": [lambda a, b, x: a.coalesce()],
    "_to_sparse": [lambda a, b, x: a.to_sparse()],
    "_to_sparse.sparse_dim": [lambda a, b, x: a.to_sparse(2)],
    "_to_sparse_csr": [lambda a, b, x: a.to_sparse_csr()],
    "embedding_sparse_backward": [_embedding_gradient],
    "sum.dim_IntList": [lambda a, b, x: a.sum(0), lambda a, b, x: a.sum(-1)],
    "_sparse_softmax": [lambda a, b, x: torch.sparse.softmax(a, 1)],
    "_sparse_log_softmax": [lambda a, b, x: torch.sparse.log_softmax(a, -1)],
    "triangular_solve": [
        lambda a, b, x: torch.triangular_solve(x, a, False, True, True)[0].nan_to_num(7)
    ],
    "linalg_solve_triangular": [
        lambda a, b, x: torch.linalg.solve_triangular(a, x, upper=True, unitriangular=True)
    ],
    "select.int": [lambda a, b, x: a[1], lambda a, b, x: a[-1]],
    "index.Tensor": [lambda a, b, x: a[IDS[1]]],
    "index_select": [lambda a, b, x: a.index_select(0, IDS[1])],
}
ONLY_COMPRESSED = {
    "_to_sparse",
    "_to_sparse.sparse_dim",
    "_sparse_mm.reduce",
    "sum.dim_IntList",
    "index.Tensor",
}
ONLY_COMPRESSED |= {"triangular_solve", "linalg_solve_triangular"}
ONLY_COMPRESSED |= {"index_select", "select.int", "_sparse_softmax", "_sparse_log_softmax"}


def outcome(call, a, b, x):
    """The result's form and arrays, and which of them are an operand's memory."""
    x = x.clone()
    try:
        result = call(a, b, x)
    except RuntimeError as error:
        return str(error)
    given = {array.untyped_storage().data_ptr() for array in (*arrays(a), *arrays(b), x)}
    found = [
        (y.dtype, y.tolist(), y.numel() and y.untyped_storage().data_ptr() in given)
        for y in arrays(result)
    ]
    return result.layout, result.shape, result.is_sparse and result.is_coalesced(), found


def through_the_gate(name):
    """The switch would also swap softmax's kernel for its reference, which rounds otherwise."""
    if "softmax" in name:
        return mock.patch.object(fast_paths, "softmax", lambda *args: None)
    return without_fast_paths()


def test_every_fast_path_has_calls():
    assert CALLS.keys() == {name for operator in OPERATORS.values() for name in operator.fast}


@pytest.mark.sampled(14)
@pytest.mark.parametrize("name", CALLS)
def test_a_fast_path_agrees_with_the_gate(name):
    rng = seeded(name)
    for call in CALLS[name]:
        for _ in range(150):
            form, dtype = rng.choice(FORMS), rng.choice(DTYPES)
            a, b = (sparse_sample(rng, form, (6, 6), dtype) for _ in "ab")
            operands = a.tensor, b.tensor, dense_sample(rng, (6, 6), dtype).tensor
            short = outcome(call, *operands)
            with through_the_gate(name):
                assert short == outcome(call, *operands), (a.description, b.description)


@pytest.mark.parametrize("name", CALLS)
def test_the_usual_operands_take_the_fast_path(name):
    for call in CALLS[name]:
        layout = CSR if name in ONLY_COMPRESSED else COO
        a = torch.eye(6).to_sparse(layout=layout)
        ran = primitives_run_by(lambda a=a, call=call: call(a, a, torch.ones(6, 6)))
        assert ran and all(step.startswith("_fast_") for step in ran)

"""An invalid sparse tensor gives an error that says where it is wrong, and harms nothing."""

import pytest
import torch

from torchsparsefix import ops, sparse_mode
from torchsparsefix._primitives import backends

from ..support.samples import BSC, BSR, CSC, CSR, assert_equal


def coo(rows, cols, **flags):
    return lambda: torch.sparse_coo_tensor([rows, cols], torch.ones(len(rows)), (2, 2), **flags)


def compressed(layout, pointers, indices, count=None, dtype=torch.int64):
    def build():
        index = [torch.tensor(array, dtype=dtype) for array in (pointers, indices)]
        shape = (*index[1].shape[:-1], count or index[1].shape[-1])
        values = torch.ones(shape + ((1, 1) if layout in (BSR, BSC) else ()))
        return torch.sparse_compressed_tensor(*index, values, (*shape[:-1], 2, 2), layout=layout)

    return build


INVALID = {
    "indices[1, 1] is 2, out of bounds for dimension 1 of size 2": coo([0, 1], [0, 2]),
    "indices[0, 0] is -1, out of bounds for dimension 0": coo([-1, 1], [0, 1]),
    "indices[0, 1] is 1099511627776, out": coo([0, 1 << 40], [0, 1], is_coalesced=True),
    "col_indices[1] is 2, out of bounds for size 2": compressed(CSR, [0, 1, 2], [0, 2]),
    "col_indices[0] is -7, out": compressed(BSR, [0, 1, 2], [-7, 1], dtype=torch.int32),
    "row_indices[1] is 4294967296, out": compressed(CSC, [0, 1, 2], [0, 1 << 32]),
    "crow_indices[0] is 1, but must be 0": compressed(CSR, [1, 1, 2], [0, 1]),
    "crow_indices[1] is 9, out of bounds for 2 entries": compressed(CSR, [0, 9, 2], [0, 1]),
    "ccol_indices[1] is -1, out of bounds": compressed(BSC, [0, -1, 2], [0, 1]),
    "crow_indices[2] is 1, but must be 2": compressed(CSR, [0, 1, 1], [0, 1]),
    "crow_indices has shape (2,), but must have shape (3,)": compressed(CSR, [0, 2], [0, 1]),
    "values has shape (3,), but must have shape (2,)": compressed(CSR, [0, 1, 2], [0, 1], 3),
}

BATCHED = {
    "crow_indices[0, 2] is 1, but must be 2": compressed(CSR, [[0, 1, 1], [0, 1, 2]], [[0, 1]] * 2),
    "ccol_indices[1, 1] is 3, out": compressed(CSC, [[0, 1, 2], [0, 3, 2]], [[0, 1]] * 2),
    "col_indices[1, 0] is 5, out": compressed(CSR, [[0, 1, 2]] * 2, [[0, 1], [5, 1]]),
}

ANY_SHAPE = [
    lambda a, x: a + a,
    lambda a, x: x.to_sparse() - a,
    lambda a, x: x + a,
    lambda a, x: a * x.to_sparse_csr(),
    lambda a, x: a * x,
    lambda a, x: a * x[0],
    lambda a, x: a * x[:, :1].to_sparse(),
    lambda a, x: a * 2,
    lambda a, x: a.mul_(x[0]),
    lambda a, x: a * x.double(),
    lambda a, x: a.to_dense(),
    lambda a, x: a.coalesce(),
    lambda a, x: ops.coalesce(a),
    lambda a, x: ops.eliminate_zeros(a),
    lambda a, x: ops.spmm(a, x),
    lambda a, x: ops.spmm(a, x[:, :0]),
    lambda a, x: ops.spmm(x, a, "amax"),
    lambda a, x: ops.spmm(a, x, "mean"),
    lambda a, x: ops.spmm(x.to_sparse(), a),
    lambda a, x: ops.spmm(a.detach().requires_grad_(), x),
    lambda a, x: ops.sddmm(a, x, x),
]

MATRIX_ONLY = [
    lambda a, x: a @ x,
    lambda a, x: x @ a,
    lambda a, x: a @ a,
    lambda a, x: a @ x[0],
    lambda a, x: torch.sparse.mm(a, x),
    lambda a, x: torch.addmm(a, x, x, beta=0),
    lambda a, x: x.add_(a),
    lambda a, x: x.t().add_(a),
    lambda a, x: x.addmm_(a, x.clone()),
]


@pytest.mark.parametrize("backend", ["reference", backends.current()])
@pytest.mark.parametrize("message", INVALID | BATCHED)
def test_every_operator_names_the_position_value_and_bound(message, backend):
    with backends.using(backend):
        for call in ANY_SHAPE + (MATRIX_ONLY if message in INVALID else []):
            x = torch.ones(2, 2)
            with pytest.raises(RuntimeError, match="argument '.*' is not a valid sparse") as error:
                call((INVALID | BATCHED)[message](), x)
            assert message in str(error.value)
            assert x.tolist() == [[1, 1], [1, 1]]


def test_error_names_the_argument_at_fault():
    expecttest = pytest.importorskip("expecttest")
    good = torch.eye(3).to_sparse_csr()
    bad = torch.sparse_csr_tensor([0, 2, 1, 3], [0, 1, 2], torch.ones(3), (3, 3))
    messages = []
    for call in (ops.add, torch.mm, sparse_mode()(torch.mul)):
        with pytest.raises(RuntimeError) as error:
            call(good, bad)
        messages.append(str(error.value).replace(": crow", ":\n  crow"))
    expecttest.assert_expected_inline(
        "\n".join(messages),
        """\
add: argument 'b' is not a valid sparse tensor:
  crow_indices[2] is 1, less than the 2 before it
mm: argument 'mat2' is not a valid sparse tensor:
  crow_indices[2] is 1, less than the 2 before it
mul: argument 'other' is not a valid sparse tensor:
  crow_indices[2] is 1, less than the 2 before it""",
    )


def test_false_coalesced_flag_gives_the_right_result(device):
    a = torch.sparse_coo_tensor(
        [[1, 0, 1], [0, 1, 0]], [1.0, 2.0, 4.0], (2, 2), is_coalesced=True, device=device
    )
    dense = torch.tensor([[0.0, 2.0], [5.0, 0.0]], device=device)
    for call in (torch.add, torch.mul, torch.mm):
        assert_equal(call(a, a), call(dense, dense))
        assert_equal(call(a, dense), call(dense, dense))
    assert a.coalesce().values().tolist() == [2, 5]
    assert not (a * 2).is_coalesced()


@pytest.mark.parametrize("sparse", [False, True])
def test_vector_is_refused_as_a_compressed_layout(sparse):
    vector = torch.ones(2).to_sparse() if sparse else torch.ones(2)
    for convert in (
        vector.to_sparse_csr,
        vector.to_sparse_csc,
        lambda: vector.to_sparse_bsr((1, 1)),
        lambda: vector.to_sparse(layout=CSR),
    ):
        with pytest.raises(RuntimeError, match="needs two dimensions"):
            convert()


def test_wrong_arguments_are_explained():
    a = torch.eye(2).to_sparse()
    for call, kind, message in [
        (lambda: ops.spmm(a, [[1.0]]), TypeError, "'b' must be a Tensor, not list"),
        (lambda: ops.spmm(a, torch.ones(3, 2)), RuntimeError, r"multiplied \(2x2 and 3x2\)"),
        (lambda: ops.spmm(a, torch.ones(2).double()), RuntimeError, "same dtype"),
        (lambda: ops.spmm(a, torch.ones(2), "prod"), RuntimeError, "reduce must be"),
        (lambda: ops.spmm(a, a, "amax"), RuntimeError, "one sparse and one dense"),
        (lambda: ops.coalesce(torch.ones(2)), RuntimeError, "must be a sparse tensor"),
        (lambda: ops.sddmm(a, torch.ones(3, 2), torch.ones(2, 2)), RuntimeError, "pattern's shape"),
        (lambda: ops.add(a, torch.ones(2, device="meta")), RuntimeError, "same device"),
    ]:
        with pytest.raises(kind, match=message):
            call()

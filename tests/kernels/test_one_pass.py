"""The kernel for both gradients, and the plan of vector products, beside the kernels they replace.

Neither may change a bit of any result, so that it does not matter which of them a call takes.
"""

import pytest
import torch
from torch.testing import assert_close

from torchsparsefix import prepare
from torchsparsefix._primitives import backends, calls, fused
from torchsparsefix._primitives.backends import KERNELS

from ..support.profiling import primitives_run_by

DTYPES = [torch.float32, torch.float64]
# By name: the lengths of the rows, and the number of columns.
PATTERNS = {
    "every short length": ([*range(40)] * 3, 50),
    "long rows": ([0, 255, 256, 257, 3, 511, 512, 513, 1023, 1024, 1025, 0, 2048, 2049], 2100),
    "a row beyond 16 bits": ([2, 70_000, 1, 0], 70_001),
    "columns beyond 16 bits": ([5, 0, 17, 33] * 30, 66_000),
    "many chunks": ([7, 1, 0, 19] * 1500, 300),
    "no entries": ([0] * 5, 4),
    "no rows": ([], 4),
}


@pytest.fixture(params=backends.available()[1:])
def instruction_set(request):
    with backends.using(request.param):
        yield


def _matrix(name, dtype, index_dtype=torch.int32):
    """Return the arrays and the shape of a canonical matrix, in the kernels' order."""
    lengths, cols = PATTERNS[name]
    torch.manual_seed(0)
    lengths = torch.tensor(lengths, dtype=torch.int64)
    pointers = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    rows = torch.repeat_interleave(lengths)
    pitch = cols // lengths[rows]
    columns = (torch.arange(len(rows)) - pointers[rows]) * pitch
    columns += (torch.rand(len(rows)) * pitch).long()
    values = torch.randn(len(rows), dtype=dtype)
    return pointers.to(index_dtype), columns.to(index_dtype), (len(lengths), cols), values


def _same_bits(found, expected):
    assert torch.equal(found, expected) and torch.equal(found.signbit(), expected.signbit())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PATTERNS)
def test_a_plan_changes_no_bit(instruction_set, name, dtype):
    pointers, columns, shape, values = _matrix(name, dtype)
    plan = fused.plan_columns(pointers, columns, shape, 0)
    vector = torch.randn(shape[1], 2, dtype=dtype)[:, 0]
    for scales, x in ((values, vector), (values.abs() * -0.0, vector.abs())):
        expected = fused.spmv(pointers, columns, shape, scales, x, False, 0)
        _same_bits(fused.planned_spmv(plan, pointers, columns, scales, x), expected)


def test_a_plan_refuses_what_does_not_fit():
    pointers, columns, shape, values = _matrix("every short length", torch.float32)
    plan = fused.plan_columns(pointers, columns, shape, 0)
    with pytest.raises(RuntimeError, match="do not fit the plan"):
        fused.planned_spmv(plan, pointers, columns, values, torch.ones(shape[1] - 1))
    with pytest.raises(RuntimeError, match="out of bounds"):
        fused.plan_columns(pointers, columns + 1000, shape, 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PATTERNS)
def test_one_pass_gives_the_bits_of_two(instruction_set, name, dtype):
    *pattern, values = _matrix(name, dtype, torch.int32 if dtype is torch.float32 else torch.int64)
    shape = pattern[2]
    for width in (8,) if shape[1] > 10_000 else (3, 8, 16, 32, 64, 128):
        left, right = (torch.randn(size, width, dtype=dtype) for size in shape)
        dots = KERNELS["_sddmm"](*pattern, left, right, 0)
        for transpose, grad, dense in ((False, right, left), (True, left, right)):
            found = fused.spmm_gradients(*pattern, values, grad, dense, transpose, 0)
            _same_bits(found[0], dots)
            _same_bits(found[1], KERNELS["_spmm"](*pattern, values, grad, transpose, 0))


def test_one_pass_checks_the_indices():
    pointers, columns, shape, values = _matrix("every short length", torch.float32)
    left, right = (torch.ones(size, 16) for size in shape)
    for transpose, operands in ((True, (left, right)), (False, (right, left))):
        with pytest.raises(RuntimeError, match="out of bounds"):
            fused.spmm_gradients(pointers, columns + 20, shape, values, *operands, transpose, 0)


def _prepared(name="many chunks"):
    pointers, columns, shape, values = _matrix(name, torch.float32)
    return prepare(torch.sparse_csr_tensor(pointers, columns, values, shape))


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "prepared", "prepared, transposed"])
def test_every_form_gets_both_gradients_from_one_pass(form):
    dense = _prepared("every short length").to_dense().requires_grad_()
    a = dense.detach().to_sparse(layout=getattr(torch, f"sparse_{form}", torch.sparse_csr))
    if "prepared" in form:
        a = prepare(a.t()).t().detach() if "transposed" in form else prepare(a)
    x, grad = torch.randn(50, 16, requires_grad=True), torch.randn(120, 16)
    out, found = torch.sparse.mm(a.requires_grad_(), x), []
    ran = primitives_run_by(lambda: found.extend(torch.autograd.grad(out, (a, x), grad)))
    assert "_spmm_gradients" in ran
    to_a, to_x = torch.autograd.grad(dense @ x, (dense, x), grad)
    assert_close((found[0].to_dense(), found[1]), (to_a * (dense != 0), to_x), atol=1e-4, rtol=1e-4)


def test_one_pass_takes_a_batch_of_gradients():
    p, x = _prepared("every short length"), torch.randn(50, 16, requires_grad=True)
    leaves, grads = (p.values().clone().requires_grad_(), x), torch.randn(2, 120, 16)
    out = calls.spmm(p._pattern, *leaves)
    last = torch.autograd.grad(out, leaves, grads[1], retain_graph=True)
    both = torch.autograd.grad(out, leaves, grads, is_grads_batched=True)
    assert_close([found[1] for found in both], list(last))


def test_any_number_of_threads_gives_the_same_bits():
    p, found, before = _prepared(), [], torch.get_num_threads()
    values, x = p.values().clone().requires_grad_(), torch.randn(300, 16, requires_grad=True)
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            gradients = torch.autograd.grad((p.with_values(values) @ x).sin().sum(), (values, x))
            found.append([*gradients, *(p @ x.detach()[:, 0] for _ in range(3))])
    finally:
        torch.set_num_threads(before)
    assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


def test_repeated_vector_products_get_a_plan_that_follows_the_values():
    p, x = _prepared("every short length"), torch.randn(50)
    first = p @ x
    for _ in range(5):
        p @ x
    assert primitives_run_by(lambda: p @ x) == {"_planned_spmv"}
    p.values().mul_(2)
    assert torch.equal(p @ x, 2 * first)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        p @ x[1:]
    with torch.autocast("cpu"):
        assert (p @ x).dtype is torch.bfloat16
    (to_x,) = torch.autograd.grad((p @ x.requires_grad_()).sum(), x)
    assert_close(to_x, p.to_dense().sum(0))


def test_a_symmetric_pattern_keeps_its_indices_once():
    dense = torch.tensor([[1.0, 2, 0], [3, 0, 4], [0, 5, 0]])
    for matrix, is_shared in ((dense, True), (dense.roll(1, 1), False)):
        p = prepare(matrix.to_sparse())
        assert_close(p.t() @ dense, matrix.T @ dense)
        assert (p._t_columns.data_ptr() == p._columns.data_ptr()) is is_shared


def test_a_graph_compiled_for_a_symmetric_pattern_serves_another():
    dense = torch.tensor([[1.0, 2, 0], [3, 0, 4], [0, 5, 0]])
    step = torch.compile(lambda p, x: p.t() @ (p @ x), backend="aot_eager", fullgraph=True)
    for matrix in (dense, dense.roll(1, 1)):
        assert_close(step(prepare(matrix.to_sparse()), dense), matrix.T @ matrix @ dense)

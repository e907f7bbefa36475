"""Whole calls with our CUDA library, on a GPU or on the shim: values, waits and graph capture."""

import os

import pytest
import torch

from torchsparsefix import ops
from torchsparsefix._primitives import backends

from ..support.samples import assert_equal
from .emulation import LIBRARY_VARIABLE
from .waits import CALLS, NEVER_WAIT, OURS_NEVER_WAIT, WAIT_ONCE, Operands, waits

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def gpu():
    if LIBRARY_VARIABLE in os.environ:
        return "cpu"
    if not (torch.cuda.is_available() and backends.is_native("cuda")):
        pytest.skip("needs a GPU and the CUDA library, or the shim")
    return "cuda"


@pytest.fixture(params=["default", "ours"])
def route(request):
    with backends.gpu_route(request.param):
        yield request.param


@pytest.mark.parametrize("name", CALLS)
def test_a_call_has_the_dense_result(name, route, gpu):
    assert_equal(CALLS[name](Operands(gpu)), CALLS[name](Operands("cpu", sparse=False)))


@pytest.mark.parametrize("name", NEVER_WAIT)
def test_a_call_that_does_not_wait_in_stock_does_not_wait(name, route, gpu):
    operands = Operands(gpu)
    assert waits(lambda: NEVER_WAIT[name](operands), gpu) == 0


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in OURS_NEVER_WAIT]
    + [(name, dtype) for name in NEVER_WAIT for dtype in (torch.bfloat16, torch.int64)],
    ids=str,
)
def test_our_kernels_do_not_wait(name, dtype, gpu):
    operands = Operands(gpu, dtype)
    with backends.gpu_route("ours"):
        assert waits(lambda: CALLS[name](operands), gpu) == 0


@pytest.mark.parametrize("name", WAIT_ONCE)
def test_a_size_or_a_check_takes_one_wait(name, gpu):
    operands = Operands(gpu)
    with backends.gpu_route("ours"):
        assert waits(lambda: WAIT_ONCE[name](operands), gpu) == 1


@needs_gpu
@pytest.mark.parametrize("name", NEVER_WAIT)
def test_a_call_is_captured_in_a_graph(name, route, gpu):
    operands, graph = Operands(gpu), torch.cuda.CUDAGraph()
    NEVER_WAIT[name](operands)
    with torch.cuda.graph(graph):
        result = NEVER_WAIT[name](operands)
    twins = Operands("cpu", sparse=False)
    operands.x.mul_(2), twins.x.mul_(2)
    graph.replay()
    assert_equal(result, NEVER_WAIT[name](twins))


@needs_gpu
@pytest.mark.parametrize("name", NEVER_WAIT)
def test_pytorch_sees_no_synchronisation(name, route, gpu):
    operands = Operands(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = NEVER_WAIT[name](operands)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(result, NEVER_WAIT[name](Operands("cpu", sparse=False)))


def test_a_checked_call_names_a_bad_index_at_once(route, gpu):
    bad = torch.sparse_csr_tensor([0, 1, 2], [0, 7], [1.0, 2.0], (2, 2), device=gpu)
    x, message = torch.ones(2, 2, device=gpu), r"col_indices\[1\] is 7, out of bounds for size 2"
    with pytest.raises(RuntimeError, match=message):
        ops.spmm(bad, x)
    with torch.sparse.check_sparse_tensor_invariants():
        for call in (torch.mm, torch.sparse.mm, torch.add, torch.mul, lambda a, x: a * 2):
            with pytest.raises(RuntimeError, match=message):
                call(bad, x)
    assert x.sum() == 4


def test_a_checked_call_does_not_leave_unsorted_columns_to_stock(route, gpu):
    a = torch.sparse_csr_tensor([0, 3, 3], [1, 0, 1], [1.0, 2.0, 4.0], (2, 2), device=gpu)
    with torch.sparse.check_sparse_tensor_invariants():
        product, coo = a @ a, a.to_sparse()
    assert_equal(product, torch.tensor([[4.0, 10.0], [0.0, 0.0]]))
    assert coo.values().tolist() == [2, 5]


def test_running_out_of_memory_raises_the_error_that_users_catch(gpu):
    side = 2**22
    a = torch.sparse_coo_tensor([[0], [0]], [1], (side, side), device=gpu)
    with backends.gpu_route("ours"), pytest.raises(torch.OutOfMemoryError):
        ops.to_dense(a)

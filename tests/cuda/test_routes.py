"""The routes that a GPU takes, followed by CPU tensors. Stock's CPU kernels stand in for CUDA's."""

import types

import pytest
import torch

from torchsparsefix._dispatch.record import OPERATORS
from torchsparsefix._primitives import backends
from torchsparsefix._stock.table import ROWS

from ..support.profiling import primitives_run_by
from ..support.samples import assert_equal
from .waits import CALLS, Operands

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="MKL plays cuSPARSE")


@pytest.fixture
def without_the_library():
    with backends.emulated_gpu("it is switched off"):
        yield


@pytest.fixture
def with_the_library():
    with backends.emulated_gpu(None):
        yield


def test_every_route_is_for_declared_operators():
    assert {name for route in ROWS for name in route.operators.split()} <= {*OPERATORS, "unary"}


@pytest.mark.filterwarnings("error:torchsparsefix runs without")
@pytest.mark.parametrize("name", CALLS)
def test_no_call_that_stock_serves_reaches_the_reference(name, without_the_library):
    assert_equal(CALLS[name](Operands("cpu")), CALLS[name](Operands("cpu", sparse=False)))


@pytest.mark.filterwarnings("error:torchsparsefix runs without")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_learnable_edges_train_on_stocks_kernels(layout, without_the_library):
    weights, x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True), torch.tensor([[1.0], [10.0]])
    if layout is torch.sparse_coo:
        a = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], weights, (2, 2))
    else:
        a = torch.sparse_csr_tensor([0, 1, 3], [0, 1, 0], weights, (2, 2))
    torch.sparse.mm(a, x.requires_grad_()).sum().backward()
    assert (weights.grad.tolist(), x.grad.tolist()) == ([1, 10, 1], [[4], [2]])


def test_what_stock_lacks_takes_the_reference_with_one_warning(without_the_library):
    a = torch.eye(3, dtype=torch.bool).to_sparse_csr()
    with pytest.warns(UserWarning, match="because it is switched off") as caught:
        for _ in range(2):
            assert (a @ torch.tensor([True, False, True])).tolist() == [True, False, True]
    assert len(caught) == 1


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_stock_gets_right_runs_no_kernel_of_ours(name, with_the_library):
    operands = Operands("cpu")
    assert primitives_run_by(lambda: CALLS[name](operands)) == set()


def deterministically(call):
    torch.use_deterministic_algorithms(True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "switch", [backends.gpu_route("ours"), None], ids=["forced", "deterministic"]
)
def test_a_switch_forces_our_kernels(switch, with_the_library):
    a, x = torch.eye(3).to_sparse_csr(), torch.ones(3, 2)
    call = switch(lambda: a @ x) if switch else lambda: deterministically(lambda: a @ x)
    assert primitives_run_by(call) == {"_spmm"}


def test_an_uncoalesced_sum_concatenates_if_either_operand_is_uncoalesced(with_the_library):
    loose = torch.sparse_coo_tensor([[7] * 9], [1.0] * 9, (20,))
    crowded = torch.sparse_coo_tensor([[7] * 11], [1.0] * 11, (20,))
    one = torch.sparse_coo_tensor([[3]], [1.0], (20,)).coalesce()
    for route in ("default", "ours"):
        with backends.gpu_route(route):
            assert (one + loose)._nnz() == 10
            assert (crowded + crowded)._nnz() == 1  # 22 would be more than its positions


def test_a_library_that_does_not_load_is_left_out(tmp_path, monkeypatch):
    (tmp_path / "_cuda.abi3.so").write_text("not a library")
    monkeypatch.setattr(backends, "_PACKAGE", tmp_path)
    monkeypatch.delenv("TORCHSPARSEFIX_CUDA", raising=False)
    for name, value in {"library": None, "absence": "", "faults": {}}.items():
        monkeypatch.setattr(backends._Gpu, name, value)
    backends._load_cuda()
    assert "does not load" in backends.gpu_fault(0)


def test_a_library_without_a_kernel_for_the_device_is_left_out(monkeypatch):
    library = types.SimpleNamespace(sparsefix_cuda_probe=lambda device: 209 * device)
    monkeypatch.setattr(backends._Gpu, "library", library)
    monkeypatch.setattr(backends._Gpu, "faults", {})
    assert backends.gpu_fault(0) is None
    assert "no kernel for this GPU (CUDA error 209)" in backends.gpu_fault(1)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_gradient_on_another_pattern_is_paired_by_index(layout, with_the_library):
    a = torch.eye(2).to_sparse(layout=layout).requires_grad_()
    grad = torch.tensor([[3.0, 5.0], [0.0, 0.0]]).to_sparse(layout=layout)
    assert torch.autograd.grad(a.relu(), a, grad)[0].to_dense().tolist() == [[3, 0], [0, 0]]


WRITES = {
    "sub_": lambda a, x: x.sub_(a),
    "sub, out": lambda a, x: torch.sub(x, a, out=x),
    "addmv_": lambda a, x: x[0].addmv_(a, x[1]),
    "mv, out": lambda a, x: torch.mv(a, x[0], out=x[1]),
    "mm, resizing": lambda a, x: torch.mm(a, x, out=torch.empty(0)),
}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_stock_lacks_takes_our_kernels(name, layout, with_the_library):
    a, x = torch.tensor([[1.0, 0.0], [2.0, 3.0]]), torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    want = WRITES[name](a, x.clone())
    assert_equal(WRITES[name](a.to_sparse(layout=layout), x), want)


@pytest.mark.filterwarnings("error:torchsparsefix runs without")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int16], ids=str)
def test_a_step_with_repeats_needs_no_library_and_rounds_once(dtype, without_the_library):
    rows = torch.tensor([[2] * 512 + [0]])
    grad = torch.sparse_coo_tensor(rows, torch.ones(1, 1, dtype=dtype).expand(513, 2), (3, 2))
    table = torch.ones(3, 2, dtype=dtype).add_(grad, alpha=-2)
    assert torch.equal(table, torch.tensor([[-1] * 2, [1] * 2, [-1023] * 2]).to(dtype))
    assert grad.to_dense()[:, 0].tolist() == [1, 0, 512]

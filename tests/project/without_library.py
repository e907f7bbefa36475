"""Programs for an installation without its native library: `without_library.py [no-mkl]`.

Prints one line for each program that fails.
"""

import sys
import warnings

import pytest
import torch

if "no-mkl" in sys.argv:
    torch.backends.mkl.is_available = lambda: False

import torchsparsefix

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)


def same(found, expected):
    torch.testing.assert_close(found.to_dense(), expected, equal_nan=True)


def falsely_flagged(dtype=torch.float32):
    values = torch.tensor([1, 2, -1]).to(dtype)
    indices = [[1, 0, 1], [0, 1, 0]]
    return torch.sparse_coo_tensor(indices, values, (2, 2), is_coalesced=True)


def repeated():
    """As SciPy may hand it over: unsorted, and with a column twice in a row."""
    return torch.sparse_csr_tensor([0, 3, 4], [1, 0, 1, 0], [0.5, 2.0, 0.5, 3.0], (2, 2))


def scaled_in_place(a):
    return a.mul_(2).coalesce().abs()


@program
def a_false_flag_is_not_trusted():
    dense, x = torch.tensor([[0.0, 2.0], [0.0, 0.0]]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    for call in (
        torch.abs,
        torch.Tensor.abs_,
        lambda a: a.pow(2),
        lambda a: a.norm(),
        lambda a: a @ x,
        lambda a: a[1].abs(),
        lambda a: torch.stack([a, a.long()]),
        lambda a: a.div(2, rounding_mode="floor"),
    ):
        same(call(falsely_flagged()), call(dense.clone()))
    assert falsely_flagged().coalesce().values().tolist() == [2, 0]
    same(scaled_in_place(falsely_flagged()), dense * 2)
    same(torchsparsefix.ops.coalesce(falsely_flagged()).abs(), dense)


@program
def repeated_columns_mean_their_sum():
    dense = torch.tensor([[2.0, 1.0], [3.0, 0.0]])
    for call in (lambda a: a[0].long(), lambda a: a[0].pow(2), lambda a: a[:, 1].pow(2)):
        same(call(repeated()), call(dense))
    a = repeated().requires_grad_()
    torch.sparse.mm(a, torch.ones(2, 3)).sum().backward()
    same(a.grad, torch.tensor([[3.0, 3.0], [3.0, 0.0]]))
    opposite = torch.sparse_coo_tensor([[0, 0]], [2.0, -1.0], (1,))
    same(opposite / torch.zeros(1), torch.tensor([torch.inf]))


@program
def sums_do_not_drift():
    count = 10**6
    hub = torch.sparse_csr_tensor([0, count], torch.arange(count), torch.full((count,), 0.1))
    assert abs(hub.sum(1, keepdim=True).to_dense().item() - 10**5) < 10
    assert abs(hub.to_sparse().sum(1).to_dense().item() - 10**5) < 10
    ones = torch.ones(1024, dtype=torch.bfloat16)
    a = torch.sparse_coo_tensor(torch.zeros(2, 1024, dtype=torch.int64), ones, (40, 40))
    for layout in (torch.sparse_csr, torch.sparse_csc):
        assert a.to_sparse(layout=layout).values().tolist() == [1024]


@program
def a_lopsided_sum_stays_bounded():
    many = torch.sparse_coo_tensor([[0] * 9], [1.0] * 9, (100,))
    one = torch.sparse_coo_tensor([[0, 0]], [1.0, 1.0], (100,))
    assert (many + one).is_coalesced()


@program
def softmax_needs_no_memory_by_the_shape():
    a = torch.sparse_coo_tensor([[2**49], [7]], [1.0], (2**50, 8))
    assert torch.sparse.softmax(a, 1).coalesce().values().tolist() == [1]


@program
def a_bad_index_is_an_error():
    for call in (lambda a: a[0], lambda a: a.sum(1), lambda a: a.index_select(1, torch.arange(2))):
        a = repeated()
        a.crow_indices()[1] = 9
        with pytest.raises(RuntimeError, match=r"crow_indices\[1\] is 9"):
            call(a)
    a = torch.sparse_coo_tensor([[0, 9], [0, 0]], [1.0, 1.0], (2, 2), is_coalesced=True)
    for call in (lambda: a.sum(1), a.coalesce, lambda: a.index_select(0, torch.arange(2))):
        with pytest.raises(RuntimeError, match="is 9"):
            call()


@program
def an_index_spoilt_before_backward_is_an_error():
    for factor in range(2):
        a, x = torch.eye(2).to_sparse_csr(), torch.ones(2, 2)
        (a, x)[factor].requires_grad_()
        loss = torchsparsefix.ops.spmm(a, x).sum()
        a.detach().col_indices().numpy()[1] = 10**8
        with pytest.raises(RuntimeError, match="100000000"):
            loss.backward()


@program
def a_stale_view_scales_without_gradients():
    base = torch.ones(2, 2, 2, requires_grad=True) * 1
    view = base.unbind()[0]
    with torch.no_grad():
        base.mul_(2)
        same(repeated() * view, torch.tensor([[4.0, 2.0], [6.0, 0.0]]))


@program
def a_few_entries_widen_no_large_operand():
    table = torch.ones(10**4, 64, dtype=torch.bfloat16)
    a = torch.sparse_coo_tensor([[1], [2]], [2.0], (10**4, 10**4), dtype=torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert (a @ table).sum() == 128
        assert table.addmm_(a, table.clone())[1, 0] == 3
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1.5 * table.nbytes


@program
def a_dtype_that_only_stock_takes_goes_to_stock():
    a = torch.sparse_coo_tensor([[0]], torch.tensor([1j]).chalf(), (2,))
    assert (a * 2)._values().cfloat().tolist() == [2j]
    a = torch.sparse_coo_tensor([[0, 1]], torch.ones(2).to(torch.float8_e4m3fn), (2,))
    assert (a * 2)._values().float().tolist() == [2, 2]


@program
def a_dense_factor_gets_a_gradient_that_any_formula_takes():
    x = torch.ones(2, 2, requires_grad=True)
    (torch.eye(2).to_sparse() * x.cumsum(1)).sum().backward()
    same(x.grad, torch.tensor([[1.0, 0.0], [1.0, 1.0]]))


@program
def other_devices_do_not_take_the_routes():
    layer = torchsparsefix.nn.SparseLinear(torch.eye(4), torch.zeros(4))
    moved = {name: x.to("meta") for name, x in layer.named_parameters()}
    assert torch.func.functional_call(layer, moved, torch.ones(2, 4, device="meta")).shape == (2, 4)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for function in PROGRAMS:
        try:
            function()
        except (Exception, pytest.fail.Exception) as error:
            print(function.__name__, repr(error)[:200], flush=True)

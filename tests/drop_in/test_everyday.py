"""Programs that the overrides of everyday calls must leave as they are on stock."""

import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from torch.utils.flop_counter import FlopCounterMode

from ..support.samples import COO, CSR
from .common import assert_stands_for, build, dense, in_mode, over, sparse, unsorted_arrays


def test_a_recomputed_function_is_not_taken_for_a_derivative_formula():
    a, x = (dense().abs() + 1).to_sparse_csr(), torch.ones(6, 2, requires_grad=True)

    def scaled(x):
        with torch.no_grad():
            degrees = a.sum(1, keepdim=True).values()
        return x * degrees[:, None]

    checkpoint(scaled, x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad[:, 0], a.to_dense().sum(1))


def test_nor_is_a_hook():
    a = sparse(COO).requires_grad_()
    clamped = a.clamp(min=0)
    clamped.register_hook(lambda grad: a >= 0)
    with pytest.raises(RuntimeError, match="would change a sparse tensor's zeros"):
        clamped.to_dense().sum().backward()


def test_a_formula_is_known_through_a_dispatch_mode():
    a = sparse(COO).requires_grad_()
    with FlopCounterMode(display=False):
        a.sin().to_dense().sum().backward()
    assert_stands_for(a.grad, dense().cos() * (dense() != 0))


def test_the_divisor_of_a_table_gets_a_sparse_gradient():
    scale = torch.ones(3, 1, requires_grad=True)
    F.embedding(torch.tensor([0, 2, 0]), torch.ones(3, 2) / scale, sparse=True).sum().backward()
    assert scale.grad.is_sparse
    assert_stands_for(scale.grad, torch.tensor([[-4.0], [0.0], [-2.0]]))


@pytest.mark.parametrize("make", [lambda: sparse(COO), lambda: torch.ones(300, 300).to_sparse()])
def test_the_gradient_of_a_whole_sum_is_coalesced(make):
    a = make().requires_grad_()
    torch.sparse.sum(a).backward()
    assert a.grad.values().tolist() == [1] * a._nnz()


_ROW = torch.tensor([[True], [False], [False]])


@over(
    "write",
    {
        "floor_divide_": lambda a: a.floor_divide_(2),
        "masked_fill_": lambda a: a.masked_fill_(_ROW, 0),
        "clamp_": lambda a: a.clamp_(max=torch.tensor([4.0, 5.0])),
        "lerp_": lambda a: a.lerp_(a * 3, 0.5),
    },
)
def test_a_write_through_data_reaches_an_uncoalesced_gradient(write):
    grad = torch.sparse_coo_tensor([[2, 0, 2]], torch.tensor([[3.0, 1], [7, 2], [5, 9]]), (3, 2))
    want = write(grad.to_dense())
    write(grad.data)
    assert_stands_for(grad, want)


def test_a_sparse_sum_of_a_huge_learnable_matrix_is_not_refused():
    side = 40_000
    a = torch.sparse_csr_tensor(torch.arange(side + 1), torch.arange(side), torch.ones(side))
    total = a.requires_grad_().sum(1, keepdim=True, dtype=torch.float64)
    assert total.values().sum() == side


def test_a_module_cast_keeps_hooks_and_says_when_it_cannot_keep_the_parameter():
    model, calls = torch.nn.ParameterList([sparse(CSR)]), []
    model[0].register_hook(lambda grad: calls.append("gradient"))
    model[0].register_post_accumulate_grad_hook(lambda leaf: calls.append("leaf"))
    loss = torch.sparse.mm(model.double()[0], torch.ones(6, 1, dtype=torch.float64)).sum()
    loss.backward(retain_graph=True)
    assert calls == ["gradient", "leaf"]
    with pytest.warns(UserWarning, match="make its optimizer again"):
        model.float()


def test_a_collating_function_can_be_sent_to_a_worker():
    function = functools.partial(collate, collate_fn_map={**default_collate_fn_map})
    assert pickle.loads(pickle.dumps(function))([torch.ones(2)] * 3).shape == (3, 2)


def test_negation_in_the_mode_keeps_the_entries():
    a = build(COO, *unsorted_arrays(COO))
    assert torch.equal(in_mode(torch.neg)(a)._values(), -a._values())


def test_diag_is_a_copy_that_can_be_written_to():
    assert torch.diag(sparse(CSR)).add_(torch.ones(6).to_sparse()).tolist() == [8, 1, 1, 1, 0, 1]

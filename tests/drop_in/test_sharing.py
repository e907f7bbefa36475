"""A write shows in the tensors in which stock shows it, and in no others."""

import pytest
import torch

import torchsparsefix

from ..support.samples import COO, CSC, CSR
from .common import (
    COMPRESSED,
    LAYOUTS,
    assert_stands_for,
    build,
    dense,
    indices_of,
    over,
    sparse,
    unsorted_arrays,
    values_of,
)


def _strided(array):
    return array.repeat_interleave(2, 0)[::2]


def _offset(array):
    return torch.cat([array, array])[len(array) :]


def _in_numpy(array):
    pytest.importorskip("numpy")
    return torch.from_numpy(array.numpy().copy())


STORAGES = {"plain": torch.clone, "strided": _strided, "offset": _offset, "numpy": _in_numpy}
ALIASES = {
    "data": lambda module: module.weight.data,
    "detach": lambda module: module.weight.detach(),
    "state_dict": lambda module: module.state_dict()["weight"],
}
# Each keeps the pattern, and does the same to dense tensors. `b` has the pattern of `a`.
UPDATES = {
    "mul_": lambda a, b: a.mul_(-3),
    "neg_": lambda a, b: a.neg_(),
    "add_": lambda a, b: a.add_(b, alpha=4),
    "sub_": lambda a, b: a.sub_(b, alpha=3),
    "mul_ by a matrix": lambda a, b: a.mul_(b),
    "moving average": lambda a, b: a.mul_(0.75).add_(b, alpha=0.5),
}


def _module(weight):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(weight)
    return module


@over("alias", ALIASES)
@over("update", UPDATES)
@over("layout", LAYOUTS)
def test_an_update_on_the_same_pattern_reaches_the_parameter(layout, update, alias, device):
    module = _module(sparse(layout, device=device))
    update(alias(module), sparse(layout, device=device))
    assert_stands_for(module.weight, update(dense(device=device), dense(device=device)))


@over("name", ["mul_", "add_", "moving average"])
@over("storage", STORAGES)
@over("layout", COMPRESSED)
def test_an_update_through_data_reaches_unsorted_arrays_wherever_they_lie(layout, storage, name):
    indices, values = unsorted_arrays(layout)
    module = _module(build(layout, [*map(storage, indices)], storage(values)))
    UPDATES[name](module.weight.data, sparse(layout))
    assert_stands_for(module.weight, UPDATES[name](dense(), dense()))


@over("storage", STORAGES)
@over("layout", COMPRESSED)
def test_scaling_writes_into_the_values_that_a_compressed_matrix_was_built_on(layout, storage):
    indices, values = unsorted_arrays(layout)
    given = storage(values)
    build(layout, indices, given).mul_(5)
    assert given.equal(values * 5)


@over(
    "case",
    {
        "clamp_": (lambda grad: grad.clamp_(max=2), 2),
        "div_": (lambda grad: grad.div_(6), 1),
        "neg_": (lambda grad: grad.neg_(), -6),
    },
)
def test_an_update_of_a_gradient_arrives_while_its_values_are_held(case, device):
    update, want = case
    table = torch.nn.Embedding(7, 3, sparse=True, device=device)
    table(torch.tensor([5, 2], device=device)).backward(torch.full((2, 3), 6.0, device=device))
    held = table.weight.grad._values()
    try:
        update(table.weight.grad.data)
    except NotImplementedError as error:  # stock has no clamp_, so it may be refused
        assert "clamp" in str(error)
        want = 6
    assert table.weight.grad.to_dense()[[2, 5]].unique().tolist() == [want]
    assert len(held) == 2


@over(
    "update",
    {
        "add_": lambda a, b: a.add_(b),
        "sub_": lambda a, b: a.sub_(b, alpha=2),
        "mul_": lambda a, b: a.mul_(b),
    },
)
@over("other", {"same pattern": dense, "other pattern": lambda: dense().T})
def test_a_coo_update_by_a_matrix_spares_the_values_that_the_caller_holds(other, update):
    weights = sparse(COO)._values().clone()
    a = build(COO, indices_of(sparse(COO)), weights, is_coalesced=True)
    update(a, other().to_sparse())
    assert_stands_for(a, update(dense(), other()))
    assert weights.equal(sparse(COO)._values())


def _follows_its_source(convert, layout, storage):
    original = sparse(layout)
    given = storage(values_of(original))
    result = convert(build(layout, indices_of(original), given, is_coalesced=True))
    assert_stands_for(result, dense())
    given.mul_(2)
    follows = not result.to_dense().equal(dense())
    assert_stands_for(result, dense() * (2 if follows else 1))
    return follows


@pytest.mark.sampled(15)
@over("storage", STORAGES)
@over("source", [COO, CSR, CSC])
@over("target", [COO, CSR, CSC])
def test_a_conversion_shares_values_exactly_where_stock_does(target, source, storage):
    def convert(a):
        return a.to_sparse(layout=target)

    with torchsparsefix.unpatched():
        want = _follows_its_source(convert, source, storage)
    assert _follows_its_source(convert, source, storage) == want


@over(
    "call",
    {
        "a * 1": lambda a: a * 1,
        "a + empty": lambda a: a + torch.zeros_like(dense()).to_sparse(layout=a.layout),
        "empty + a": lambda a: torch.zeros_like(dense()).to_sparse(layout=a.layout) + a,
        "clone": torch.clone,
    },
)
@over("layout", [COO, CSR, CSC])
def test_arithmetic_that_changes_nothing_still_gives_values_of_its_own(layout, call):
    assert not _follows_its_source(call, layout, torch.clone)


@over("layout", COMPRESSED)
def test_a_matrix_that_grows_leaves_the_shape_of_the_callers_learnable_values(layout):
    corner = torch.zeros_like(dense())
    corner[2, 2] = 9
    original = sparse(layout)
    given = original.values().clone().requires_grad_()
    a = build(layout, [array.clone() for array in indices_of(original)], given)
    with torch.no_grad():
        a += corner.to_sparse(layout=layout, blocksize=given.shape[1:] or None)
    assert_stands_for(a, dense() + corner)
    assert given.shape == original.values().shape


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_an_embeddings_gradient_outlives_the_buffer_of_ids(dtype):
    table, ids = torch.nn.Embedding(4, 1, sparse=True), torch.empty(2, dtype=dtype)
    for batch in ([0, 1], [2, 3]):
        table(ids.copy_(torch.tensor(batch))).sum().backward()
    ids.zero_()
    assert_stands_for(table.weight.grad, torch.ones(4, 1))


@pytest.mark.parametrize(
    "batch, source, target", [((), COO, CSC), ((2,), CSR, CSC), ((2,), CSC, CSR)], ids=str
)
def test_a_diagonal_matrix_shares_no_more_than_another(batch, source, target):
    diagonal = torch.eye(2).repeat(*batch, 1, 1)
    a = diagonal.to_sparse(layout=source)
    a.to_sparse(layout=target).values().zero_()
    assert_stands_for(a, diagonal)


def test_an_empty_buffer_fills_through_its_data():
    buffer = torch.zeros(6, 6).to_sparse()
    buffer.data.add_(sparse(COO))
    assert_stands_for(buffer, dense())


def test_a_momentum_update_through_data_lands_whole_on_shared_indices():
    buffer = sparse(COO)
    grad = build(COO, indices_of(buffer), values_of(buffer) * 4, is_coalesced=True)
    buffer.data.mul_(0.5).add_(grad)
    assert_stands_for(buffer, 4.5 * dense())

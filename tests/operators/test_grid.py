"""Every case of the grid against its dense oracle, in every spelling and on every backend."""

import collections

import pytest
import torch

from torchsparsefix import sparse_mode
from torchsparsefix._dispatch.record import OPERATORS
from torchsparsefix._primitives import backends

from ..support.samples import (
    COO,
    PLAIN_FORMS,
    Sample,
    arrays,
    assert_canonical,
    assert_stores,
    dense_of,
    entries,
    seeded,
    sparse_sample,
)
from .grid import ROWS, assert_values, copy_of, empty_destination, grid, spellings_of

# The others only spell these, so one instruction set is enough for them.
WITH_KERNELS_OF_THEIR_OWN = [
    "add",
    "mul",
    "to_dense",
    "coalesce",
    "mm",
    "mv",
    "addmm",
    "sparse_mm",
    "spmm",
    "sddmm",
]

# tests/kernels covers the other instruction sets in every run.
IN_EVERY_RUN = (backends.current(), "reference")


def _storages(tensor):
    return {array.untyped_storage().data_ptr() for array in arrays(tensor) if array.numel()}


def _destination(spelling, case, arguments):
    """The tensor to write to, and the case as a write to it would leave it."""
    if spelling.kind == "out":
        return empty_destination(case, arguments[0]), case
    arguments[0] = out = copy_of(arguments[0])
    if isinstance(case.want, str):
        return out, case
    refusals = {
        "can't be cast": not torch.can_cast(case.want.dtype, out.dtype),
        "doesn't match": case.want.shape != out.shape,
        "dense result": case.stored is None and out.layout is not torch.strided,
    }
    return out, case._replace(want="|".join(filter(refusals.get, refusals)) or case.want)


def _assert_order(spelling, case, got):
    """The entries are an operand's, in its order, or else canonical."""
    kept = case.kept
    if spelling.kind == "direct" and not (got.layout is COO and "mul" in spelling.name):
        kept = None
    if spelling.kind == "in place":
        kept = case.operands[0]
    if kept is not None and torch.equal(entries(got)[0], entries(kept.tensor)[0]):
        if not (got.layout is COO and got.is_coalesced()):
            return
    elif kept is not None and spelling.kind == "plain" and kept.tensor.layout is got.layout:
        # Only a sum of repeats may reorder them, or stock's coalescing before a unary function.
        is_unary = len(case.operands) == 1
        is_scaling = "mul" in spelling.name and kept.tensor.dense_dim() == got.dense_dim()
        assert "repeated" in kept.description or not (
            is_scaling or (is_unary and got.layout is not COO)
        )
    if case.is_canonical or (got.layout is COO and got.is_coalesced()):
        assert_canonical(got)


def check(spelling, case):
    inputs = [operand.tensor for operand in case.operands if isinstance(operand, Sample)]
    before = [array.clone() for tensor in inputs for array in arrays(tensor)]
    arguments, options, out = case.arguments, dict(case.options), None
    if spelling.kind in ("in place", "out"):
        out, case = _destination(spelling, case, arguments)
        options |= {"out": out} if spelling.kind == "out" else {}
    if isinstance(case.want, str):
        with pytest.raises(RuntimeError, match=case.want):
            spelling.call(*arguments, **options)
    else:
        got = spelling.call(*arguments, **options)
        got = torch.tensor(got) if isinstance(got, bool) else got
        got = got[0] if isinstance(got, tuple) else got
        assert_values(case, got)
        if out is None:
            assert got.dtype is case.want.dtype
            assert (got.layout is torch.strided) == (case.stored is None)
        else:
            assert got is out
        if not case.may_share or spelling.kind == "direct":
            assert not _storages(got) & set().union(*map(_storages, inputs))
        if got.layout is not torch.strided:
            if spelling.kind != "out":  # which lists the zeros of the result's blocks too
                assert_stores(got, case.stored)
            _assert_order(spelling, case, got)
        elif out is None:
            assert got.is_contiguous() or "add" in spelling.name or "sub" in spelling.name
    after = [array for tensor in inputs for array in arrays(tensor)]
    assert all(map(torch.equal, before, after))


def test_every_operator_has_a_row():
    assert ROWS.keys() == OPERATORS.keys()


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=[] if backend in IN_EVERY_RUN else [pytest.mark.sweep])
        for name in ROWS
        for backend in backends.available()
        if backend == backends.current() or name in WITH_KERNELS_OF_THEIR_OWN
    ],
)
def test_result_has_dense_values_and_the_right_structure(name, backend, device):
    if device != "cpu" and backend != backends.current():
        pytest.skip("the instruction set matters only on the CPU")
    uses = collections.Counter()
    with backends.using(backend):
        for spelling, case in grid(name, backend, device):
            uses[spelling.name] += 1
            try:
                check(spelling, case)
            except BaseException as error:
                raise AssertionError(f"{spelling.name}{case}: {error}") from error
    assert [x.name for x in spellings_of(name) if uses[x.name] < 5] == []


UNARY = [name for name, row in ROWS.items() if hasattr(row[0], "function") and OPERATORS[name].aten]


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_unary_function_has_the_dense_gradient(name, form, device):
    function, rng = ROWS[name][0].function, seeded(name, form)
    in_place = getattr(torch.ops.aten, OPERATORS[name].in_place[0])
    x = torch.randint(-3, 4, (6, 2), dtype=torch.float64, device=device)
    for pattern in ("sorted", "unsorted", "repeated"):
        a = sparse_sample(rng, form, (4, 6), torch.float64, pattern, [], device)
        dense = a.dense.to(device).requires_grad_()
        want = torch.autograd.grad((function(dense) @ x).square().sum(), dense)[0]
        for call in (function, sparse_mode()(function), lambda a: in_place(a.clone())):
            for product in (torch.sparse.mm, torch.mm):  # a sparse gradient, and a dense one
                leaf = a.tensor.clone().requires_grad_()
                (got,) = torch.autograd.grad(product(call(leaf), x).square().sum(), leaf)
                torch.testing.assert_close(dense_of(got) * a.stored, want.cpu() * a.stored)

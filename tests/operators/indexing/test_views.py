"""What dense PyTorch makes a view: writes through it, inference mode, and what stays stock's."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchsparsefix
from torchsparsefix import sparse_mode
from torchsparsefix._dispatch.views import COPIES

from ...support.samples import PLAIN_FORMS, arrays, assert_equal, seeded, sparse_sample
from .calls import CALLS, COLS, PLAIN, ROWS

COO, CSR = PLAIN_FORMS[:2]
REFUSAL = r"would not reach that tensor; clone\(\) it first"
WRITES = [
    lambda a: a.mul_(2),
    lambda a: a.div_(2),
    lambda a: a.add_(a.clone()),
    lambda a: a.neg_(),
    lambda a: a.zero_(),
    lambda a: a.copy_(a * 2),
    lambda a: a.data.mul_(2),
    lambda a: a.detach().relu_(),
    lambda a: a.t().mul_(2),
    lambda a: torch.add(a, a, out=a),
]


def _sample(form, pattern="sorted"):
    return sparse_sample(seeded(form), form, (4, 6), torch.float32, pattern, [])


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("name", ["rows", "everything", "narrow", "split", "chunk"])
def test_a_write_through_a_slice_is_refused(name, form):
    a = _sample(form)
    piece = PLAIN[name](a.tensor)
    for write in WRITES:
        with pytest.raises(RuntimeError, match=REFUSAL):
            write(piece)
    assert_equal(piece, PLAIN[name](a.dense))
    assert_equal(piece.clone().mul_(2), 2 * PLAIN[name](a.dense))
    assert_equal(a.tensor.mul_(2), 2 * a.dense)


@pytest.mark.parametrize("form", [COO, CSR], ids=str)
def test_the_mode_refuses_writes_to_views_alone(form):
    a = _sample(form)
    with sparse_mode():
        leaf = a.tensor.clone().requires_grad_()
        for name in ("rows", "reshape"):
            with pytest.raises(RuntimeError, match=REFUSAL):
                CALLS[name](leaf).detach().mul_(2)
        assert_equal(a.tensor[ROWS].mul_(2), 2 * a.dense[ROWS])
    assert_equal(a.tensor, a.dense)


def test_a_formula_that_writes_through_a_diagonal_raises():
    vector, x = torch.ones(3).to_sparse(), torch.ones(3, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match=REFUSAL):
        x.diagonal().backward(vector)


@pytest.mark.parametrize("form", [COO, CSR], ids=str)
def test_a_slice_of_a_dead_temporary_trains(form):
    a = _sample(form)
    weight = torch.nn.Parameter(a.tensor.clone()[:2])
    torch.sparse.mm(weight, torch.ones(6, 1)).sum().backward()
    torch.optim.SGD([weight], lr=0.5).step()
    assert_equal(weight.detach(), (a.dense - 0.5 * a.stored)[:2])


@pytest.mark.parametrize("form", [COO, CSR], ids=str)
@pytest.mark.parametrize(
    "write",
    [
        lambda a: torch.nn.Parameter(a[:2]).data.mul_(2),
        lambda a: a[:3][:2].mul_(2),
        lambda a: torch.pow(a[:2], 2, out=a[:2]),
        lambda a: torch.mul(a[:2], 2, out=a[:2]),
        lambda a: torch.sin(a[:2], out=a[:2]),
        lambda a: a[:2][0].mul_(2),
    ],
)
def test_a_write_that_would_miss_a_live_tensor_is_refused(write, form):
    a = _sample(form)
    with pytest.raises(RuntimeError, match=f"{REFUSAL}|pow.Tensor_Scalar_out"):  # CSR has none
        write(a.tensor)
    assert_equal(a.tensor, a.dense)


def test_a_slice_is_forgotten_with_its_values():
    a = _sample(CSR).tensor
    gc.collect()
    before = len(COPIES)
    pieces = a.chunk(2)
    assert len(COPIES) == before + 2
    del pieces
    assert len(COPIES) == before


def test_a_write_to_the_transpose_of_csr_arrives():
    a = _sample(CSR)
    a.tensor.T.mul_(2)
    assert_equal(a.tensor, 2 * a.dense)


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_views_in_inference_mode_of_an_earlier_tensor(form):
    a = _sample(form)
    for tensor in (a.tensor, torch.nn.Parameter(a.tensor)):
        with torch.inference_mode():
            assert_equal(tensor.t() @ torch.ones(4, 2), a.dense.t() @ torch.ones(4, 2))
            for call in PLAIN.values():
                assert_equal(call(tensor), call(a.dense))


@pytest.mark.parametrize(
    ("form", "name", "pattern"),
    [
        (form, name, pattern)
        for form, names in ((COO, "row column T mT batch stack"), (CSR, "transpose"))
        for name in names.split()
        for pattern in ("sorted", "repeated")
    ]
    + [(COO, "cat", "repeated"), (COO, "stack last", "sorted"), (COO, "index_select", "repeated")]
    + [(CSR, "row", "sorted"), (CSR, "column", "full")],
    ids=str,
)
def test_what_stock_serves_keeps_its_arrays_flag_and_sharing(form, name, pattern):
    a = _sample(form, pattern).tensor

    def outcome():
        result = PLAIN[name](a)
        storages = (arrays(x)[-1].untyped_storage() for x in (a, result))
        facts = result.layout, result.is_sparse and result.is_coalesced(), len(set(storages))
        return facts, [x.tolist() for x in arrays(result)]

    patched = outcome()
    with torchsparsefix.unpatched():
        assert patched == outcome()
    PLAIN[name](a).mul_(1)


@pytest.mark.parametrize("form", [COO, CSR], ids=str)
def test_keys_mean_the_same_with_and_without_the_patch_in_the_mode(form):
    a = _sample(form, "repeated")
    mask = a.dense > 0
    keys = [
        *[(1, 2), (torch.tensor(1), ...), (np.int64(2), COLS), (ROWS, 3), np.array([1, 0]), []],
        *[(None, ROWS, None), (..., None, COLS), ([0, 1], [2, 3]), slice(9, 2), mask],
        *[[True, False, True, True], (ROWS, None, COLS), slice(None, None, 10**12)],
    ]
    for key in keys:
        assert_equal(a.tensor[key], a.dense[key])
        with torchsparsefix.unpatched(), sparse_mode():
            assert_equal(a.tensor[key], a.dense[key])
    assert_equal(a.tensor[mask.to_sparse()], a.dense[mask])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[torch.tensor([4])], IndexError, "index 4 is out of bounds .* size 4"),
        (lambda a: a[:, torch.tensor([-7])], IndexError, "index -7 is out of bounds .* size 6"),
        (lambda a: a[torch.ones(3).bool()], IndexError, "shape of the mask"),
        (lambda a: a[ROWS, COLS[:3]], IndexError, "could not be broadcast"),
        (lambda a: a[4], IndexError, "out of"),
        (lambda a: a.split([1, 1]), RuntimeError, "sum exactly to 4"),
        (lambda a: a.expand(4, 7), RuntimeError, "cannot be expanded"),
        (lambda a: a.flip(0, -2), RuntimeError, "multiple times"),
        (lambda a: F.pad(a, (1, 1), value=1), RuntimeError, r"to_dense\(\)"),
        (lambda a: torch.cat([a, a[:, 1:]]), RuntimeError, "except in (the concatenating )?dim"),
        (lambda a: a.index_put_((ROWS,), torch.ones(())), RuntimeError, "sparse_coo_tensor"),
        (sparse_mode()(lambda a: a.reshape(5, -1)), RuntimeError, "invalid for input of size 24"),
        (sparse_mode()(lambda a: torch.einsum("...j->j", a)), RuntimeError, "write it with @"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    for form in (COO, CSR):
        with pytest.raises(error, match=message):
            call(_sample(form).tensor)


@pytest.mark.parametrize(
    ("pointers", "columns"), [([0, 9, 2], [0, 1]), ([0, 1, 2], [7, 1]), ([0, 2], [0, 1])]
)
def test_selected_rows_of_a_broken_matrix_name_the_fault(pointers, columns):
    a = torch.sparse_csr_tensor(pointers, columns, [1.0, 2.0], (2, 2), check_invariants=False)
    for key in (slice(0, 1), torch.tensor([0])):
        with pytest.raises(RuntimeError, match="argument 'self' is not a valid sparse tensor"):
            a[key]


def test_selecting_rows_of_csr_reads_no_other_row():
    a = torch.sparse_csr_tensor([0, 1, 2], [1, 99], [1.0, 2.0], (2, 2), check_invariants=False)
    assert a[:1].to_dense().tolist() == a[torch.tensor([0])].to_dense().tolist() == [[0, 1]]


def test_a_write_through_an_unsorted_row_arrives_as_in_stock():
    a = torch.sparse_csr_tensor([0, 2, 4], [2, 0, 1, 0], [1.0, 2.0, 4.0, 8.0], (2, 3))
    a[0].values().mul_(2)
    for row in a:
        row.div_(2)
    assert a.values().tolist() == [1, 2, 2, 4]
    assert (a[0] * a[1]).to_dense().tolist() == [8, 0, 0]  # the row's false flag misleads no call


def test_a_row_with_repeats_is_summed():
    a = torch.sparse_csr_tensor([0, 3], [2, 0, 2], [1.0, 2.0, 4.0], (1, 3))
    assert (a[0].indices().tolist(), a[0].values().tolist()) == ([[0, 2]], [2, 5])

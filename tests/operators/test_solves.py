"""Solves: their gradients, their refusals, and what they keep of stock's behaviour."""

import functools
import gc
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchsparsefix
from torchsparsefix import sparse_mode
from torchsparsefix._operators.solves import solvers

from ..support.samples import BSR, COO, CSR, PLAIN_FORMS, decode, dense_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.triangular_solve")

CALLS = {
    "spsolve": torch.sparse.spsolve,
    "solve": torch.linalg.solve,
    "solve on the right": lambda a, b: torch.linalg.solve(a, b.mT, left=False),
    "upper": lambda a, b: torch.triangular_solve(b, a).solution,
    "transposed": lambda a, b: torch.triangular_solve(b, a, upper=False, transpose=True)[0],
    "unit": functools.partial(torch.linalg.solve_triangular, upper=False, unitriangular=True),
    "right": lambda a, b: torch.linalg.solve_triangular(a, b.mT, upper=True, left=False),
}
TRIANGULAR = ["upper", "transposed", "unit", "right"]


def system(dtype=torch.float64, batch=()):
    """Return a dense matrix with zeros and a strong diagonal, and two right sides."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(*batch, 6, n, dtype=dtype, generator=generator) for n in (6, 2))
    return a * (torch.arange(36).view(6, 6) % 5 < 2) + 5 * torch.eye(6), b


def in_form(dense, form):
    return dense.to_sparse(layout=form.layout, blocksize=form.block or None)


def on_dense(name):
    return torch.linalg.solve if name == "spsolve" else CALLS[name]


def outcome(call, a, b):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    x = call(a, b)
    return x, *torch.autograd.grad(x.abs().square().sum(), (a, b))


@pytest.mark.sampled(20)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_the_gradients_are_the_dense_ones(name, form, batch):
    dense, b = system(torch.complex128, batch)
    a, (x, of_a, of_b) = in_form(dense, form), outcome(on_dense(name), dense, b)
    for call in (CALLS[name], sparse_mode()(CALLS[name])):
        got = outcome(call, a, b)
        is_sparse = got[1].layout is not torch.strided
        assert got[1].layout is a.layout or (call is CALLS[name] and name != "spsolve")
        want = of_a * decode(a)[1] if is_sparse else of_a
        assert_close([*map(dense_of, got)], [x, want, of_b])


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("name", ["solve", "upper", "unit"])
def test_the_right_side_alone_gets_a_gradient(name, form):
    """PyTorch's formula for `triangular_solve` then asks for zeros in the matrix's layout."""
    dense, b = system()
    b.requires_grad_()
    results = (CALLS[name](a, b).square().sum() for a in (in_form(dense, form), dense))
    assert_close(*(torch.autograd.grad(x, b) for x in results))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", ["spsolve", "solve on the right", "transposed", "unit"])
def test_second_derivatives_are_right(name, dtype):
    dense, b = system(dtype)
    a = dense[:3, :3].to_sparse_csr()

    @sparse_mode()
    def solve(values, b):
        return CALLS[name](torch.sparse_csr_tensor(a.crow_indices(), a.col_indices(), values), b)

    inputs = a.values().clone().requires_grad_(), b[:3].clone().requires_grad_()
    assert torch.autograd.gradgradcheck(solve, inputs, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_a_prepared_matrix_gets_its_gradient_without_the_patch(name):
    dense, b = system()
    x, of_a, _ = outcome(on_dense(name), dense, b)
    p = torchsparsefix.prepare(dense.to_sparse())
    with torchsparsefix.unpatched():
        got = outcome(lambda values, b: CALLS[name](p.with_values(values), b), p.values(), b)
    assert_close(got[:2], (x, of_a[dense != 0]))


@pytest.fixture
def factorisations(monkeypatch):
    log, factorised = [], solvers._factorised
    monkeypatch.setattr(solvers, "_factorised", lambda a: log.append(a) or factorised(a))
    return log


@pytest.mark.parametrize("layout", [COO, CSR], ids=str)
@pytest.mark.parametrize("name", ["spsolve", "solve"])
def test_the_backward_pass_uses_the_factors_and_then_frees_them(name, layout, factorisations):
    dense, b = system()
    gc.collect()
    before = len(solvers._FACTORS)
    x = CALLS[name](dense.to_sparse(layout=layout).requires_grad_(), b)
    assert len(solvers._FACTORS) == before + 1
    x.sum().backward()
    assert (len(factorisations), len(solvers._FACTORS)) == (1, before)


@pytest.mark.parametrize("name", ["spsolve", "solve", "upper"])
def test_checkpoints_and_hooks_change_no_gradient(name):
    dense, b = system()
    a, call = dense.to_sparse(), CALLS[name]
    want = outcome(call, a, b)
    assert_close(outcome(functools.partial(checkpoint, call, use_reentrant=False), a, b), want)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_close(outcome(call, a, b), want)


@pytest.mark.parametrize("name", ["solve", "upper"])
def test_autocast_widens_a_right_side_as_for_a_dense_matrix(name):
    dense, b = system(torch.float32)
    with torch.autocast("cpu"), sparse_mode():
        assert_close(*(CALLS[name](a, b.bfloat16()) for a in (dense.to_sparse_csr(), dense)))


def test_unsorted_columns_from_scipy_are_ordinary_input():
    a = torch.sparse_csr_tensor([0, 3, 5, 6], [2, 0, 1, 2, 1, 2], [1.0, 2, 3, 4, 5, 6])
    b = torch.arange(6.0).view(3, 2)
    for name, call in CALLS.items():
        assert_close(call(a, b), on_dense(name)(a.to_dense(), b))


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_matrix_gets_a_clear_error(name):
    call, b = CALLS[name], torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="is 40000000, out of bounds"):
        call(torch.sparse_csr_tensor([0, 2, 3], [0, 40_000_000, 1], [1.0, 2, 3], (2, 2)), b)
    with pytest.raises(RuntimeError, match=r"square matrix, not one of shape \(2, 3\)"):
        call(torch.ones(2, 3).to_sparse(), b)
    with pytest.raises(RuntimeError, match="cannot solve"):
        call(torch.eye(3).to_sparse_csc(), b)
    with pytest.raises(RuntimeError, match="same dtype"):
        call(b.double().to_sparse(), b)
    with pytest.raises(NotImplementedError, match="single or double precision"):
        call(b.half().to_sparse(), b.half())


@pytest.mark.parametrize("rows", [[[1, 2], [2, 4]], [[1, 0], [1, 0]], [[0, 0], [0, 0]]], ids=str)
@pytest.mark.parametrize("name", ["spsolve", "solve"])
def test_a_singular_matrix_raises_as_a_dense_one_does(name, rows):
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        CALLS[name](torch.tensor(rows).float().to_sparse(), torch.ones(2))


@pytest.fixture(params=["our kernel", "MKL", "SciPy"])
def triangular_solver(request, monkeypatch):
    if request.param != "our kernel":
        monkeypatch.setattr(solvers.switches, "are_fast_paths_open", False)
    if request.param == "SciPy":
        monkeypatch.setattr(solvers, "_has_mkl", lambda a: False)


@pytest.mark.parametrize("name", ["upper", "transposed", "right"])
def test_a_missing_diagonal_element_gives_no_finite_solution(name, triangular_solver):
    for row in range(6):
        dense, b = system()
        dense[row, row] = 0
        for a in (dense.to_sparse_csr(), dense.to_sparse_bsr(2)):
            assert not CALLS[name](a, b).isfinite().all()


def test_a_matrix_that_is_not_finite_gives_nan():
    a = torch.tensor([[torch.nan, 0], [1, 1]]).to_sparse_csr()
    assert torch.sparse.spsolve(a, torch.ones(2)).isnan().all()


@pytest.mark.parametrize("name", TRIANGULAR)
def test_every_triangular_solver_takes_many_right_sides(name, triangular_solver):
    dense, b = system(torch.complex64)
    b = b.repeat(1, 35) * torch.arange(70) / 70
    for a in (dense.to_sparse_bsr(2), dense.to_sparse_csc()):
        assert_close(CALLS[name](a, b.conj()), CALLS[name](dense, b.conj()))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
def test_only_a_general_system_needs_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse.csgraph", None)
    dense, b = system()
    for name in TRIANGULAR:
        assert_close(CALLS[name](dense.to_sparse(), b), CALLS[name](dense, b))
    with pytest.raises(NotImplementedError, match="pip install scipy"):
        torch.sparse.spsolve(dense.to_sparse_csr(), b)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
@pytest.mark.parametrize("form", [x for x in PLAIN_FORMS if x.layout in (CSR, BSR)], ids=str)
def test_what_stock_solves_is_unchanged(form):
    dense, b = system()
    a, out = in_form(dense, form), torch.empty(2, 6, dtype=b.dtype).T
    with torchsparsefix.unpatched():
        want = outcome(CALLS["upper"], a, b)
    assert_close(outcome(CALLS["upper"], a, b), want)
    x, copy = torch.triangular_solve(b, a, out=(out, b.new_empty(0)))
    assert x is out and x.stride() == (1, 6) and copy.numel() == 0
    assert_close(x, want[0])


def test_linalg_solve_writes_into_out():
    dense, b = system()
    out = b.new_empty(0)
    assert torch.linalg.solve(dense.to_sparse(), b, out=out) is out
    assert_close(out, torch.linalg.solve(dense, b))


def test_a_sparse_argument_of_lu_solve_means_factors_outside_the_formula():
    dense, b = system()
    factors, pivots = torch.linalg.lu_factor(dense)
    assert_close(torch.linalg.lu_solve(factors.to_sparse(), pivots, dense @ dense), dense)


def test_a_large_gradient_is_sparse_or_announced():
    size = 20_000
    a = torch.sparse_coo_tensor(torch.arange(size).expand(2, -1), torch.full((size,), 2.0))
    a, b = a.requires_grad_(), torch.ones(size, 1)
    with pytest.warns(UserWarning, match="dense tensor of 1.5 GiB.*spsolve"):
        torch.linalg.solve(a, b)
    with warnings.catch_warnings(), sparse_mode():
        warnings.filterwarnings("error", "The gradient")
        torch.triangular_solve(b, a).solution.sum().backward()
    assert_close(a.grad._values(), torch.full((size,), -0.25))


@pytest.mark.parametrize("name", ["solve", "upper", "unit"])
def test_a_dense_gradient_past_memory_is_refused_at_once(name):
    size = 2_000_000
    a = torch.sparse_coo_tensor([[0], [0]], [1.0], (size, size), requires_grad=True)
    with pytest.raises(NotImplementedError, match="sparse_mode"):
        CALLS[name](a, torch.ones(size, 1))

"""The grid's rows for solves: systems that are far from singular, and their dense solutions."""

import itertools

import torch

from ..support.samples import CSR, FORMS, dense_sample, sparse_sample
from .cases import Case
from .spellings import ADAPTERS

# Of the matrix and of its right sides.
_SHAPES = [((6, 6), (6, 2)), ((6, 6), (2, 6, 1)), ((2, 6, 6), (6, 3)), ((2, 1, 6, 6), (3, 6, 2))]
_VECTORS = [((6, 6), (6,)), ((2, 6, 6), (2, 6))]
_DOUBLES = (torch.float64, torch.complex128)


def _systems(rng, device, shapes, is_solvable, dtypes=_DOUBLES):
    """Draw a matrix of each form until it is solvable, and a right side for it."""
    for form, (left, right) in itertools.product(FORMS, shapes):
        dtype = rng.choice(dtypes)
        draws = (sparse_sample(rng, form, left, dtype, device=device) for _ in range(8))
        if form.holds(left) and (a := next(filter(is_solvable, draws), None)):
            yield a, dense_sample(rng, right, dtype, device=device)


def _triangular_systems(rng, device):
    """Small integers and a unit diagonal keep single precision exact."""
    singles = (torch.float32, torch.complex64)
    for a, b in _systems(rng, device, _SHAPES, lambda a: True, singles):
        yield a, b, rng.random() < 0.5, True
    for a, b in _systems(rng, device, _SHAPES[:2], lambda a: a.dense.diagonal(0, -2, -1).all()):
        yield a, b, rng.random() < 0.5, False


def _triangular_solves(rng, device):
    for a, b, upper, is_unit in _triangular_systems(rng, device):
        if a.stored.any() or a.tensor.layout is not CSR:  # for which stock's NaN stays
            is_transposed = rng.random() < 0.5
            matrix = a.dense.mT if is_transposed else a.dense
            want = torch.linalg.solve_triangular(
                matrix, b.dense, upper=upper != is_transposed, unitriangular=is_unit
            )
            yield Case((b, a, upper, is_transposed, is_unit), want, is_exact=False)


def _flipped(b):
    return b._replace(tensor=b.tensor.mT, dense=b.dense.mT, stored=b.stored.mT)


def _linalg_triangular_solves(rng, device):
    for a, b, upper, is_unit in _triangular_systems(rng, device):
        options = {"upper": upper, "left": rng.random() < 0.5, "unitriangular": is_unit}
        b = b if options["left"] else _flipped(b)
        want = torch.linalg.solve_triangular(a.dense, b.dense, **options)
        yield Case((a, b), want, options=options, is_exact=False)


def _general_solves(rng, device):
    shapes = _SHAPES[:3] + _VECTORS
    for a, b in _systems(rng, device, shapes, lambda a: (torch.linalg.cond(a.dense) < 1e3).all()):
        is_left = (a.dense.shape, b.dense.shape) in _VECTORS or rng.random() < 0.6
        b = b if is_left else _flipped(b)
        want = torch.linalg.solve(a.dense, b.dense, left=is_left)
        yield Case((a, b), want, options={"left": is_left}, is_exact=False)


def _into_two_tensors(spelling):
    def call(b, *args):
        with torch.no_grad():  # as every `out=` call needs
            return spelling.call(b, *args, X=b.new_empty(0), M=b.new_empty(0))

    return spelling._replace(call=call, accepts=lambda args, options: True)


ADAPTERS["triangular_solve_out"] = _into_two_tensors
# `torch.solve` and `Tensor.solve` only say that they were removed.
ADAPTERS["solve"] = lambda spelling: spelling if "linalg" in spelling.name else None

SOLVE_ROWS = {
    "triangular_solve": [_triangular_solves],
    "triangular_solve_out": [_triangular_solves],
    "solve_triangular": [_linalg_triangular_solves],
    "spsolve": [_general_solves, torch.sparse.spsolve],
    "solve_ex": [_general_solves, torch.linalg.solve],
    "solve": [_general_solves],
}

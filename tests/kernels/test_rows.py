"""The row kernels agree with their references, on any instruction set and number of threads."""

import functools

import pytest
import torch

from torchsparsefix import sparse_mode
from torchsparsefix._primitives import backends, rows
from torchsparsefix._primitives.pattern import Pattern

from ..support.profiling import primitives_run_by
from ..support.samples import arrays

LAYOUTS = "csr", "csr32", "csc", "coo"
# Rows, columns and entries: a few rows for every tail, several tasks, and rows longer than a task.
SIZES = {"small": (37, 50, 400), "short": (20_000, 7000, 140_000), "long": (6, 60_000, 150_000)}


def _numbers(bound, count, seed=0):
    return torch.randint(bound, (count,), generator=torch.Generator().manual_seed(seed))


@functools.cache
def _matrix(size, layout, dtype):
    """Return a matrix of small numbers with many ties, some stored zeros and some empty rows."""
    height, width, count = SIZES[size]
    coords = torch.stack([_numbers(height, count, 1) // 3 * 2, _numbers(width, count, 2)])
    a = torch.sparse_coo_tensor(coords, torch.ones(count), (height, width)).coalesce()
    values = (_numbers(9, a._nnz()) - 5).to(dtype)
    a = torch.sparse_coo_tensor(a.indices(), values, a.shape, is_coalesced=True)
    a = a.to_sparse(layout=getattr(torch, f"sparse_{layout[:3]}"))
    if layout != "csr32":
        return a
    return torch.sparse_csr_tensor(a.crow_indices().int(), a.col_indices().int(), values, a.shape)


def _pairs(a, count):
    return a[_numbers(a.shape[0], count), _numbers(a.shape[1], count, 1)]


def _shuffled(size):
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))[: size // 2 + 1]


CALLS = {
    "range of rows": lambda a: a[1::2],
    "range of columns": lambda a: a[:, 3:-2],
    "steps of columns": lambda a: a[:, 1::3],
    "repeated rows": lambda a: a[_numbers(a.shape[0], 20) - 3],
    "repeated columns": lambda a: a[:, _numbers(a.shape[1], a.shape[1]) - 3],
    "shuffled columns": lambda a: a[:, _shuffled(a.shape[1])],
    "mask of rows": lambda a: a[_numbers(3, a.shape[0]) > 0],
    "mask of columns": lambda a: a[:, _numbers(3, a.shape[1]) > 0],
    "no columns": lambda a: a[:, :0],
    "few pairs": lambda a: _pairs(a, 5),
    "many pairs": lambda a: _pairs(a, 3000),
    "diagonal": lambda a: a.diagonal(-2),
    "triu": lambda a: a.triu(2),
    "tril": lambda a: a.tril(-1),
    "flip": lambda a: a.flip(0, 1),
    "cat below": lambda a: torch.cat([a[:0], a, a[:0], a[:1], a]).to_sparse().coalesce(),
    "cat beside": lambda a: torch.cat([a.to_sparse_csr(), a.to_sparse_csr()[:, 5:]], 1),
    "block_diag": lambda a: torch.block_diag(a, a[:2], a),
    "kron": sparse_mode()(lambda a: torch.kron(a[:300], torch.ones(2, 3, dtype=a.dtype).triu())),
    "fill_diagonal_": sparse_mode()(lambda a: a.clone().fill_diagonal_(7)),
    "largest of rows": lambda a: a.topk(3, 1),
    "smallest of columns": lambda a: a.topk(4, 0, largest=False),
    **{
        f"{name} {dim}": functools.partial(getattr(torch, name), dim=dim)
        for name in ("sum", "count_nonzero", "amax", "amin", "max", "argmin")
        for dim in (0, 1)
    },
    "stored sums": lambda a: (a.sum(0, keepdim=True), a.sum(1, keepdim=True)),
    "1-norms": lambda a: torch.linalg.vector_norm(a.double(), 1, 0),
    "2-norms": lambda a: torch.linalg.vector_norm(a.double(), 2, 1),
    "maximum": lambda a: torch.maximum(a, a.flip(1)),
    "by a column": lambda a: a * _numbers(3, a.shape[0])[:, None],
    "by a row": lambda a: a * _numbers(3, a.shape[1]),
}


def _arrays(result):
    results = result if isinstance(result, tuple) else [result]
    return [array for x in results for array in arrays(x)]


@pytest.mark.sampled(60)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_gives_the_arrays_of_its_reference(name, layout, size):
    """The values are small integers, so every sum is exact."""
    dtypes = torch.float32, torch.float64, torch.int64, torch.int8, torch.bfloat16
    a = _matrix(size, layout, dtypes[(len(name) + LAYOUTS.index(layout)) % len(dtypes)])
    with backends.using("reference"):
        want = _arrays(CALLS[name](a))
    for backend in backends.available()[1:]:
        with backends.using(backend):
            torch.testing.assert_close(_arrays(CALLS[name](a)), want, rtol=0, atol=0)


def test_the_calls_reach_every_kernel():
    a = _matrix("small", "csr", torch.float32)
    ran = primitives_run_by(lambda: [call(a) for call in CALLS.values()])
    kernels = "select_rows select_columns triangle join align find top spread reduce"
    assert {f"_{name}" for name in kernels.split()} <= set(ran)


@pytest.mark.parametrize("size", ["short", "long"])
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_inexact_sums_have_the_same_bits_on_any_number_of_threads(layout, size):
    a, before, found = _matrix(size, layout, torch.float64).sin(), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(_arrays((a.sum(0), a.sum(1), a.norm(dim=0), a.var(0), a.var(1))))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["max", "min", "topk"])
def test_nan_and_infinity_are_ordered_as_in_dense_pytorch(name, dim):
    nan, inf = torch.nan, torch.inf
    dense = torch.tensor([[0, -nan, inf], [-inf, -1, -2], [3, 0, nan], [0, 0, 1]])
    given = (2, dim) if name == "topk" else (dim,)
    got, want = (getattr(x, name)(*given) for x in (dense.to_sparse_csr(), dense))
    torch.testing.assert_close(got[0], want[0], equal_nan=True)
    assert name == "topk" or torch.equal(got[1], want[1])


@pytest.mark.parametrize("count", [2, 100, 50_000])
def test_one_duplicate_among_unsorted_coordinates_is_found(count):
    keys = torch.randperm(count, generator=torch.Generator().manual_seed(0)) * 4096
    coords = torch.stack([keys // 2**20, keys % 2**20])
    assert rows.is_unique(Pattern(None, coords, (2**20, 2**20)))
    for source, target in ((0, -1), (count // 2, count // 2 - 1), (-1, slice(None))):
        repeated = coords.clone()
        repeated[:, target] = coords[:, [source]] if type(target) is slice else coords[:, source]
        assert not rows.is_unique(Pattern(None, repeated, (2**20, 2**20)))
        a = torch.sparse_coo_tensor(repeated, torch.ones(count, dtype=torch.bool), (2**20, 2**20))
        assert a.sum() == len(repeated.unique(dim=1).T)


_VALUES, _BOTH = torch.ones(3), torch.arange(2)
FOLLOWERS = {
    "select_rows": lambda p: rows.select(p, _VALUES, 0, _BOTH),
    "select_columns": lambda p: rows.select(p, _VALUES, 1, _BOTH),
    "triangle": lambda p: rows.triangle(p, _VALUES, 0, upper=True),
    "join": lambda p: rows.join([p, p], [_VALUES, _VALUES], down=False, across=True),
    "find": lambda p: rows.find(p, _BOTH, _BOTH),
    "align": lambda p: rows.align(p, _VALUES, p, _VALUES),
    "spread": lambda p: [rows.spread(p, _VALUES[:2], axis) for axis in (0, 1)],
    "reduce": lambda p: [rows.total(p, _VALUES, axis) for axis in (0, 1)],
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_a_bad_index_raises_or_is_declined(name):
    for bad in (-1, 4, 1 << 40):
        for pointers, indices in (
            ([0, bad, 3], [0, 1, 1]),
            ([0, 2, 3], [0, bad, 1]),
            (None, [[0, 0, bad], [0, 1, 1]]),
            (None, [[0, 0, 1], [0, 1, bad]]),
        ):
            p = Pattern(pointers and torch.tensor(pointers), torch.tensor(indices), (2, 2))
            try:
                result = FOLLOWERS[name](p)
            except RuntimeError as error:
                assert "out of bounds" in str(error) or "pointers must" in str(error)  # noqa: PT017
            else:
                assert result is None

"""The calls of the conformance grid that SciPy has too, and a whole job made of them.

SciPy always gets CSR, with the int32 indices that it prefers, and its result is the expected one.
We get CSR with PyTorch's default int64 indices, or coalesced COO.
"""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsparsefix import sparse_mode

from ..harness import answers
from ..harness.matrices import Matrix, positive
from ..harness.results import OURS
from ..harness.timing import Case, Contender
from ..rivals.peers import SciPy

LAYOUTS = "csr", "coo"
_BATCH, _TOP = 256, 5


class Call(NamedTuple):
    """Both functions take the matrix, and the other operands as attributes of one object."""

    row: str  # of the grid
    ours: Callable[[Any, Any], Any]
    scipy: Callable[[Any, Any], Any]


def _same(row: str, function: Callable[[Any, Any], Any]) -> Call:
    return Call(row, function, function)


def _scipy_topk(a: Any, x: Any) -> Any:
    """SciPy has no such call. This sorts by row and value, and relies on positive values."""
    counts = x.np.diff(a.indptr)
    line = x.np.repeat(x.np.arange(a.shape[0]), counts)
    ordered = x.np.append(a.data[x.np.lexsort((-a.data, line))], x.np.float32(0))
    ranks = x.np.arange(_TOP)
    return ordered[x.np.where(ranks < counts[:, None], a.indptr[:-1, None] + ranks, -1)]


def _scipy_fill_diagonal(a: Any, x: Any) -> Any:
    a = a.copy()
    a.setdiag(1)
    return a


def _scipy_index_add(a: Any, x: Any) -> Any:
    """Add a batch of rows into 16 dense ones, by a product with the matrix that says where."""
    batch = a[:_BATCH]
    slots = x.np.arange(batch.shape[0])
    arrays = x.np.ones(len(slots), "float32"), (slots % 16, slots)
    return (x.sparse.csr_array(arrays, shape=(16, len(slots))) @ batch).toarray()


def _index_add(a: Tensor, x: Any) -> Tensor:
    batch = a[:_BATCH]
    return torch.zeros(16, a.shape[1]).index_add_(0, torch.arange(len(batch)) % 16, batch)


def _along(row: str, ours: Callable[..., Any], scipy: Callable[..., Any]) -> dict[str, Call]:
    """Return a reduction along each dimension. The functions take the dimension last."""

    def call(dim: int) -> Call:
        return Call(row, lambda a, x: ours(a, dim), lambda a, x: scipy(a, x, dim))

    return {f"{row}-{dim}": call(dim) for dim in (0, 1)}


CALLS = {
    "rows": _same("index", lambda a, x: a[x.rows]),
    "row-mask": _same("index", lambda a, x: a[x.row_mask]),
    "row-steps": _same("slice", lambda a, x: a[::3]),
    "row-range": _same("slice", lambda a, x: a[x.batch]),
    "columns": _same("index", lambda a, x: a[:, x.columns]),
    "column-mask": _same("index", lambda a, x: a[:, x.column_mask]),
    "column-range": _same("slice", lambda a, x: a[:, a.shape[1] // 4 : a.shape[1] // 2]),
    "submatrix": _same("index", lambda a, x: a[x.rows][:, x.columns]),
    "pairs": _same("index", lambda a, x: a[x.pairs]),
    "gather": Call(
        "gather", lambda a, x: a.gather(1, x.picks[:, None])[:, 0], lambda a, x: a[x.all, x.picks]
    ),
    "diagonal": _same("diagonal", lambda a, x: a.diagonal()),
    "triu": Call("triu", lambda a, x: a.triu(), lambda a, x: x.sparse.triu(a, format="csr")),
    "flip": Call("flip", lambda a, x: a.flip(0), lambda a, x: a[::-1]),
    "nonzero": Call(
        "nonzero", sparse_mode()(lambda a, x: a.nonzero(as_tuple=True)), lambda a, x: a.nonzero()
    ),
    "cat-rows": Call(
        "cat", lambda a, x: torch.cat([a, x.b]), lambda a, x: x.sparse.vstack([a, x.b], "csr")
    ),
    "cat-columns": Call(
        "cat", lambda a, x: torch.cat([a, x.b], 1), lambda a, x: x.sparse.hstack([a, x.b], "csr")
    ),
    "block-diag": Call(
        "block_diag",
        lambda a, x: torch.block_diag(a, x.b),
        lambda a, x: x.sparse.block_diag([a, x.b], "csr"),
    ),
    "kron": Call(
        "kron",
        sparse_mode()(lambda a, x: torch.kron(x.small, a)),
        lambda a, x: x.sparse.kron(x.small, a, "csr"),
    ),
    "fill-diagonal": Call(
        "fill_diagonal_",
        sparse_mode()(lambda a, x: a.clone().fill_diagonal_(1)),
        _scipy_fill_diagonal,
    ),
    "index-add": Call("index_add", _index_add, _scipy_index_add),
    "topk": Call("topk", lambda a, x: a.topk(_TOP).values, _scipy_topk),
    "total": _same("sum", lambda a, x: a.sum()),
    "norm": Call("norm", lambda a, x: a.norm(), lambda a, x: x.linalg.norm(a)),
    **_along("sum", torch.sum, lambda a, x, dim: a.sum(dim)),
    **_along("mean", torch.mean, lambda a, x, dim: a.mean(dim)),
    **_along("amax", torch.amax, lambda a, x, dim: a.max(dim)),
    **_along("argmax", torch.argmax, lambda a, x, dim: a.argmax(dim)),
    **_along("count_nonzero", torch.count_nonzero, lambda a, x, dim: a.count_nonzero(dim)),
    **_along(
        "vector_norm",
        lambda a, dim: torch.linalg.vector_norm(a, dim=dim),
        lambda a, x, dim: x.linalg.norm(a, axis=dim),
    ),
    **_along(
        "var",
        lambda a, dim: a.var(dim, correction=0),
        lambda a, x, dim: a.power(2).mean(dim) - a.mean(dim) ** 2,
    ),
    "by-column": Call("div", lambda a, x: a / x.column, lambda a, x: _scaled(a, x, x.column)),
    "by-row": Call("mul", lambda a, x: a * x.row, lambda a, x: _scaled(a, x, x.row)),
    "maximum": Call("maximum", lambda a, x: torch.maximum(a, x.b), lambda a, x: a.maximum(x.b)),
    "greater": _same("gt", lambda a, x: a > 1),
    "log1p": _same("log1p", lambda a, x: a.log1p()),
    "square": Call("pow", lambda a, x: a**2, lambda a, x: a.power(2)),
}


def _scaled(a: Any, x: Any, vector: Any) -> Any:
    """Divide the rows or multiply the columns as scikit-learn does. SciPy's own way is slower."""
    if vector.ndim == 2:
        values = a.data / x.np.repeat(vector[:, 0], x.np.diff(a.indptr))
    else:
        values = a.data * vector.take(a.indices)
    return x.sparse.csr_array((values, a.indices.copy(), a.indptr.copy()), shape=a.shape)


def _single_cell(a: Tensor, x: Any) -> tuple[Tensor, ...]:
    """Drop the emptiest cells and genes, normalise, take logarithms, and read minibatches."""
    a = a[a.count_nonzero(1) >= x.least[0]]
    a = a[:, a.count_nonzero(0) >= x.least[1]]
    a = (a / (a.sum(1).to_dense()[:, None] * 1e-4)).log1p()
    batches = [a[rows] for rows in x.order[x.order < len(a)].split(_BATCH)]
    return a.mean(0), batches[-1]


def _scipy_single_cell(a: Any, x: Any) -> tuple[Any, ...]:
    a = a[a.count_nonzero(1) >= x.least[0]]
    a = a[:, a.count_nonzero(0) >= x.least[1]]
    a = _scaled(a, x, a.sum(1)[:, None] * x.np.float32(1e-4)).log1p()
    order = x.order[x.order < a.shape[0]]
    batches = [a[order[start : start + _BATCH]] for start in range(0, len(order), _BATCH)]
    return a.mean(0), batches[-1]


JOB = Call("index", _single_cell, _scipy_single_cell)


def operands(a: Matrix) -> dict[str, tuple[Any, Any]]:
    """Return the matrix and the other operands, for each of our layouts and for SciPy."""
    (height, width), np = a.shape, importlib.import_module("numpy")
    sparse, linalg = (importlib.import_module(f"scipy.sparse{x}") for x in ("", ".linalg"))
    some = torch.randint(a.entries, (max(a.entries // 40, 1),))  # half of the pairs are stored
    moved = (a.columns + (torch.rand(a.entries) < 0.5)) % width
    matrices = {
        "b": Matrix.of(a.rows, moved, a.shape),
        "small": Matrix.of_dense(torch.ones(2, 2).triu()),
    }
    counts = a.pointers.diff(), a.columns.bincount(minlength=width)
    dense = {
        "rows": torch.randperm(height)[: height // 4 + 1],
        "columns": torch.randperm(width)[: width // 4 + 1],
        "row_mask": torch.rand(height) < 0.5,
        "column_mask": torch.rand(width) < 0.5,
        "all": torch.arange(height),
        "order": torch.randperm(height),
        "picks": torch.randint(width, (height,)),
        "column": positive(height, 1),
        "row": positive(width),
    }
    pairs = a.rows[some], moved[some]
    common = {
        "batch": slice(height // 4, height // 4 + _BATCH),
        "least": [max(int(x.float().quantile(0.1)), 1) for x in counts],
    }

    def for_scipy(x: Matrix) -> Any:
        indices = (y.int().numpy() for y in (x.columns, x.pointers))
        return sparse.csr_array((x.values.numpy(), *indices), shape=x.shape)

    def given(store: Callable[[Matrix], Any], read: Callable[[Tensor], Any]) -> tuple[Any, Any]:
        others = {name: store(x) for name, x in matrices.items()}
        others |= {name: read(x) for name, x in dense.items()}
        others |= {"pairs": tuple(map(read, pairs)), "np": np, "sparse": sparse, "linalg": linalg}
        return store(a), SimpleNamespace(**others, **common)

    found = {layout: given(getattr(Matrix, layout), lambda x: x) for layout in LAYOUTS}
    return found | {SciPy.name: given(for_scipy, lambda x: x.numpy().copy())}


def _read(result: Any) -> Any:
    """Bring a result of either library to the form that `answers.difference` compares."""
    if isinstance(result, tuple):
        return tuple(map(_read, result))
    if isinstance(result, Tensor):
        result = result.to_dense() if result.dim() < 2 else answers.of_torch(result)
    elif hasattr(result, "tocsr") and result.ndim == 2:
        a = result.tocsr()
        pointers, columns, values = map(torch.tensor, (a.indptr, a.indices, a.data))
        result = answers.compressed(pointers, columns, values, a.shape[1])
    else:
        result = torch.tensor(result.toarray() if hasattr(result, "toarray") else result)
    if isinstance(result, Tensor) and result.dtype in (torch.int32, torch.float64):
        return result.long() if result.dtype is torch.int32 else result.float()
    return result


def case(call: Call, given: dict[str, tuple[Any, Any]], layout: str) -> Case:
    """Return one call in one layout beside SciPy's, for `measure_together`."""
    ours = Contender(OURS, lambda: call.ours(*given[layout]), _read)
    scipy = Contender(SciPy.name, lambda: call.scipy(*given[SciPy.name]), _read)
    return Case([ours, scipy], _read(scipy.call()))

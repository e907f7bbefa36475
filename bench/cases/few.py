"""A few hundred entries against a large dense operand, in every spelling of a product.

A call that copies, casts or transposes the dense operand is hundreds of times slower than one that
reads it where it lies. All values are small integers, so sums are exact in every dtype.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..harness.matrices import Matrix, scattered
from ..harness.timing import Case
from .operators import WIDTH, both

ENTRIES, ROWS, BATCHES = 300, 32, 4
DENSE_BYTES = 50 << 20
DTYPES = "float32", "float64", "bfloat16", "float16", "int64", "complex64"


def _integers(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randint(1, 4, shape, dtype=torch.int8).to(dtype)


def _few(columns: int, dtype: torch.dtype) -> Matrix:
    return replace(scattered(ROWS, columns, ENTRIES), values=_integers(ENTRIES, dtype=dtype))


@dataclass(frozen=True)
class Operands:
    """`a @ table` is small. All cases of one dtype share these."""

    a: Matrix
    table: Tensor

    @staticmethod
    def of(dtype_name: str, size: int = DENSE_BYTES) -> "Operands":
        dtype = getattr(torch, dtype_name)
        table = _integers(size // (WIDTH * dtype.itemsize), WIDTH, dtype=dtype)
        return Operands(_few(len(table), dtype), table)

    @property
    def weight(self) -> Tensor:
        """The table's memory as a contiguous matrix of the transposed shape."""
        return self.table.view(WIDTH, -1)


def _product(a: Matrix, dense: Tensor) -> Tensor:
    terms = a.values[:, None] * dense[a.columns]
    return dense.new_zeros(a.shape[0], dense.shape[1]).index_add_(0, a.rows, terms)


def _sparse(a: Matrix, layout: str) -> Tensor:
    return a.coo() if layout == "coo" else a.csr()


def _multiplied(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Case]:
    def build(given: Operands, layout: str) -> Case:
        a = _sparse(given.a, layout)
        return Case(both(lambda: multiply(a, given.table)), _product(given.a, given.table))

    return build


def _added(add: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[..., Case]:
    def build(given: Operands, layout: str) -> Case:
        a, bias = _sparse(given.a, layout), _integers(ROWS, WIDTH, dtype=given.table.dtype)
        return Case(both(lambda: add(bias, a, given.table)), bias + _product(given.a, given.table))

    return build


def _written(write: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[..., Case]:
    def build(given: Operands, layout: str) -> Case:
        a, out = _sparse(given.a, layout), given.table.new_zeros(ROWS, WIDTH)
        contenders = both(lambda: write(out, a, given.table))
        return Case(contenders, _product(given.a, given.table), reset=out.zero_)

    return build


def _large_destination(given: Operands, layout: str) -> Case:
    tall, x = given.a.transposed(), _integers(ROWS, WIDTH, dtype=given.table.dtype)
    a, out = _sparse(tall, layout), torch.empty_like(given.table)
    return Case(both(lambda: out.addmm_(a, x)), _product(tall, x), reset=out.zero_)


def _vector(given: Operands, layout: str) -> Case:
    vector = given.table.view(-1)
    wide = _few(len(vector), vector.dtype)
    a = _sparse(wide, layout)
    return Case(both(lambda: torch.mv(a, vector)), _product(wide, vector[:, None])[:, 0])


def _sparse_features(given: Operands, layout: str) -> Case:
    a, weight = _sparse(given.a, layout), given.weight
    return Case(both(lambda: F.linear(a, weight)), _product(given.a, weight.T))


def _sparse_weight(given: Operands, layout: str) -> Case:
    a, x = _sparse(given.a, layout), given.weight
    return Case(both(lambda: F.linear(x, a)), _product(given.a, x.T).T)


def _reversed(given: Operands, layout: str) -> Case:
    a, x = _sparse(given.a.transposed(), layout), given.weight
    return Case(both(lambda: x @ a), _product(given.a, x.T).T)


def _transposed_dense(given: Operands, layout: str) -> Case:
    a, x = _sparse(given.a, layout), given.weight.T
    return Case(both(lambda: a @ x), _product(given.a, x))


def _transposed_sparse(given: Operands, layout: str) -> Case:
    a = _sparse(given.a.transposed(), layout)
    return Case(both(lambda: a.t() @ given.table), _product(given.a, given.table))


def _expanded(given: Operands, layout: str) -> Case:
    flat, height = given.a, ROWS // BATCHES
    indices = torch.stack([flat.rows // height, flat.rows % height, flat.columns])
    shape = BATCHES, height, flat.shape[1]
    a = torch.sparse_coo_tensor(indices, flat.values, shape, is_coalesced=True)
    x = given.table.expand(BATCHES, -1, -1)
    return Case(both(lambda: a.bmm(x)), _product(flat, given.table).view(BATCHES, height, WIDTH))


def _mean(given: Operands, layout: str) -> Case:
    a, counts = _sparse(given.a, layout), given.a.pointers.diff().clamp_min(1)
    expected = _product(given.a, given.table) / counts[:, None]
    return Case(both(lambda: torch.sparse.mm(a, given.table, "mean")), expected)


SPELLINGS: dict[str, Callable[..., Case]] = {
    "mm": _multiplied(torch.mm),
    "matmul": _multiplied(operator.matmul),
    "sparse-mm": _multiplied(torch.sparse.mm),
    "sparse-addmm": _added(torch.sparse.addmm),
    "addmm": _added(torch.addmm),
    "in-place": _written(Tensor.addmm_),
    "large-in-place": _large_destination,
    "out": _written(lambda y, a, x: torch.mm(a, x, out=y)),
    "mv": _vector,
    "sparse-features": _sparse_features,
    "sparse-weight": _sparse_weight,
    "reversed": _reversed,
    "transposed-dense": _transposed_dense,
    "transposed-sparse": _transposed_sparse,
    "bmm": _expanded,
    "mean": _mean,
}


def exists(variant: str, dtype_name: str) -> bool:
    """Stock has `bmm` for COO alone, and a mean for CSR of real floating types alone."""
    if variant.startswith("mean"):
        return variant == "mean-csr" and getattr(torch, dtype_name).is_floating_point
    return variant != "bmm-csr"

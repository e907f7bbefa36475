"""A sparse tensor of any layout as a pattern and its values.

CSC is a transposed CSR, a block is a dense tail of the values, and a batch is more rows.
"""

from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from .._primitives import calls, rows
from .._primitives.backends import is_gpu
from .._primitives.facts import FLAGGED, UNIQUE, VALID
from .._primitives.pattern import COALESCED, Pattern

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
BSR, BSC = torch.sparse_bsr, torch.sparse_bsc
SPARSE = frozenset((COO, CSR, CSC, BSR, BSC))
BLOCKED = frozenset((BSR, BSC))
BY_COLUMNS = frozenset((CSC, BSC))
TRANSPOSED = {CSR: CSC, CSC: CSR, BSR: BSC, BSC: BSR}

HALVES = frozenset((torch.float16, torch.bfloat16))
DTYPES = HALVES | {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float32, torch.float64, torch.complex64, torch.complex128),
}
INT32_MAX = 2**31 - 1

Shape = tuple[int, ...]


class Unsupported(NotImplementedError):
    """A call that is outside the contract. The overrides hand it to the stock kernel."""


class Format(NamedTuple):
    """How a tensor is stored, whatever its shape."""

    layout: torch.layout
    block: tuple[int, ...] = ()
    dense_dim: int = 0
    index_dtype: torch.dtype = torch.int64


class Parts:
    """A sparse tensor taken apart. It answers to `shape`, `dtype` and `dim()` as a tensor does.

    `pattern` counts blocks, and has the compressed dimension and any batches as its rows. `values`
    is (entries, *block, *dense sizes). `source` is the tensor that was taken apart, and None for
    parts that were computed. *Canonical* means sorted and without duplicates.
    """

    __slots__ = ("layout", "shape", "pattern", "values", "source")

    def __init__(
        self,
        layout: torch.layout,
        shape: Shape,
        pattern: Pattern,
        values: Tensor,
        source: Tensor | None = None,
    ) -> None:
        self.layout, self.shape, self.pattern = layout, shape, pattern
        self.values, self.source = values, source

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def dim(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        """The number of entries."""
        return self.values.size(0)

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:3]) if self.layout in BLOCKED else ()

    @property
    def dense_dim(self) -> int:
        return self.values.dim() - (3 if self.layout in BLOCKED else 1)

    @property
    def batch(self) -> Shape:
        """The batch sizes of a compressed layout."""
        return self.shape[: len(self.shape) - self.dense_dim - 2]

    @property
    def format(self) -> Format:
        return Format(self.layout, self.block, self.dense_dim, self.pattern.indices.dtype)

    @property
    def is_matrix(self) -> bool:
        """Whether it has two dimensions and one element an entry, as the product kernels need."""
        return len(self.shape) == 2 and self.values.dim() == 1

    @property
    def is_flagged(self) -> bool:
        """Whether it claims to be canonical. A result on this pattern gets that `is_coalesced`."""
        return bool(self.pattern.facts & FLAGGED)

    @property
    def order_facts(self) -> int:
        """The facts that carry over to valid indices which list the same entries in this order."""
        return self.pattern.facts & COALESCED | VALID

    def with_values(self, values: Tensor) -> "Parts":
        return Parts(self.layout, self.shape, self.pattern, values)

    def with_entries(self, pattern: Pattern, values: Tensor) -> "Parts":
        return Parts(self.layout, self.shape, pattern, values)

    def validated(self) -> "Parts":
        """Check that the indices are within bounds, and return these parts."""
        calls.validate(self.pattern)
        return self

    def coalesced(self) -> "Parts":
        """Sort the entries and sum the duplicates, into new arrays."""
        return self.with_entries(*calls.coalesce(self.pattern, self.values))

    def canonical(self) -> "Parts":
        """Return these parts if they are canonical already, and `coalesced()` if not."""
        if not calls.is_canonical(self.pattern):
            return self.coalesced()
        self.pattern.facts |= FLAGGED
        return self

    def without_repeats(self) -> "Parts":
        """Return these parts, even unsorted, if they have no duplicates, and else `coalesced()`."""
        if self.pattern.facts & UNIQUE or calls.is_canonical(self.pattern):
            return self
        if not rows.is_unique(self.pattern) and (summed := self.coalesced()).count < self.count:
            return summed
        self.pattern.facts |= UNIQUE
        return self

    def to(self, dtype: torch.dtype) -> "Parts":
        """Sum the duplicates and cast. Between floats a GPU skips the sum, rather than wait."""
        if self.values.dtype is dtype:
            return self
        is_linear = dtype.is_floating_point and self.dtype.is_floating_point
        parts = self if is_linear and is_gpu(self.values) else self.without_repeats()
        return parts.with_values(parts.values.to(dtype))


def from_coordinates(coords: Tensor, values: Tensor, sparse_shape: Shape, facts: int = 0) -> Parts:
    shape = (*sparse_shape, *values.shape[1:])
    return Parts(COO, shape, Pattern(None, coords, sparse_shape, facts), values)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_sparse(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout in SPARSE

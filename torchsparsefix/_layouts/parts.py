"""A sparse tensor of any layout as a pattern and its values.

CSC is a transposed CSR, a block is a dense tail of the values, and a batch is more rows.
"""

import math
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.calls import Pattern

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


class Parts(NamedTuple):
    """`pattern` counts blocks, and has the compressed dimension and any batches as its rows."""

    layout: torch.layout
    shape: Shape
    pattern: Pattern
    values: Tensor  # (entries, *block, *dense sizes)
    is_canonical: bool = False  # True only when known to be valid, sorted and unique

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

    def with_values(self, values: Tensor) -> "Parts":
        return Parts(self.layout, self.shape, self.pattern, values, self.is_canonical)

    def with_own_pattern(self) -> "Parts":
        return Parts(self.layout, self.shape, self.pattern.copy(), self.values, self.is_canonical)

    def validated(self) -> "Parts":
        """Raises if the pattern is invalid, and finds out whether it is canonical."""
        if self.is_canonical or not calls.check(*self.pattern):
            return self
        return Parts(self.layout, self.shape, self.pattern, self.values, True)

    def coalesced(self) -> "Parts":
        """Canonical, in new arrays."""
        return Parts(self.layout, self.shape, *calls.coalesced(self.pattern, self.values), True)

    def canonical(self) -> "Parts":
        """Canonical, in the same arrays if they are so already."""
        parts = self.validated()
        return parts if parts.is_canonical else parts.coalesced()

    def to(self, dtype: torch.dtype) -> "Parts":
        """Duplicates are summed before the cast. Without any, the entries keep their order."""
        if self.values.dtype is dtype:
            return self
        parts = self.validated()
        if not parts.is_canonical:
            summed = parts.coalesced()
            if summed.values.shape[0] < parts.values.shape[0]:
                parts = summed
        return parts.with_values(parts.values.to(dtype))


def from_coordinates(
    coords: Tensor, values: Tensor, sparse_shape: Shape, is_canonical: bool = False
) -> Parts:
    shape = (*sparse_shape, *values.shape[1:])
    return Parts(COO, shape, Pattern(None, coords, sparse_shape), values, is_canonical)


def is_sparse(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout in SPARSE


def compressed_arrays(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout in BY_COLUMNS:
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return tensor.crow_indices(), tensor.col_indices(), tensor.values()


def stored_values(tensor: Tensor) -> Tensor:
    """A new view of the tensor's own array, to be written to."""
    return tensor._values().detach() if tensor.layout is COO else compressed_arrays(tensor)[2]


def compressed_grid(layout: torch.layout, shape: Shape, indices: Tensor, values: Tensor) -> Shape:
    """The compressed and plain sizes of one batch, in blocks. Raises if `values` does not fit."""
    batch_dim = indices.dim() - 1
    if batch_dim < 0 or len(shape) < batch_dim + 2 or indices.shape[:-1] != shape[:batch_dim]:
        raise RuntimeError(
            f"indices of shape {tuple(indices.shape)} do not fit a tensor of shape {tuple(shape)}"
        )
    rows, cols, *dense = shape[batch_dim:]
    block: Shape = ()
    if layout in BLOCKED:
        block = tuple(values.shape[batch_dim + 1 : batch_dim + 3])
        if len(block) < 2 or 0 in block or rows % block[0] or cols % block[1]:
            raise RuntimeError(f"values has blocks of {block}, which do not tile {rows} x {cols}")
        rows, cols = rows // block[0], cols // block[1]
    expected = (*indices.shape, *block, *dense)
    if values.shape != expected:
        raise RuntimeError(
            f"values has shape {tuple(values.shape)}, but must have shape {expected} "
            f"to go with {indices.shape[-1]} indices"
        )
    return (cols, rows) if layout in BY_COLUMNS else (rows, cols)


def take_apart(tensor: Tensor) -> Parts:
    """The tensor's own arrays, outside autograd. Their lengths agree; their contents may be bad."""
    layout, shape = tensor.layout, tensor.shape
    if tensor.dtype not in DTYPES:
        raise Unsupported(f"sparse tensors of {tensor.dtype} are not supported")
    if layout is COO:
        indices = tensor._indices()
        sparse_shape = tuple(shape)[: indices.shape[0]]
        return Parts(COO, shape, Pattern(None, indices, sparse_shape), tensor._values())
    pointers, indices, values = compressed_arrays(tensor)
    if layout not in BLOCKED and len(shape) == 2 and values.dim() == indices.dim() == 1:
        rows, cols = shape
        if values.numel() == indices.numel():  # a plain matrix, the commonest case by far
            grid: Shape = (rows, cols) if layout is CSR else (cols, rows)
            return Parts(layout, shape, Pattern(pointers, indices, grid), values)
    grid = compressed_grid(layout, shape, indices, values)
    if indices.dim() == 1:
        return Parts(layout, shape, Pattern(pointers, indices, grid), values)
    pattern = _stack_batches(pointers, indices, grid)
    return Parts(layout, shape, pattern, values.flatten(0, indices.dim() - 1))


def _stack_batches(pointers: Tensor, indices: Tensor, grid: Shape) -> Pattern:
    *batch, count = indices.shape
    if (
        pointers.shape != (*batch, grid[0] + 1)
        or pointers.dtype != indices.dtype
        or ((pointers[..., 0] != 0) | (pointers[..., -1] != count)).any()
    ):
        raise RuntimeError("the pointers of a batch do not span its entries")
    batches = math.prod(batch)
    if batches * count > INT32_MAX:
        pointers, indices = pointers.long(), indices.long()
    starts = torch.arange(batches + 1, dtype=pointers.dtype, device=pointers.device) * count
    inner = pointers.reshape(batches, grid[0] + 1)[:, :-1] + starts[:-1, None]
    stacked = torch.cat([inner.flatten(), starts[-1:]])
    return Pattern(stacked, indices.flatten(), (batches * grid[0], grid[1]))


def put_together(parts: Parts) -> Tensor:
    """A tensor on these very arrays, outside autograd. Batches must have equal counts."""
    layout, shape, (pointers, indices, _), values, is_canonical = parts
    if pointers is None:
        return torch.sparse_coo_tensor(
            indices,
            values,
            shape,
            device=values.device,
            is_coalesced=is_canonical,
            check_invariants=False,
        )
    if len(shape) > 2 and (batch := parts.batch):
        batches = math.prod(batch)
        count = indices.shape[0] // max(batches, 1)
        side = layout in BY_COLUMNS
        rows = shape[len(batch) + side] // (parts.block or (1, 1))[side]
        windows = pointers.as_strided((batches, rows + 1), (rows, 1))
        pointers = (windows - windows[:, :1]).reshape(*batch, rows + 1)
        indices = indices.reshape(*batch, count)
        values = values.reshape(*batch, count, *values.shape[1:])
    return torch.sparse_compressed_tensor(
        pointers,
        indices,
        values,
        shape,
        layout=layout,
        device=values.device,
        check_invariants=False,
    )

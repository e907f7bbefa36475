"""The methods of `SparseTensor` that only pass a call on to its storage or its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._storage import SparseStorage

if TYPE_CHECKING:
    from typing_extensions import Self


def _cast(dtype: torch.dtype) -> Callable[[Any], Any]:
    def cast(self: Stored) -> Stored:
        return self.to(dtype)

    cast.__doc__ = f"Cast the values, if there are any, to {dtype}."
    return cast


class Stored:
    """Sizes, values, dtypes and devices."""

    storage: SparseStorage

    @classmethod
    def from_storage(cls, storage: SparseStorage) -> Self:
        """Return a matrix with the pattern and the values of `storage`, both uncopied."""
        new = object.__new__(cls)
        new.storage = storage.copy()
        return new

    def _values_or_ones(self, dtype: torch.dtype | None = None) -> Tensor:
        value = self.storage.value()
        return torch.ones(self.nnz(), dtype=dtype, device=self.device()) if value is None else value

    def sparse_sizes(self) -> tuple[int, int]:
        """Return the numbers of rows and columns."""
        return self.storage.sparse_sizes()

    def sparse_size(self, dim: int) -> int:
        """Return the number of rows or of columns."""
        return self.storage.sparse_size(dim)

    def sizes(self) -> list[int]:
        """Return the numbers of rows and columns, and then the shape of one entry's value."""
        value = self.storage.value()
        return [*self.sparse_sizes(), *(() if value is None else value.shape[1:])]

    def size(self, dim: int) -> int:
        """Return one of `sizes`."""
        return self.sizes()[dim]

    def dim(self) -> int:
        """Count `sizes`."""
        return len(self.sizes())

    def nnz(self) -> int:
        """Count the stored entries."""
        return self.storage._count

    def numel(self) -> int:
        """Count the stored numbers."""
        value = self.storage.value()
        return self.nnz() if value is None else value.numel()

    def density(self) -> float:
        """Return the share of the positions that are stored."""
        return self.nnz() / (self.size(0) * self.size(1)) if self.nnz() else 0.0

    def sparsity(self) -> float:
        """Return the share of the positions that are not stored."""
        return 1 - self.density()

    def avg_row_length(self) -> float:
        """Return the mean number of entries in a row."""
        return self.nnz() / self.size(0)

    def avg_col_length(self) -> float:
        """Return the mean number of entries in a column."""
        return self.nnz() / self.size(1)

    def _distances(self) -> Tensor:
        return self.storage._index().diff(dim=0).abs()

    def bandwidth(self) -> int:
        """Return the greatest distance of an entry from the diagonal."""
        return int(self._distances().max()) if self.nnz() else 0

    def avg_bandwidth(self) -> float:
        """Return the mean distance of the entries from the diagonal."""
        return int(self._distances().sum()) / self.nnz()

    def bandwidth_proportion(self, bandwidth: int) -> float:
        """Return the share of the entries within this distance of the diagonal."""
        return int((self._distances() <= bandwidth).sum()) / self.nnz()

    def is_quadratic(self) -> bool:
        """Return True for a square matrix."""
        return self.size(0) == self.size(1)

    def sparse_resize(self, sparse_sizes: tuple[int, int]) -> Self:
        """Return the same entries in a matrix of another size, which must hold them all."""
        return self.from_storage(self.storage.sparse_resize(sparse_sizes))

    def sparse_reshape(self, num_rows: int, num_cols: int) -> Self:
        """Reshape in row-major order. One of the sizes may be -1."""
        return self.from_storage(self.storage.sparse_reshape(num_rows, num_cols))

    def is_coalesced(self) -> bool:
        """Return True if each row's columns rise, and none is repeated."""
        return self.storage.is_coalesced()

    def coalesce(self, reduce: str = "sum") -> Self:
        """Combine repeated entries by "sum", "add", "mean", "min", "max" or "mul"."""
        return self.from_storage(self.storage.coalesce(reduce))

    def fill_cache_(self) -> Self:
        """Compute every index array of the storage now."""
        self.storage.fill_cache_()
        return self

    def clear_cache_(self) -> Self:
        """Drop the storage's counts and arrays by columns."""
        self.storage.clear_cache_()
        return self

    def has_value(self) -> bool:
        """Return True if the entries have values."""
        return self.storage.has_value()

    def set_value(self, value: Tensor | None, layout: str | None = None) -> Self:
        """Return the same pattern with `value`, which is sorted by columns if `layout` is "csc"."""
        return self.from_storage(self.storage.set_value(value, layout))

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> Self:
        """Do as `set_value`, in place."""
        self.storage.set_value_(value, layout)
        return self

    def fill_value(self, fill_value: float, dtype: torch.dtype | None = None) -> Self:
        """Return the same pattern with one value at every entry."""
        value = torch.full((self.nnz(),), fill_value, dtype=dtype, device=self.device())
        return self.set_value(value)

    def fill_value_(self, fill_value: float, dtype: torch.dtype | None = None) -> Self:
        """Do as `fill_value`, in place."""
        return self.set_value_(self.fill_value(fill_value, dtype).storage.value())

    def copy(self) -> Self:
        """Return another matrix on the same values."""
        return self.from_storage(self.storage)

    def clone(self) -> Self:
        """Return a matrix with a copy of the values."""
        return self.from_storage(self.storage.clone())

    def detach(self) -> Self:
        """Return a matrix on the same values, outside the autograd graph."""
        value = self.storage.value()
        return self.set_value(None if value is None else value.detach())

    def detach_(self) -> Self:
        """Take the values out of the autograd graph, in place."""
        if (value := self.storage.value()) is not None:
            value.detach_()
        return self

    def requires_grad(self) -> bool:
        """Return True if there are values, and they need a gradient."""
        value = self.storage.value()
        return value is not None and value.requires_grad

    def requires_grad_(self, requires_grad: bool = True, dtype: torch.dtype | None = None) -> Self:
        """Say whether the values need a gradient. If so, missing ones become ones of `dtype`."""
        if requires_grad or self.has_value():
            self.set_value_(self._values_or_ones(dtype).requires_grad_(requires_grad))
        return self

    def device(self) -> torch.device:
        """Return the device of the indices and the values."""
        return self.storage._pattern.device

    def is_cuda(self) -> bool:
        """Return True on a GPU."""
        return self.device().type == "cuda"

    def dtype(self) -> torch.dtype:
        """Return the dtype of the values, or float32 if there are none."""
        value = self.storage.value()
        return torch.float32 if value is None else value.dtype

    def is_floating_point(self) -> bool:
        """Return True if `dtype` is a floating-point type."""
        return self.dtype().is_floating_point

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Cast or move, as `Tensor.to` does. A dtype does not give values to a matrix without."""
        return self.from_storage(self.storage._to(*args, **kwargs))

    def type_as(self, tensor: Tensor, non_blocking: bool = False) -> Self:
        """Cast the values, if there are any, to the dtype of `tensor`."""
        return self.to(tensor.dtype, non_blocking)

    def to_device(self, device: Any, non_blocking: bool = False) -> Self:
        """Move to `device`."""
        return self.to(device, non_blocking=non_blocking)

    def device_as(self, tensor: Tensor, non_blocking: bool = False) -> Self:
        """Move to the device of `tensor`."""
        return self.to_device(tensor.device, non_blocking)

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Self:
        """Move to a GPU."""
        return self.to_device("cuda" if device is None else device, non_blocking)

    def pin_memory(self) -> Self:
        """Copy into pinned memory."""
        return self.from_storage(self.storage.pin_memory())

    def is_pinned(self) -> bool:
        """Return True if the arrays are in pinned memory."""
        return self.storage.is_pinned()

    def share_memory_(self) -> Self:
        """Move the arrays into shared memory."""
        self.storage.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Return True if the arrays are in shared memory."""
        return self.storage.is_shared()

    def type(self, dtype: torch.dtype, non_blocking: bool = False) -> Self:
        """Cast the values, if there are any."""
        return self.to(dtype, non_blocking)

    # These come last, since they hide Python's types from the annotations after them.
    bfloat16, half, double = _cast(torch.bfloat16), _cast(torch.half), _cast(torch.double)
    byte, char, short = _cast(torch.uint8), _cast(torch.int8), _cast(torch.short)
    long = _cast(torch.long)
    bool, int, float = _cast(torch.bool), _cast(torch.int), _cast(torch.float)

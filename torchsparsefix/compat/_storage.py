"""torch_sparse's `SparseStorage`: a checked pattern that is sorted by rows, and its values."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import CSR, Parts
from .._prepared.matrix import Prepared, blank, moved, outline
from .._primitives import calls
from .._primitives.facts import UNIQUE
from .._primitives.indexing import expand
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import Pattern
from .._stock.formulas import is_reading_old_format
from .._torch.autograd import version_of
from .._torch.tracing import unobserved
from ._entries import Sizes, require_layout, require_values, sorted_pattern
from ._functions import coalesce

# The arrays that torch_sparse counts as its cache.
OPTIONAL = ("rowcount", "colptr", "colcount", "csr2csc", "csc2csr")

_DERIVED: dict[str, Callable[[OwnedPattern], Tensor]] = {
    "row": lambda p: expand(p.pointers, p.count),
    "rowptr": lambda p: p.pointers,
    "col": lambda p: p.indices,
    "rowcount": lambda p: p.pointers.diff(),
    "colptr": lambda p: p.transposition()[0].pointers,
    "colcount": lambda p: p.transposition()[0].pointers.diff(),
    "csr2csc": lambda p: p.transposition()[1],
    "csc2csr": lambda p: p.transposition()[1].argsort(),
}


def _array(name: str, meaning: str) -> Callable[[Any], Tensor]:
    def array(self: "SparseStorage") -> Tensor:
        return self._cached(name)

    array.__name__, array.__doc__ = name, f"Return {meaning}, as int64."
    return array


def _has(name: str) -> Callable[[Any], bool]:
    def has(self: "SparseStorage") -> bool:
        return name in self._cache

    has.__name__, has.__doc__ = f"has_{name}", f"Return True if `{name}` is in the cache."
    return has


def _if_cached(name: str) -> property:
    return property(lambda self: self._cached(name) if name in self._cache else None)


def wrapped(pattern: OwnedPattern) -> Prepared:
    """Wrap a pattern in a tensor without values, which the compiler can follow."""
    return blank(Parts(CSR, pattern.shape, pattern, pattern.indices))


class SparseStorage:
    """The arrays of a `SparseTensor`. It takes the same arguments, and ignores the cached ones.

    The index arrays that it returns are kept for the next call, but the matrix does not use them.
    A write to one changes nothing else, and the next call makes the array anew.
    """

    _pattern: Prepared
    _count: int
    _value: Tensor | None
    _cache: dict[str, tuple[Tensor, int]]

    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sizes = None,
        rowcount: Tensor | None = None,
        colptr: Tensor | None = None,
        colcount: Tensor | None = None,
        csr2csc: Tensor | None = None,
        csc2csr: Tensor | None = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        pattern, order = sorted_pattern(row, rowptr, col, sparse_sizes, is_sorted)
        require_values(value, pattern.count, pattern.indices.device)
        self._pattern, self._count, self._cache = wrapped(pattern), pattern.count, {}
        self._value = value if value is None or order is None else value.index_select(0, order)

    @classmethod
    def empty(cls) -> "SparseStorage":
        """Return the storage of a 0 x 0 matrix."""
        none = torch.empty(0, dtype=torch.long)
        return cls(none, None, none)

    def _with(self, value: Tensor | None, pattern: Prepared | None = None) -> "SparseStorage":
        new = object.__new__(SparseStorage)
        new._pattern, new._value = self._pattern if pattern is None else pattern, value
        new._count, new._cache = self._count, dict(self._cache) if pattern is None else {}
        return new

    def _arrays(self) -> OwnedPattern:
        """Return the matrix's index arrays, which must never reach a user."""
        return outline(self._pattern).pattern  # type: ignore[return-value]

    def _cached(self, name: str) -> Tensor:
        array, version = self._cache.get(name, (None, 0))
        if array is None or version_of(array) != version:
            with unobserved():
                array = _DERIVED[name](self._arrays()).to(torch.int64, copy=True)
            self._cache[name] = array, version_of(array)
        return array

    def _inherit(self, sources: Sequence["SparseStorage"], names: Iterable[str]) -> None:
        """Cache those of the named arrays that all the sources have, as torch_sparse does."""
        for name in names:
            if all(name in source._cache for source in sources):
                self._cached(name)

    row = _array("row", "each entry's row")
    rowptr = _array("rowptr", "the offset of each row's entries")
    col = _array("col", "each entry's column")
    rowcount = _array("rowcount", "the number of entries in each row")
    colptr = _array("colptr", "the offset of each column's entries, once sorted by columns")
    colcount = _array("colcount", "the number of entries in each column")
    csr2csc = _array("csr2csc", "the order that sorts the entries by columns")
    csc2csr = _array("csc2csr", "the inverse of `csr2csc`")
    has_row, has_rowptr, has_rowcount = _has("row"), _has("rowptr"), _has("rowcount")
    has_colptr, has_colcount = _has("colptr"), _has("colcount")
    has_csr2csc, has_csc2csr = _has("csr2csc"), _has("csc2csr")

    # Programs read these attributes of torch_sparse's, PyTorch Geometric among them.
    _row, _rowptr, _col = property(row), property(rowptr), property(col)
    _rowcount, _colptr, _colcount, _csr2csc, _csc2csr = map(_if_cached, OPTIONAL)
    _sparse_sizes = property(lambda self: self.sparse_sizes())

    def has_value(self) -> bool:
        """Return True if the entries have values."""
        return self._value is not None

    def value(self) -> Tensor | None:
        """Return the values, uncopied."""
        return self._value

    def _by_rows(self, value: Tensor | None, layout: str | None) -> Tensor | None:
        """Check one item for each entry, and sort them by rows if `layout` is "csc"."""
        require_layout(layout)
        require_values(value, self._count, self._pattern.device)
        return value[self._cached("csc2csr")] if value is not None and layout == "csc" else value

    def set_value(self, value: Tensor | None, layout: str | None = None) -> "SparseStorage":
        """Return the same pattern with `value`, which is sorted by columns if `layout` is "csc"."""
        return self._with(self._by_rows(value, layout))

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> "SparseStorage":
        """Do as `set_value`, in place."""
        self._value = self._by_rows(value, layout)
        return self

    def sparse_sizes(self) -> tuple[int, int]:
        """Return the numbers of rows and columns."""
        return self._pattern.shape[0], self._pattern.shape[1]

    def sparse_size(self, dim: int) -> int:
        """Return the number of rows or of columns."""
        return self._pattern.shape[dim]

    def _index(self) -> Tensor:
        p = self._arrays()
        return torch.stack([expand(p.pointers, p.count), p.indices.long()])

    def sparse_resize(self, sparse_sizes: tuple[int, int]) -> "SparseStorage":
        """Return the same entries in a matrix of another size, which must hold them all."""
        row, col = self._index()
        return SparseStorage(row, None, col, self._value, sparse_sizes, is_sorted=True)

    def sparse_reshape(self, num_rows: int, num_cols: int) -> "SparseStorage":
        """Reshape in row-major order. One of the sizes may be -1."""
        rows, cols = torch.empty(self.sparse_sizes(), device="meta").view(num_rows, num_cols).shape
        row, col = self._index()
        keys = col.add(row, alpha=self.sparse_size(1))
        return SparseStorage(keys // cols, None, keys % cols, self._value, (rows, cols))

    def is_coalesced(self) -> bool:
        """Return True if each row's columns rise, and none is repeated."""
        p = self._arrays()
        if not p.facts & UNIQUE:  # a transposition may have sorted them since
            calls.inspect(p := Pattern(p.pointers, p.indices, p.shape))  # type: ignore[assignment]
        return bool(p.facts & UNIQUE)

    def coalesce(self, reduce: str = "add") -> "SparseStorage":
        """Combine repeated entries by "sum", "add", "mean", "min", "max" or "mul"."""
        index, value = coalesce(self._index(), self._value, *self.sparse_sizes(), reduce)
        return SparseStorage(index[0], None, index[1], value, self.sparse_sizes())

    def fill_cache_(self) -> "SparseStorage":
        """Compute every index array now."""
        self._inherit([], _DERIVED)
        return self

    def clear_cache_(self) -> "SparseStorage":
        """Drop the arrays that `cached_keys` names."""
        self._cache = {name: x for name, x in self._cache.items() if name not in OPTIONAL}
        return self

    def cached_keys(self) -> list[str]:
        """Name the counts and the arrays by columns that are in the cache."""
        return [name for name in OPTIONAL if name in self._cache]

    def num_cached_keys(self) -> int:
        """Count what `cached_keys` names."""
        return len(self.cached_keys())

    def copy(self) -> "SparseStorage":
        """Return another storage on the same values."""
        return self._with(self._value)

    def clone(self) -> "SparseStorage":
        """Return a storage with a copy of the values."""
        return self._with(None if self._value is None else self._value.clone(), self._pattern)

    def _to(self, *args: Any, **options: Any) -> "SparseStorage":
        device = self._pattern.device
        given = torch.empty(0, device=device) if self._value is None else self._value
        value = given.to(*args, **options)
        pattern = None
        if value.device != device:
            pattern = blank(moved(outline(self._pattern), value.device))
        return self._with(None if self._value is None else value, pattern)

    def type_as(self, tensor: Tensor, non_blocking: bool = False) -> "SparseStorage":
        """Cast the values, if there are any, to the dtype of `tensor`."""
        return self._to(tensor.dtype, non_blocking)

    def to_device(self, device: Any, non_blocking: bool = False) -> "SparseStorage":
        """Move to `device`."""
        return self._to(device, non_blocking=non_blocking)

    def device_as(self, tensor: Tensor, non_blocking: bool = False) -> "SparseStorage":
        """Move to the device of `tensor`."""
        return self.to_device(tensor.device, non_blocking)

    def cuda(self) -> "SparseStorage":
        """Move to the current GPU."""
        return self.to_device("cuda")

    def _tensors(self) -> list[Tensor]:
        p = self._arrays()
        return [p.pointers, p.indices, *([] if self._value is None else [self._value])]

    def pin_memory(self) -> "SparseStorage":
        """Copy into pinned memory."""
        p, (pointers, indices, *value) = self._arrays(), [x.pin_memory() for x in self._tensors()]
        pattern = wrapped(OwnedPattern(pointers, indices, p.shape, p.facts))
        return self._with(value[0] if value else None, pattern)

    def is_pinned(self) -> bool:
        """Return True if the arrays are in pinned memory."""
        return all(x.is_pinned() for x in self._tensors())

    def share_memory_(self) -> "SparseStorage":
        """Move the arrays into shared memory."""
        for x in self._tensors():
            x.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Return True if the arrays are in shared memory."""
        return all(x.is_shared() for x in self._tensors())

    def __getstate__(self) -> dict[str, Any]:
        """Store the arrays under torch_sparse's names, so that one reader serves both files."""
        rowptr, col, sizes = (
            self._pattern.crow_indices(),
            self._pattern.col_indices(),
            self.sparse_sizes(),
        )
        return {"_rowptr": rowptr, "_col": col, "_value": self._value, "_sparse_sizes": sizes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Check the stored arrays. The cached ones are left unread, and so need no trust."""
        if is_reading_old_format():  # whose tensors are filled last, so wait for the first use
            vars(self)["_unread"] = state
            return
        row, rowptr, col, value, sizes = map(
            state.get, ("_row", "_rowptr", "_col", "_value", "_sparse_sizes")
        )
        read = SparseStorage(row, rowptr, col, value, sizes, is_sorted=True)
        found = read._pattern.crow_indices()
        if rowptr is not None and not found.is_meta and not torch.equal(rowptr.long(), found):
            raise RuntimeError("the stored 'row' and 'rowptr' of a SparseTensor disagree")
        vars(self).update(vars(read))

    def __getattr__(self, name: str) -> Any:
        if name not in ("_pattern", "_count", "_value", "_cache") or "_unread" not in vars(self):
            raise AttributeError(f"'SparseStorage' object has no attribute '{name}'")
        if is_reading_old_format():
            raise RuntimeError("a SparseTensor in this old format cannot be used while it loads")
        self.__setstate__(vars(self)["_unread"])
        del vars(self)["_unread"]
        return vars(self)[name]

    def type(self, dtype: torch.dtype, non_blocking: bool = False) -> "SparseStorage":
        """Cast the values, if there are any."""
        return self._to(dtype, non_blocking)


# Saved files name this module and class.
torch.serialization.add_safe_globals([SparseStorage])

"""torch_sparse's `SparseTensor`, on a prepared matrix."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._layouts.parts import is_sparse
from .._prepared.matrix import Prepared, blank, moved, outline, prepared
from .._primitives import calls
from .._primitives.facts import UNIQUE
from .._primitives.indexing import expand, ranges
from ._entries import Sizes, positions, require_values, sorted_pattern
from ._functions import coalesce, spspmm

Triple = tuple[Tensor, Tensor, Tensor | None]

_LAYOUTS = ("coo", "csr", "csc")


class SparseTensor:
    """A sparse matrix whose entries are sorted by rows. Without `value`, they count as ones.

    As in torch_sparse, repeated entries stay apart until `coalesce`. The indices are always checked
    and copied, whatever `is_sorted` and `trust_data` say.

    >>> a = compat.SparseTensor(row=torch.tensor([1, 0, 0]), col=torch.tensor([0, 1, 0]))
    >>> a @ torch.tensor([[1.0], [10.0]])
    tensor([[11.],
            [ 1.]])
    """

    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sizes = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        self._pattern, order = sorted_pattern(row, rowptr, col, sparse_sizes, is_sorted)
        require_values(value, self.nnz(), self.device())
        self._value = value if value is None or order is None else calls.gather(value, order)

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        sparse_sizes: Sizes = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> "SparseTensor":
        if edge_index.dim() != 2 or len(edge_index) != 2:
            raise RuntimeError(f"edge_index must be 2 x entries, not {tuple(edge_index.shape)}")
        return cls(edge_index[0], None, edge_index[1], edge_attr, sparse_sizes, is_sorted)

    @classmethod
    def from_dense(cls, mat: Tensor, has_value: bool = True) -> "SparseTensor":
        if mat.dim() != 2:
            raise RuntimeError(f"argument 'mat' must be a matrix, not of shape {tuple(mat.shape)}")
        row, col = mat.nonzero().T
        return cls(row, None, col, mat[row, col] if has_value else None, (len(mat), mat.shape[1]))

    @classmethod
    def from_torch_sparse_coo_tensor(cls, mat: Tensor, has_value: bool = True) -> "SparseTensor":
        mat, sizes = ops.coalesce(mat), (mat.shape[0], mat.shape[1])
        return cls.from_edge_index(mat.indices(), mat.values() if has_value else None, sizes)

    @classmethod
    def from_torch_sparse_csr_tensor(cls, mat: Tensor, has_value: bool = True) -> "SparseTensor":
        value, sizes = mat.values() if has_value else None, (mat.shape[0], mat.shape[1])
        return cls(None, mat.crow_indices(), mat.col_indices(), value, sizes)

    @classmethod
    def from_scipy(cls, mat: Any, has_value: bool = True) -> "SparseTensor":
        mat = mat.tocsr()
        rowptr, col, value = map(torch.tensor, (mat.indptr, mat.indices, mat.data))
        return cls(None, rowptr, col, value if has_value else None, mat.shape)

    def _with(self, value: Tensor | None, pattern: Prepared | None = None) -> "SparseTensor":
        new = object.__new__(SparseTensor)
        new._pattern, new._value = self._pattern if pattern is None else pattern, value
        return new

    def _values_or_ones(self, dtype: torch.dtype | None = None) -> Tensor:
        if self._value is not None:
            return self._value
        return torch.ones(self._pattern._nnz(), dtype=dtype, device=self.device())

    def coo(self) -> Triple:
        rowptr, col, value = self.csr()
        return expand(rowptr, len(col)), col, value

    def csr(self) -> Triple:
        return self._pattern.crow_indices(), self._pattern.col_indices(), self._value

    def csc(self) -> Triple:
        return self.t().csr()

    def has_value(self) -> bool:
        return self._value is not None

    def set_value(self, value: Tensor | None, layout: str | None = None) -> "SparseTensor":
        """`value` is sorted by rows, or by columns if `layout` is "csc"."""
        if layout not in (None, *_LAYOUTS):
            raise ValueError(f"layout must be one of {_LAYOUTS}, not {layout!r}")
        require_values(value, self.nnz(), self.device())
        if value is not None and layout == "csc":
            value = self.t()._with(value).t()._value
        return self._with(value)

    def fill_value(self, fill_value: float, dtype: torch.dtype | None = None) -> "SparseTensor":
        return self._with(torch.full((self.nnz(),), fill_value, dtype=dtype, device=self.device()))

    def sparse_sizes(self) -> tuple[int, int]:
        return self._pattern.shape[0], self._pattern.shape[1]

    def sizes(self) -> list[int]:
        return list(self._pattern.shape)

    def size(self, dim: int) -> int:
        return self._pattern.shape[dim]

    sparse_size = size

    def dim(self) -> int:
        return 2

    def nnz(self) -> int:
        return self._pattern._nnz()

    def device(self) -> torch.device:
        return self._pattern.device

    def dtype(self) -> torch.dtype:
        return torch.float32 if self._value is None else self._value.dtype

    def is_coalesced(self) -> bool:
        return bool(outline(self._pattern).pattern.facts & UNIQUE)

    def coalesce(self, reduce: str = "sum") -> "SparseTensor":
        return _combined(*self.coo(), self.sparse_sizes(), reduce)

    def detach(self) -> "SparseTensor":
        return self._with(None if self._value is None else self._value.detach())

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """Takes what `Tensor.to` takes. A dtype does not give values to a matrix without."""
        given = torch.empty(0, device=self.device()) if self._value is None else self._value
        value = given.to(*args, **kwargs)
        pattern = blank(moved(outline(self._pattern), value.device))
        return self._with(None if self._value is None else value, pattern)

    def t(self) -> "SparseTensor":
        parts = outline(self._pattern, self._values_or_ones(torch.bool))
        parts.pattern, parts.values = calls.transpose(parts.pattern, parts.values)
        parts.shape = parts.shape[::-1]
        return self._with(None if self._value is None else parts.values, blank(parts))

    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is that of the ones, if there are no values. Repeated values are summed."""
        if self._value is None:
            return self._pattern.to_dense().to(dtype or torch.get_default_dtype())
        return self._pattern.with_values(self._value).to_dense()

    def to_torch_sparse_coo_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        index, value = torch.stack(self.coo()[:2]), self._values_or_ones(dtype)
        return torch.sparse_coo_tensor(index, value, self.sizes())

    def to_torch_sparse_csr_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.sparse_csr_tensor(*self.csr()[:2], self._values_or_ones(dtype), self.sizes())

    def to_scipy(self, layout: str | None = None, dtype: torch.dtype | None = None) -> Any:
        import scipy.sparse

        if layout not in (None, *_LAYOUTS):
            raise ValueError(f"layout must be one of {_LAYOUTS}, not {layout!r}")
        arrays = getattr(self._with(self._values_or_ones(dtype)), layout or "coo")()
        first, second, value = (x.detach().cpu().numpy() for x in arrays)
        if layout in (None, "coo"):
            return scipy.sparse.coo_matrix((value, (first, second)), self.sparse_sizes())
        build = getattr(scipy.sparse, f"{layout}_matrix")
        return build((value, second, first), self.sparse_sizes())

    def matmul(self, other: "Tensor | SparseTensor", reduce: str = "sum") -> Any:
        return matmul(self, other, reduce)

    def __matmul__(self, other: "Tensor | SparseTensor") -> Any:
        return matmul(self, other)

    def _along(self, other: Tensor) -> Tensor:
        """A column or a row of numbers at each entry, in the dtype of the values."""
        rows, cols = self.sparse_sizes()
        if not isinstance(other, Tensor) or other.shape not in ((rows, 1), (1, cols)):
            raise ValueError(f"expected a SparseTensor, or a tensor of ({rows}, 1) or (1, {cols})")
        row, col, _ = self.coo()
        found = calls.gather(other.flatten(), row if other.shape == (rows, 1) else col)
        return found if self._value is None else found.to(self._value.dtype)

    def add(self, other: "Tensor | SparseTensor") -> "SparseTensor":
        """A dense column or row is added at the stored entries. A sparse one gives the union."""
        if not isinstance(other, SparseTensor):
            return self._with(self._along(other) + (1 if self._value is None else self._value))
        return _joined(self.coo(), other.coo(), _enclosing(self, other), "sum")

    def mul(self, other: "Tensor | SparseTensor") -> "SparseTensor":
        """Scales by a dense column or row. A sparse operand gives the intersection."""
        if not isinstance(other, SparseTensor):
            factor = self._along(other)
            return self._with(factor if self._value is None else factor * self._value)
        if not all(x.has_value() and x.is_coalesced() for x in (self, other)):
            raise ValueError("both sparse factors must be coalesced and have values")
        sizes = _enclosing(self, other)
        a, b = (SparseTensor(None, *_padded(x, sizes), sizes) for x in (self, other))
        product = ops.mul(*(prepared(outline(x._pattern, x._value)) for x in (a, b)))
        return SparseTensor.from_torch_sparse_csr_tensor(product)

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul

    def _reduced(self, dim: int | None, reduce: str) -> Tensor:
        value = self._values_or_ones(torch.float32)
        if dim is None:
            return getattr(value, reduce)()  # type: ignore[no-any-return]
        if dim not in (-2, -1, 0, 1):
            raise IndexError(f"dim must be from -2 to 1, not {dim}")
        if self._value is None and reduce == "mean":
            return value.new_ones(self.size(1 - dim % 2))
        a: Tensor = self._pattern.with_values(value)
        a = a if dim % 2 else a.t()
        with torch.autocast("cuda" if value.is_cuda else "cpu", enabled=False):
            return ops.spmm(a, value.new_ones(a.shape[1]), reduce)

    def sum(self, dim: int | None = None) -> Tensor:
        return self._reduced(dim, "sum")

    def mean(self, dim: int | None = None) -> Tensor:
        """Of the stored entries."""
        return self._reduced(dim, "mean")

    def index_select(self, dim: int, idx: Any) -> "SparseTensor":
        if dim not in (-2, -1, 0, 1):
            raise IndexError(f"dim must be from -2 to 1, not {dim}")
        if dim % 2:
            return self.t().index_select(0, idx).t()
        rowptr, col, value = self.csr()
        chosen = positions(idx, self.size(0), self.device())
        row, kept = ranges(rowptr[chosen], rowptr.diff()[chosen])
        value = None if value is None else calls.gather(value, kept)
        return SparseTensor(row, None, col[kept], value, (len(chosen), self.size(1)))

    def __getitem__(self, index: Any) -> "SparseTensor":
        """Each index selects along its own dimension, and a number keeps that dimension."""
        items = list(index) if isinstance(index, tuple) else [index]
        gaps = [place for place, item in enumerate(items) if item is Ellipsis]
        if len(gaps) > 1 or len(items) - len(gaps) > 2:
            raise IndexError("too many indices for a matrix")
        if gaps:
            items[gaps[0] : gaps[0] + 1] = [slice(None)] * (3 - len(items))
        out = self
        for dim, item in enumerate(items):
            if not (isinstance(item, slice) and item == slice(None)):
                out = out.index_select(dim, item)
        return out

    def remove_diag(self, k: int = 0) -> "SparseTensor":
        row, col, value = self.coo()
        kept = col - row != k
        value = None if value is None else value[kept]
        return SparseTensor(row[kept], None, col[kept], value, self.sparse_sizes())

    def set_diag(self, values: Tensor | None = None, k: int = 0) -> "SparseTensor":
        """Stores all of diagonal `k`, as `values` or ones. A matrix without values stays so."""
        row, col, value = self.remove_diag(k).coo()
        first, (rows, cols) = max(-k, 0), self.sparse_sizes()
        line = torch.arange(first, max(first, min(rows, cols - k)), device=self.device())
        if value is not None:
            new = value.new_ones(()) if values is None else values.to(value.dtype)
            value = torch.cat([value, new.expand(len(line))])
        row, col = torch.cat([row, line]), torch.cat([col, line + k])
        return SparseTensor(row, None, col, value, (rows, cols))

    def fill_diag(self, fill_value: float, k: int = 0) -> "SparseTensor":
        return self.set_diag(
            None if self._value is None else self._value.new_full((), fill_value), k
        )

    def to_symmetric(self, reduce: str = "sum") -> "SparseTensor":
        """Combines the matrix with its transpose, so a sum doubles the diagonal."""
        row, col, value = self.coo()
        side = max(self.sizes())
        return _joined((row, col, value), (col, row, value), (side, side), reduce)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SparseTensor) or self.sizes() != other.sizes():
            return False
        pairs = zip(self.csr(), other.csr(), strict=True)
        return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)

    def __reduce__(self) -> Any:
        return SparseTensor, (None, *self.csr(), self.sparse_sizes(), True)

    def __repr__(self) -> str:
        dtype = "no values" if self._value is None else f"dtype={self._value.dtype}"
        return f"SparseTensor(size={self.sparse_sizes()}, nnz={self.nnz()}, {dtype})"


# Pickles name the class by its public path.
SparseTensor.__module__ = "torchsparsefix.compat"
torch.serialization.add_safe_globals([SparseTensor])


def _enclosing(a: SparseTensor, b: SparseTensor) -> tuple[int, int]:
    return max(a.size(0), b.size(0)), max(a.size(1), b.size(1))


def _padded(a: SparseTensor, sizes: tuple[int, int]) -> Triple:
    rowptr, col, value = a.csr()
    return torch.cat([rowptr, rowptr[-1:].expand(sizes[0] - a.size(0))]), col, value


def _combined(
    row: Tensor, col: Tensor, value: Tensor | None, sizes: tuple[int, int], reduce: str
) -> SparseTensor:
    index, value = coalesce(torch.stack([row, col]), value, *sizes, reduce)
    return SparseTensor.from_edge_index(index, value, sizes)


def _joined(a: Triple, b: Triple, sizes: tuple[int, int], reduce: str) -> SparseTensor:
    """It has values only if both sides do."""
    value = None if a[2] is None or b[2] is None else torch.cat([a[2], b[2]])
    return _combined(torch.cat([a[0], b[0]]), torch.cat([a[1], b[1]]), value, sizes, reduce)


def matmul(src: SparseTensor, other: Tensor | SparseTensor, reduce: str = "sum") -> Any:
    """`src` times a dense tensor of shape (..., columns, width), or times another `SparseTensor`.

    With a dense one, the values take its dtype, and `reduce` may be "mean", "min" or "max".

    >>> a = compat.SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [0.0, 0.0]]))
    >>> compat.matmul(a, torch.tensor([[5.0], [2.0]]), "max")
    tensor([[5.],
            [0.]])
    """
    if not isinstance(src, SparseTensor):
        raise TypeError(f"argument 'src' must be a SparseTensor, not {type(src).__name__}")
    reduce = "sum" if reduce == "add" else reduce
    if isinstance(other, SparseTensor):
        if reduce != "sum":
            raise NotImplementedError(f"a product of two sparse matrices has no reduce={reduce!r}")
        if src.size(1) != other.size(0):
            raise RuntimeError(f"shapes {src.sizes()} and {other.sizes()} cannot be multiplied")
        a, b = (torch.stack(x.coo()[:2]) for x in (src, other))
        index, value = spspmm(a, src._value, b, other._value, *src.sparse_sizes(), other.size(1))
        return SparseTensor.from_edge_index(index, value, (src.size(0), other.size(1)))
    if not isinstance(other, Tensor) or is_sparse(other):
        raise TypeError("argument 'other' must be a dense tensor or a SparseTensor")
    value = src._values_or_ones(other.dtype).to(other.dtype)
    with torch.autocast("cuda" if value.is_cuda else "cpu", enabled=False):
        return ops.spmm(src._pattern.with_values(value), other, reduce)

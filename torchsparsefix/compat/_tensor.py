"""torch_sparse's `SparseTensor`: making, reading, converting and saving one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._primitives import calls
from .._primitives.indexing import expand
from . import _arithmetic, _sampling, _structure
from ._base import Stored
from ._entries import Sizes, require_layout
from ._functions import stacked
from ._storage import SparseStorage

Triple = tuple[Tensor, Tensor, Tensor | None]


class SparseTensor(Stored):
    """A sparse matrix with torch_sparse's methods, whose entries are sorted by rows.

    Repeated entries stay apart until `coalesce`. The indices are always checked and copied.

    Args:
        row: The row of each entry.
        rowptr: The offset of each row's entries, in place of `row`.
        col: The column of each entry.
        value: A tensor of shape (entries, ...). Without it, the entries count as ones.
        sparse_sizes: The numbers of rows and columns. None stands for as many as are in use.
        is_sorted: Whether the rows are sorted already. The order within each row is then kept.
        trust_data: Ignored.

    Returns:
        The matrix. It holds `value` uncopied if the entries were in order.

    Raises:
        TypeError: If `col` is missing, or both `row` and `rowptr`.
        RuntimeError: If an index is out of bounds, or the arrays' lengths disagree.

    Example:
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
        self.storage = SparseStorage(row, rowptr, col, value, sparse_sizes, is_sorted=is_sorted)

    @staticmethod
    def _new(
        row: Tensor | None,
        rowptr: Tensor | None,
        col: Tensor,
        value: Tensor | None,
        sizes: Sizes,
        is_sorted: bool = True,
    ) -> SparseTensor:
        """Make a result, for the modules that this one imports."""
        return SparseTensor(row, rowptr, col, value, sizes, is_sorted)

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        sparse_sizes: Sizes = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> SparseTensor:
        """Make a matrix from rows and columns in one tensor of shape (2, entries)."""
        edge_index = stacked(edge_index)
        if edge_index.dim() != 2 or len(edge_index) != 2:
            raise RuntimeError(f"edge_index must be 2 x entries, not {tuple(edge_index.shape)}")
        return cls(edge_index[0], None, edge_index[1], edge_attr, sparse_sizes, is_sorted)

    @classmethod
    def from_dense(cls, mat: Tensor, has_value: bool = True) -> SparseTensor:
        """Store the positions at which a tensor of shape (rows, columns, ...) is not all zero."""
        if mat.dim() < 2:
            raise RuntimeError(f"argument 'mat' must be a matrix, not of shape {tuple(mat.shape)}")
        row, col = (mat if mat.dim() == 2 else (mat != 0).flatten(2).any(2)).nonzero().T
        return cls(row, None, col, mat[row, col] if has_value else None, (len(mat), mat.shape[1]))

    @classmethod
    def from_torch_sparse_coo_tensor(cls, mat: Tensor, has_value: bool = True) -> SparseTensor:
        """Convert a COO tensor, summing its duplicates."""
        mat, sizes = ops.coalesce(mat), (mat.shape[0], mat.shape[1])
        return cls.from_edge_index(mat.indices(), mat.values() if has_value else None, sizes)

    @classmethod
    def from_torch_sparse_csr_tensor(cls, mat: Tensor, has_value: bool = True) -> SparseTensor:
        """Convert a CSR tensor."""
        value, sizes = mat.values() if has_value else None, (mat.shape[0], mat.shape[1])
        return cls(None, mat.crow_indices(), mat.col_indices(), value, sizes)

    @classmethod
    def from_scipy(cls, mat: Any, has_value: bool = True) -> SparseTensor:
        """Copy one of SciPy's sparse matrices."""
        mat = mat.tocsr()
        rowptr, col, value = map(torch.tensor, (mat.indptr, mat.indices, mat.data))
        return cls(None, rowptr, col, value if has_value else None, mat.shape)

    @classmethod
    def eye(
        cls,
        M: int,
        N: int | None = None,
        has_value: bool = True,
        dtype: torch.dtype | None = None,
        device: Any = None,
        fill_cache: bool = False,
    ) -> SparseTensor:
        """Make the identity with `M` rows and `N` columns, by default as many."""
        N = M if N is None else N
        line = torch.arange(min(M, N), device=device)
        value = torch.ones(len(line), dtype=dtype, device=device) if has_value else None
        out = cls(line, None, line, value, (M, N))
        return out.fill_cache_() if fill_cache else out

    def coo(self) -> Triple:
        """Return copies of the rows and the columns, and the values."""
        rowptr, col, value = self.csr()
        return expand(rowptr, len(col)), col, value

    def csr(self) -> Triple:
        """Return copies of the row offsets and the columns, and the values."""
        pattern = self.storage._pattern
        return pattern.crow_indices(), pattern.col_indices(), self.storage.value()

    def csc(self) -> Triple:
        """Return the column offsets, the rows and the values, sorted by columns."""
        return self.t().csr()

    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the dense tensor, with repeated values summed. `dtype` is for missing values."""
        pattern, value = self.storage._pattern, self.storage.value()
        if value is None:
            return pattern.to_dense().to(dtype or torch.get_default_dtype())
        if value.dim() > 1:
            return calls.to_dense(self.storage._arrays(), value)
        return pattern.with_values(value).to_dense()

    def to_torch_sparse_coo_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """Convert to a COO tensor. `dtype` is that of the ones, if there are no values."""
        value = self._values_or_ones(dtype)
        return torch.sparse_coo_tensor(self.storage._index(), value, self.sizes())

    def to_torch_sparse_csr_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """Convert to a CSR tensor. `dtype` is that of the ones, if there are no values."""
        return torch.sparse_csr_tensor(*self.csr()[:2], self._values_or_ones(dtype), self.sizes())

    def to_torch_sparse_csc_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """Convert to a CSC tensor. `dtype` is that of the ones, if there are no values."""
        flipped = self.t()
        value = flipped._values_or_ones(dtype)
        return torch.sparse_csc_tensor(*flipped.csr()[:2], value, self.sizes())

    def to_scipy(self, layout: str | None = None, dtype: torch.dtype | None = None) -> Any:
        """Convert to SciPy's matrix of `layout`: "coo", which is the default, "csr" or "csc"."""
        import scipy.sparse

        require_layout(layout)
        if self.dim() > 2:
            raise RuntimeError(f"SciPy has no sparse matrix of shape {self.sizes()}")
        arrays = getattr(self.set_value(self._values_or_ones(dtype)), layout or "coo")()
        first, second, value = (x.detach().cpu().numpy() for x in arrays)
        if layout in (None, "coo"):
            return scipy.sparse.coo_matrix((value, (first, second)), self.sparse_sizes())
        build = getattr(scipy.sparse, f"{layout}_matrix")
        return build((value, second, first), self.sparse_sizes())

    def is_symmetric(self) -> bool:
        """Return True if the matrix stores the same entries and values as its transpose."""
        flipped = self.t()
        return self.is_quadratic() and flipped == flipped.t()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SparseTensor) or self.sizes() != other.sizes():
            return False
        pairs = zip(self.csr(), other.csr(), strict=True)
        return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)

    def __getstate__(self) -> dict[str, Any]:
        """Store the arrays themselves, so that a file names no class of ours but this one."""
        return vars(self) | {"storage": self.storage.__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Read what we store, or what torch_sparse does, which is its storage as an object."""
        storage = state.get("storage")
        if isinstance(storage, dict):
            storage = object.__new__(SparseStorage)
            storage.__setstate__(state["storage"])
        if not isinstance(storage, SparseStorage):
            raise RuntimeError("a stored SparseTensor lacks its storage")
        vars(self).update(state, storage=storage)

    def __repr__(self) -> str:
        dtype = f"dtype={self.dtype()}" if self.has_value() else "no values"
        return f"SparseTensor(size={tuple(self.sizes())}, nnz={self.nnz()}, {dtype})"

    t = _structure.t
    narrow = _structure.narrow
    __narrow_diag__ = _structure.narrow_diag
    select = _structure.select
    index_select = _structure.index_select
    index_select_nnz = _structure.index_select_nnz
    masked_select = _structure.masked_select
    masked_select_nnz = _structure.masked_select_nnz
    permute = _structure.permute
    __getitem__ = _structure.getitem
    remove_diag = _structure.remove_diag
    set_diag = _structure.set_diag
    fill_diag = _structure.fill_diag
    get_diag = _structure.get_diag
    reverse_cuthill_mckee = _structure.reverse_cuthill_mckee

    to_symmetric = _arithmetic.to_symmetric
    add = __add__ = __radd__ = _arithmetic.add
    add_ = _arithmetic.add_
    add_nnz = _arithmetic.add_nnz
    add_nnz_ = _arithmetic.add_nnz_
    mul = __mul__ = __rmul__ = _arithmetic.mul
    mul_ = _arithmetic.mul_
    mul_nnz = _arithmetic.mul_nnz
    mul_nnz_ = _arithmetic.mul_nnz_
    matmul = __matmul__ = _arithmetic.matmul
    spmm = _arithmetic.spmm
    spspmm = _arithmetic.spspmm
    sum = _arithmetic.sum_of
    mean = _arithmetic.mean_of
    min = _arithmetic.min_of
    max = _arithmetic.max_of

    sample = _sampling.sample
    sample_adj = _sampling.sample_adj
    random_walk = _sampling.random_walk
    saint_subgraph = _sampling.saint_subgraph
    partition = _sampling.partition


# Pickles name the class by its public path.
SparseTensor.__module__ = "torchsparsefix.compat"
torch.serialization.add_safe_globals([SparseTensor])

"""The same operations in other libraries, each in its own best format, built before the timing.

A peer has a method for each operation that it offers. The method returns the call to time.
"""

import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..harness import answers
from ..harness.matrices import Matrix
from ..harness.timing import Contender
from . import mkl
from .by_hand import KeptTranspose

Call = Callable[[], Any]


class Peer:
    name: str
    module: str
    distribution: str
    thread_pool = "torch"

    def __init__(self) -> None:
        self.library = self.load()
        self.version = importlib.metadata.version(self.distribution)

    def load(self) -> Any:
        return importlib.import_module(self.module)

    def set_threads(self, count: int) -> None:
        """Only a peer that keeps its own count of threads has anything to set."""

    def read(self, result: Any, like: Any) -> Any:
        """`result` in the form of `like`, the expected answer."""
        raise NotImplementedError


class SciPy(Peer):
    """It has one thread, and picks int32 indices for itself where they fit."""

    name, module, distribution = "SciPy", "scipy.sparse", "scipy"

    def _csr(self, a: Matrix) -> Any:
        arrays = a.values.numpy(), a.columns.numpy(), a.pointers.numpy()
        return self.library.csr_matrix(arrays, shape=a.shape)

    def read(self, result: Any, like: Any) -> Any:
        if not self.library.issparse(result):
            return torch.from_numpy(result)
        pointers, columns, values = map(
            torch.from_numpy, (result.indptr, result.indices, result.data)
        )
        return answers.compressed(pointers, columns, values, result.shape[1])

    def product(self, a: Matrix, x: Tensor, transpose: bool = False) -> Call:
        left, right = self._csr(a).T if transpose else self._csr(a), x.numpy()
        return lambda: left @ right

    def add(self, a: Matrix, b: Matrix) -> Call:
        left, right = self._csr(a), self._csr(b)
        return lambda: left + right

    def mul(self, a: Matrix, b: Matrix) -> Call:
        left, right = self._csr(a), self._csr(b)
        return lambda: left.multiply(right)

    def sparse_product(self, a: Matrix, b: Matrix) -> Call:
        left, right = self._csr(a), self._csr(b)
        return lambda: left @ right

    def coalesce(self, indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Call:
        return self.library.coo_matrix((values.numpy(), tuple(indices.numpy())), shape=shape).tocsr

    def to_dense(self, a: Matrix) -> Call:
        return self._csr(a).toarray

    def select_rows(self, a: Matrix, rows: Tensor) -> Call:
        matrix = self._csr(a)
        chosen = rows.numpy().astype(matrix.indices.dtype)
        return lambda: matrix[chosen]

    def sum(self, a: Matrix, dim: int) -> Call:
        return partial(self.library.csr_array(self._csr(a)).sum, dim)

    def iterated(self, a: Matrix, program: Callable[..., Any], arrays: Sequence[Tensor]) -> Call:
        return partial(program, self._csr(a), *(array.numpy() for array in arrays))


class GraphBLAS(Peer):
    name, module, distribution = "GraphBLAS", "graphblas", "python-graphblas"
    thread_pool = "GraphBLAS"

    def set_threads(self, count: int) -> None:
        self.library.ss.config["nthreads"] = count

    def _sparse(self, a: Matrix) -> Any:
        arrays = a.pointers.numpy(), a.columns.numpy(), a.values.numpy()
        return self.library.Matrix.from_csr(*arrays, ncols=a.shape[1]).wait()

    def _dense(self, x: Tensor) -> Any:
        return (self.library.Matrix if x.dim() == 2 else self.library.Vector).from_dense(x.numpy())

    def _times(self, left: Any, right: Any) -> Any:
        """Adding to a full matrix of zeros is its fastest product of numbers by far."""
        gb = self.library
        if right.dtype == gb.dtypes.BOOL:
            return gb.semiring.lor_land(left @ right).new()
        out = type(right).from_scalar(0, left.nrows, *right.shape[1:], dtype=right.dtype)
        out(gb.binary.plus) << gb.semiring.plus_times(left @ right)
        return out

    def read(self, result: Any, like: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(self.read, result, like))
        if isinstance(like, Tensor):
            is_array = not hasattr(result, "to_dense")
            return torch.from_numpy(
                result if is_array else result.to_dense(result.dtype.np_type.type())
            )
        pointers, columns, values = result.to_csr()
        pointers, columns = (torch.from_numpy(a.astype("int64")) for a in (pointers, columns))
        return answers.compressed(pointers, columns, torch.from_numpy(values), result.ncols)

    def product(self, a: Matrix, x: Tensor, transpose: bool = False) -> Call:
        left, right = self._sparse(a).T if transpose else self._sparse(a), self._dense(x)
        return lambda: self._times(left, right)

    def gradients(self, a: Matrix, x: Tensor, upstream: Tensor) -> Call:
        left, right, above = self._sparse(a), self._dense(x), self._dense(upstream)
        return lambda: (
            self._times(left, right),
            above.mxm(right.T).new(mask=left.S),
            self._times(left.T, above),
        )

    def add(self, a: Matrix, b: Matrix) -> Call:
        left, right = self._sparse(a), self._sparse(b)
        return lambda: left.ewise_add(right, self.library.binary.plus).new()

    def mul(self, a: Matrix, b: Matrix) -> Call:
        left, right = self._sparse(a), self._sparse(b)
        return lambda: left.ewise_mult(right, self.library.binary.times).new()

    def sparse_product(self, a: Matrix, b: Matrix) -> Call:
        left, right = self._sparse(a), self._sparse(b)
        return lambda: left.mxm(right).new()

    def coalesce(self, indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Call:
        gb, (rows, columns), data = self.library, indices.numpy().astype("uint64"), values.numpy()
        options = {"nrows": shape[0], "ncols": shape[1], "dup_op": gb.binary.plus}
        return lambda: gb.Matrix.from_coo(rows, columns, data, **options)

    def to_dense(self, a: Matrix) -> Call:
        matrix, zero = self._sparse(a), a.values.numpy().dtype.type()
        return lambda: matrix.to_dense(zero)


class TorchSparse(Peer):
    name = module = distribution = "torch_sparse"

    def _sparse(self, a: Matrix, values: Tensor | None = None) -> Any:
        matrix = self.library.SparseTensor(
            row=a.rows,
            col=a.columns,
            value=a.values if values is None else values,
            sparse_sizes=a.shape,
            is_sorted=True,
        )
        return matrix.fill_cache_()

    def read(self, result: Any, like: Any) -> Any:
        return answers.of_torch(result)

    def product(self, a: Matrix, x: Tensor, transpose: bool = False) -> Call:
        left, right = self._sparse(a), x.view(len(x), -1)
        shape = -1, *x.shape[1:]
        return lambda: ((left.t() if transpose else left) @ right).view(shape)

    def gradients(self, a: Matrix, x: Tensor, upstream: Tensor) -> Call:
        values, right = a.values.clone().requires_grad_(), x.detach().requires_grad_()
        left, indices = self._sparse(a, values), torch.stack([a.rows, a.columns])

        def call() -> tuple[Tensor, ...]:
            out = left @ right
            to_values, to_right = torch.autograd.grad(out, (values, right), upstream)
            return out, torch.sparse_coo_tensor(indices, to_values, a.shape), to_right

        return call

    def coalesce(self, indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Call:
        def call() -> Tensor:
            merged, sums = self.library.coalesce(indices, values, *shape)
            return torch.sparse_coo_tensor(merged, sums, shape)

        return call


class Mkl(Peer):
    """Its handles are inspected and optimised, so it meets prepared matrices only."""

    name, distribution = "MKL, optimised", "mkl"

    def load(self) -> Any:
        return mkl.load()

    def set_threads(self, count: int) -> None:
        self.library.MKL_Set_Num_Threads(count)

    def read(self, result: Any, like: Any) -> Any:
        return answers.of_torch(result)

    def iterated(self, a: Matrix, program: Callable[..., Any], arrays: Sequence[Tensor]) -> Call:
        return partial(program, mkl.Handle(self.library, a.csr(), [1]), *arrays)

    def trained(self, a: Matrix, step: Callable[[Any], Any], widths: Sequence[int]) -> Call:
        handles = (mkl.Handle(self.library, m.csr(), widths) for m in (a, a.transposed()))
        return partial(step, KeptTranspose(*handles))

    def pruned(self, build: Callable[[Callable[[Tensor], Any]], Call], tokens: int) -> Call:
        return build(lambda csr: mkl.Handle(self.library, csr, [tokens]))

    def first_product(self, a: Matrix, x: Tensor, width: int) -> Call:
        csr = a.csr()
        return lambda: mkl.Handle(self.library, csr, [width]) @ x


class Peers:
    def __init__(self, members: Iterable[Peer] = ()) -> None:
        self.members = list(members)

    @staticmethod
    def installed() -> "Peers":
        members = []
        for kind in (SciPy, GraphBLAS, TorchSparse, Mkl):
            try:
                members.append(kind())
            except (ImportError, OSError) as error:  # absent, or built for another PyTorch
                print(f"Running without {kind.name}: {error}", file=sys.stderr)
        return Peers(members)

    def enter(self, operation: str, expected: Any, *operands: Any) -> list[Contender]:
        """A contender from each peer that offers the operation."""

        def contender(peer: Peer) -> Contender:
            call = getattr(peer, operation)(*operands)
            return Contender(
                peer.name, call, lambda r: peer.read(r, expected), thread_pool=peer.thread_pool
            )

        return [contender(peer) for peer in self.members if hasattr(peer, operation)]

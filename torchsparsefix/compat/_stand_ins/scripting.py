"""What TorchScript compiles in the place of the stand-ins, which it cannot follow.

A scripted layer of PyTorch Geometric compiles its branches for a `SparseTensor` even when it only
ever gets an edge index. So those names need twins with the right types, which raise if they run.
The three functions of torch_scatter that such a layer does run have twins that work.
"""

# ruff: noqa: UP045 (TorchScript cannot read `|` inside brackets)

import contextlib
import warnings
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, Optional

import torch
from torch import Tensor

from ..._torch.scripting import compile_as
from .._entries import left_out
from .._tensor import SparseTensor


def _refuse() -> Tensor:
    raise NotImplementedError(
        "TorchScript is left out of torchsparsefix's torch_sparse and torch_scatter"
    )


class _Storage:
    def __init__(self) -> None:
        pass

    def value(self) -> Optional[Tensor]:
        return _refuse()

    def rowcount(self) -> Tensor:
        return _refuse()


class LeftOutOfTorchScript:
    """Stands for `SparseTensor`. Its name shows in the error for a method that it lacks."""

    def __init__(
        self,
        row: Optional[Tensor] = None,
        rowptr: Optional[Tensor] = None,
        col: Optional[Tensor] = None,
        value: Optional[Tensor] = None,
        sparse_sizes: Optional[tuple[Optional[int], Optional[int]]] = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        _refuse()

    @property
    def storage(self) -> _Storage:
        return _Storage()

    def size(self, dim: int) -> int:
        return int(_refuse())

    def nnz(self) -> int:
        return int(_refuse())

    def is_cuda(self) -> bool:
        return bool(_refuse())

    def has_value(self) -> bool:
        return bool(_refuse())

    def requires_grad(self) -> bool:
        return bool(_refuse())

    def set_value(
        self, value: Optional[Tensor], layout: Optional[str] = None
    ) -> "LeftOutOfTorchScript":
        _refuse()
        return self

    def fill_value(
        self, fill_value: float, dtype: Optional[torch.dtype] = None
    ) -> "LeftOutOfTorchScript":
        _refuse()
        return self

    def coo(self) -> tuple[Tensor, Tensor, Optional[Tensor]]:
        return _refuse(), _refuse(), None

    def csr(self) -> tuple[Tensor, Tensor, Optional[Tensor]]:
        return _refuse(), _refuse(), None

    def to_torch_sparse_csr_tensor(self, dtype: Optional[torch.dtype] = None) -> Tensor:
        return _refuse()


def _matmul(src: LeftOutOfTorchScript, other: Tensor, reduce: str = "sum") -> Tensor:
    return _refuse()


def _sum(src: LeftOutOfTorchScript, dim: Optional[int] = None) -> Tensor:
    return _refuse()


def _mul(src: LeftOutOfTorchScript, other: Tensor) -> LeftOutOfTorchScript:
    _refuse()
    return src


def _set_diag(
    src: LeftOutOfTorchScript, values: Optional[Tensor] = None, k: int = 0
) -> LeftOutOfTorchScript:
    _refuse()
    return src


def _fill_diag(src: LeftOutOfTorchScript, fill_value: float, k: int = 0) -> LeftOutOfTorchScript:
    _refuse()
    return src


def _masked_select_nnz(
    src: LeftOutOfTorchScript, mask: Tensor, layout: Optional[str] = None
) -> LeftOutOfTorchScript:
    _refuse()
    return src


def _expanded(index: Tensor, src: Tensor, dim: int) -> Tensor:
    shape = [1] * src.dim()
    shape[dim] = -1
    return index.view(shape).expand_as(src)


def _scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce as PyTorch Geometric does without torch_scatter, by a vector of indices."""
    if out is not None or index.dim() != 1:
        return _refuse()
    shape = list(src.shape)
    if dim_size is None:
        dim_size = int(index.max()) + 1 if index.numel() > 0 else 0
    shape[dim] = dim_size
    names = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}
    start = src.new_ones(shape) if reduce == "mul" else src.new_zeros(shape)
    index = _expanded(index, src, dim)
    return start.scatter_reduce(dim, index, src, names.get(reduce, reduce), include_self=False)


def _scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
) -> tuple[Tensor, Tensor]:
    best = _scatter(src, index, dim, out, dim_size, "max")
    length, index = src.size(dim), _expanded(index, src, dim)
    places = _expanded(torch.arange(length, device=src.device), src, dim)
    places = places.masked_fill(src < best.gather(dim, index), length)
    return best, places.new_full(best.shape, length).scatter_reduce(dim, index, places, "amin")


def _segment_csr(
    src: Tensor, indptr: Tensor, out: Optional[Tensor] = None, reduce: str = "sum"
) -> Tensor:
    if indptr.numel() != indptr.size(-1):
        return _refuse()
    dim, offsets = indptr.dim() - 1, indptr.flatten()
    index = torch.repeat_interleave(offsets.diff())
    src = src.narrow(dim, int(offsets[0]), index.numel())
    found = _scatter(src, index, dim, out, offsets.numel() - 1, reduce)
    return found.masked_fill(found.isinf(), 0) if reduce in ["min", "max"] else found


_TWINS: dict[str, Callable[..., Any]] = {
    "torch_sparse.matmul": _matmul,
    "torch_sparse.sum": _sum,
    "torch_sparse.mul": _mul,
    "torch_sparse.set_diag": _set_diag,
    "torch_sparse.fill_diag": _fill_diag,
    "torch_sparse.masked_select_nnz": _masked_select_nnz,
    "torch_scatter.scatter": _scatter,
    "torch_scatter.scatter_max": _scatter_max,
    "torch_scatter.segment_csr": _segment_csr,
}


def register(members: Iterable[tuple[str, Any]]) -> None:
    """Give TorchScript the twins of these names, and an error for the functions that have none."""
    for name, member in members:
        if isinstance(member, FunctionType):
            twin = _TWINS.get(name)
            vars(member)["__prepare_scriptable__"] = lambda twin=twin: (
                twin or left_out("TorchScript")
            )
    # Where TorchScript cannot run, as without source files, no script will ask for the twins.
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")  # that TorchScript is deprecated
        torch.jit.script(_matmul)  # and with it the class of its argument
        compile_as(SparseTensor, LeftOutOfTorchScript)

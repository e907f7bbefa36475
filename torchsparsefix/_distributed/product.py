"""A row shard times a row-sharded dense matrix.

The ranks first agree that their operands fit, so that a fault on one raises on all. Each then
fetches the dense rows that its entries name, and multiplies with its columns renumbered to match.
Nothing is kept between calls, so a shard may change freely.
"""

import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._dispatch.direct import direct, require_tensors
from .._dispatch.promotion import Array, always, shared
from .._dispatch.record import Operator
from .._layouts.convert import convert
from .._layouts.parts import CSR, DTYPES, Format, Parts
from .._operators.products.matmul import matmul
from .._primitives import calls
from .._primitives.pattern import Pattern
from .._torch.state import is_tracked
from .collectives import Group, gather_integers, gather_messages, swap_counts, swap_rows

_DTYPES = sorted(DTYPES, key=str)

# Marking columns beats sorting them until there are this many columns for each entry.
_COLUMNS_PER_ENTRY = 8


class _Header(NamedTuple):
    """What each rank tells the others. All but the first two fields must agree."""

    failed: int = 1
    dense_rows: int = 0
    columns: int = 0
    width: int = 0  # -1 for a vector
    dtype: int = 0
    is_cpu: int = 0
    needs_gradient: int = 0

    def terms(self) -> dict[str, object]:
        return {
            "the number of columns of 'a'": self.columns,
            "the shape of a row of 'x'": () if self.width < 0 else (self.width,),
            "the dtype": _DTYPES[self.dtype],
            "whether the operands are on the CPU": bool(self.is_cpu),
            "whether 'x' needs a gradient": bool(self.needs_gradient),
        }


class _Operands:
    """A rank's checked operands, kept as they are on their way out of the gate."""

    def __init__(self, a: Array, x: Array) -> None:
        self.a = as_csr(a)
        if isinstance(x, Parts) or x.dim() not in (1, 2):
            raise RuntimeError(
                "argument 'x' must be a dense matrix or vector, "
                f"not {x.layout} of shape {tuple(x.shape)}"
            )
        shared(a, x)
        self.x = x


def as_csr(a: Array) -> Parts:
    """The operand `a` as a valid CSR matrix."""
    if not isinstance(a, Parts) or a.dim() != 2:
        raise RuntimeError(
            f"argument 'a' must be a sparse matrix, not {a.layout} of shape {tuple(a.shape)}"
        )
    return convert(a, Format(CSR, index_dtype=a.pattern.indices.dtype)).validated()


_load = direct(Operator("spmm", _Operands, autocast=always, sorts=True), ("a", "x"))


def _local_operands(a: Tensor, x: Tensor) -> tuple[Parts, Tensor]:
    require_tensors(a=a, x=x)
    operands = _load(a, x)
    return operands.a, operands.x


def _agreed_operands(a: Tensor, x: Tensor, group: Group) -> tuple[Parts, Tensor, list[int]]:
    """Also where each rank's dense rows begin, and their total. Raises on all ranks or on none."""
    mine, fault = _Header(), None
    try:
        parts, x = _local_operands(a, x)
        width = x.shape[1] if x.dim() == 2 else -1
        dtype = _DTYPES.index(x.dtype)
        mine = _Header(0, x.shape[0], a.shape[1], width, dtype, x.is_cpu, is_tracked(x))
    except Exception as error:
        fault = error
    headers = [_Header(*fields) for fields in gather_integers(mine, group)]
    if any(header.failed for header in headers):
        messages = gather_messages(str(fault), group)
        faults = (f"rank {r}: {text}" for r, text in enumerate(messages) if headers[r].failed)
        raise RuntimeError("; ".join(faults)) from fault
    first = headers[0].terms()
    for rank, header in enumerate(headers):
        for term, value in header.terms().items():
            if value != first[term]:
                raise RuntimeError(
                    f"the ranks disagree on {term}: {first[term]} on rank 0, {value} on rank {rank}"
                )
    counts = [header.dense_rows for header in headers]
    if sum(counts) != mine.columns:
        raise RuntimeError(
            f"'a' has {mine.columns} columns, but the ranks hold {counts} rows of 'x', "
            f"{sum(counts)} in all"
        )
    return parts, x, [0, *itertools.accumulate(counts)]


def _without_empty_columns(parts: Parts) -> tuple[Parts, Tensor]:
    """Also the columns that remain, in order."""
    columns, (rows, total) = parts.pattern.indices, parts.shape
    if total > _COLUMNS_PER_ENTRY * columns.shape[0]:
        used, renumbered = columns.unique(return_inverse=True)
    else:
        is_used = columns.new_zeros(total, dtype=torch.bool).index_fill_(0, columns.long(), True)
        used, renumbered = is_used.nonzero()[:, 0], is_used.cumsum(0).sub_(1)[columns]
    shape = (rows, used.shape[0])
    pattern = Pattern(
        parts.pattern.pointers, renumbered.to(columns.dtype), shape, parts.pattern.facts
    )
    return Parts(CSR, shape, pattern, parts.values), used.long()


def sharded_product(a: Tensor, x: Tensor, group: Group) -> Tensor:
    rank = dist.get_rank(group)
    if rank < 0:
        raise RuntimeError("this process is not a member of the group")
    parts, x, starts = _agreed_operands(a, x, group)
    parts, needed = _without_empty_columns(parts)
    take = torch.searchsorted(needed, needed.new_tensor(starts)).diff().tolist()
    send = swap_counts(take, group)
    asked_for = swap_rows(needed, take, send, group) - starts[rank]
    fetched = swap_rows(calls.gather(x, asked_for), send, take, group)
    return matmul(parts, fetched)  # type: ignore[return-value]


def whole_product(a: Tensor, x: Tensor) -> Tensor:
    """The product in a process that holds everything."""
    parts, x = _local_operands(a, x)
    if x.shape[0] != parts.shape[1]:
        raise RuntimeError(f"'a' has {parts.shape[1]} columns, but 'x' has {x.shape[0]} rows")
    return matmul(parts, x)  # type: ignore[return-value]

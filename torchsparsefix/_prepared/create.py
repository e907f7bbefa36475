"""`prepare`: from a sparse matrix of any layout to a prepared one."""

import sys
from typing import Any

import torch
from torch import Tensor

from .._autograd.tensors import link
from .._dispatch.direct import require_tensors
from .._layouts.convert import convert
from .._layouts.diagnose import raise_if_invalid
from .._layouts.parts import BSR, CSC, CSR, Format, Parts, is_sparse
from .._layouts.tensors import take_apart
from .._primitives import calls
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import packed_copy
from .._torch.arrays import new_compressed, new_coo
from .._torch.state import hide_from_compiler, is_tracked
from .matrix import Prepared, prepared


@hide_from_compiler
def prepare(a: Tensor | Any) -> Prepared:
    """Check and coalesce a 2-D sparse matrix once, into a tensor that owns its pattern.

    Later calls skip the checks, the conversion and the transposition, and work under
    `torch.compile` and `torch.func`.

    Args:
        a: A sparse tensor of any layout, or a SciPy sparse matrix or array of any format.

    Returns:
        A `Prepared` matrix: BSR if `a` has blocks, and otherwise CSR. Like a clone, it shares no
        memory with `a`, and its gradient leads back to `a`. If `a` is prepared, it is `a` itself.

    Raises:
        TypeError: If `a` is neither a tensor nor one of SciPy's sparse types.
        RuntimeError: If `a` is dense, is not 2-D, or has a bad index.

    Example:
        >>> p = torchsparsefix.prepare(torch.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse())
        >>> p @ torch.tensor([1.0, 10.0])
        tensor([20.,  3.])
    """
    if (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(a):
        a = _from_scipy(a)
    require_tensors(a=a)
    if isinstance(a, Prepared):
        return a
    if not is_sparse(a) or a.dim() != 2:
        raise RuntimeError(
            f"prepare: argument 'a' must be a 2-D sparse matrix, not {a.layout} of shape "
            f"{tuple(a.shape)}"
        )
    try:
        parts = take_apart(a, True)
        calls.inspect(parts.pattern)
    except (RuntimeError, IndexError):
        raise_if_invalid("prepare", [("a", a)])
        raise
    return prepared(
        owned(link(a, parts) if is_tracked(a) else parts.with_values(parts.values.detach()))
    )


def _from_scipy(a: Any) -> Tensor:
    """Copy SciPy's arrays into an unchecked tensor. SciPy's conversions would trust the indices."""

    def copied(array: Any) -> Tensor:  # it may be read-only, reversed or of the other byte order
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))

    if len(a.shape) != 2:
        raise RuntimeError(f"prepare: argument 'a' must be a 2-D sparse matrix, not {a.shape}")
    layout = {"csr": CSR, "csc": CSC, "bsr": BSR}.get(a.format)
    if layout is None:
        a = a.tocoo()
        indices = torch.stack([copied(a.row).long(), copied(a.col).long()])
        return new_coo(indices, copied(a.data), a.shape, False)
    used = slice(a.indptr[-1])  # the arrays may have room to spare
    pointers, indices, values = map(copied, (a.indptr, a.indices[used], a.data[used]))
    return new_compressed(pointers, indices, values, a.shape, layout)


def owned(parts: Parts) -> Parts:
    """Copy a checked matrix into canonical CSR or BSR on an owned pattern."""
    target = Format(BSR if parts.block else CSR, parts.block, 0, parts.pattern.indices.dtype)
    parts = convert(parts, target).canonical()
    return parts.with_entries(OwnedPattern.copy_of(parts.pattern), packed_copy(parts.values))


# Saved files name this function, so its name is part of their format.
prepare.__module__ = "torchsparsefix"
torch.serialization.add_safe_globals([prepare])

"""`prepare`: from a sparse matrix of any layout to a prepared one."""

import torch
from torch import Tensor

from .._autograd.tensors import link
from .._dispatch.direct import require_tensors
from .._layouts.convert import convert
from .._layouts.diagnose import raise_if_invalid
from .._layouts.parts import BSR, CSR, Format, Parts, is_sparse
from .._layouts.tensors import take_apart
from .._primitives import calls
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import packed_copy
from .._torch.state import hide_from_compiler, is_tracked
from .matrix import Prepared, prepared


@hide_from_compiler
def prepare(a: Tensor) -> Prepared:
    """Checks and coalesces a 2-D sparse matrix once, into a tensor that owns its pattern.

    Later calls skip the checks, the conversion and the transposition, and work under
    `torch.compile` and `torch.func`. Like a clone, the result shares no memory with `a`, and its
    gradient leads back to `a`. A prepared matrix is returned as it is.

    >>> p = torchsparsefix.prepare(torch.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse())
    >>> p @ torch.tensor([1.0, 10.0])
    tensor([20.,  3.])
    >>> p.with_values(torch.tensor([5, 7])).t().to_dense()
    tensor([[0, 7],
            [5, 0]])
    """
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


def owned(parts: Parts) -> Parts:
    """A checked matrix as canonical CSR or BSR, in new values and on an owned pattern."""
    target = Format(BSR if parts.block else CSR, parts.block, 0, parts.pattern.indices.dtype)
    parts = convert(parts, target).canonical()
    return parts.with_entries(OwnedPattern.copy_of(parts.pattern), packed_copy(parts.values))


# Saved files name this function, so its name is part of their format.
prepare.__module__ = "torchsparsefix"
torch.serialization.add_safe_globals([prepare])

"""Writes into a prepared matrix. Each one reaches every alias of the matrix, or raises."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import views
from .._dispatch.arguments import Arguments, Options
from .._layouts.elements import transposed
from .._layouts.parts import Parts, is_sparse
from .._layouts.tensors import take_apart
from .._torch.memory import has_other_users
from .._torch.state import is_symbolic, is_tracked
from .._torch.tracing import has_data, unobserved
from .create import prepare
from .matrix import Prepared, by_rows, is_aligned, moved, outline, unprepared

# Calls that overwrite the stored entries, as stock's `fill_` and `normal_` do for CSR.
FILLS = "zero_ fill_ normal_ uniform_ bernoulli_ random_ exponential_ log_normal_ cauchy_"


def _pieces(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _holder(x: Any) -> Any:
    """Return the ordinary tensor that has the values of `x`."""
    return x._entries if isinstance(x, Prepared) else x


def joined(result: Prepared, args: Arguments, options: Options) -> Prepared:
    """Make a result that is on the same values as its operand an alias of that operand."""
    source = args[0] if args else options.get("input")
    if type(source) is Prepared and result._pattern is source._pattern:
        new, old = result._entries, source._entries
        is_real = has_data(new) and has_data(old) and not is_symbolic()
        if is_real and new.untyped_storage() is old.untyped_storage():
            if new.dtype is old.dtype and new.is_conj() == old.is_conj():
                result._contents = contents = source._contents
                if contents.values[result._is_flipped] is None:
                    contents.values[result._is_flipped] = new
            else:
                result._contents.is_borrowed = True
    return result


def shares_values(result: Any, sparse: Tensor) -> bool:
    """Return True if a sparse tensor in a call's `result` is a view of the tensor `sparse`."""
    memory = take_apart(sparse.detach()).values.untyped_storage()
    found = (x for x in _pieces(result) if is_sparse(x) and type(x) is Tensor)
    return any(take_apart(x.detach()).values.untyped_storage() is memory for x in found)


def protect(result: Any, source: Tensor) -> None:
    """Refuse later writes to a `result` that dense PyTorch would have made a view of `source`."""
    views.remember([*map(_holder, _pieces(result))], _holder(source))


def require_writable(name: str, p: Prepared, *operands: Any) -> None:
    """Raise if `p` is a slice of another matrix, or if autograd would have to record the write."""
    views.require_writable(p._entries)
    if any(isinstance(x, Tensor) and is_tracked(x) for x in (p, *operands)):
        raise RuntimeError(
            f"autograd cannot record {name} into a prepared matrix; use the out-of-place call"
        )


def store(name: str, p: Prepared, result: Any) -> Prepared:
    """Write the result of the in-place call `name` into `p`, if it is on the pattern of `p`."""
    parts = outline(p)
    if not (isinstance(result, Prepared) and is_aligned(parts, outline(result))):
        raise RuntimeError(
            f"{name} could change the pattern of a prepared matrix, which is fixed; "
            "write to its values(), or use the out-of-place call"
        )
    if not torch.can_cast(result.dtype, parts.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to {parts.dtype}")
    parts.values.copy_(result._entries)
    return p


def fill(func: Any, args: Arguments, options: Options) -> Any:
    """Overwrite the stored entries by one of `FILLS`."""
    p, *others = args
    given = (*others, *options.values())
    if not isinstance(p, Prepared) or any(isinstance(x, Tensor) and x.dim() for x in given):
        raise NotImplementedError(f"{func.__name__} takes no matrix beside a prepared one")
    require_writable(func.__name__, p, *given)
    func(p._entries, *others, **options)
    return p


def copy(func: Any, args: Arguments, options: Options) -> Any:
    """Serve `copy_`, which loads a buffer. A prepared destination takes the source's pattern."""
    p, source = args[:2]
    if not isinstance(p, Prepared):
        return p.copy_(unprepared(source) if is_sparse(p) else source.to_dense())
    require_writable("copy_", p, source)
    if source.shape != p.shape:
        raise RuntimeError(f"cannot copy shape {tuple(source.shape)} into {tuple(p.shape)}")
    old, new = outline(p), outline(prepare(source))
    if not is_aligned(old, new):
        new = transposed(by_rows(transposed(new))) if p._is_flipped else by_rows(new)
        new = moved(new, old.device)
        if old.format != new.format or not old.pattern.has_arrays_of(new.pattern):
            _change_pattern(p, new)
            return p
    old.values.copy_(new.values)
    return p


def _change_pattern(p: Prepared, new: Parts) -> None:
    """Give `p` and its aliases another pattern, in the same values if they have its size."""
    contents, old = p._contents, p._entries
    if contents.is_borrowed and has_other_users(old):
        raise RuntimeError(
            "copy_ would change the pattern of a prepared matrix whose values are another "
            "tensor's; clone() it first, or for a SparseLinear use rewire or load_state_dict"
        )
    with unobserved():
        values = new.values.to(old.device, old.dtype, copy=True)
    if values.shape == old.shape and old.is_contiguous():
        values = old.copy_(values)
    contents.replace(new.pattern, values, p._is_flipped)  # type: ignore[arg-type]

"""Refuses writes to the results that dense PyTorch would make views.

A slice of a sparse tensor has arrays of its own, so a write to it could not reach the tensor that
it was cut from. Its values are remembered here, and while that tensor lives, every write to them is
refused. A dense result, such as a diagonal, is protected only from calls with a sparse operand.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._layouts.parts import COO, SPARSE
from .._stock.formulas import running_node
from .._torch.arrays import base_of, coo_values
from .._torch.state import dispatches_in_python, is_symbolic


class _Origin(NamedTuple):
    storage: "weakref.ref[UntypedStorage]"  # of the values that a write should have reached
    # A slice that is taken in a backward pass counts only until its node returns it as a gradient.
    node: int | None


COPIES: "weakref.WeakKeyDictionary[UntypedStorage, _Origin]" = weakref.WeakKeyDictionary()


def _storage(tensor: Any) -> UntypedStorage | None:
    """Return the memory of a tensor's values, or None if it has none that we can see."""
    if not isinstance(tensor, Tensor) or dispatches_in_python(tensor) or is_symbolic():
        return None
    layout = tensor.layout
    if layout is COO:
        return coo_values(tensor).untyped_storage()  # type: ignore[no-any-return]
    if layout in SPARSE:
        return (tensor.detach() if tensor.requires_grad else tensor).values().untyped_storage()
    return tensor.untyped_storage() if layout is torch.strided else None


def _origin(storage: UntypedStorage | None) -> _Origin | None:
    origin = None if storage is None else COPIES.get(storage)
    return origin if origin and origin.node in (None, running_node()) else None


def is_copy(tensor: Any) -> bool:
    """Return True if `tensor` is a slice whose source could tell that a write did not arrive."""
    origin = _origin(_storage(tensor)) if COPIES else None
    return origin is not None and (origin.storage() is not None or base_of(tensor) is not None)


def remember(result: Any, source: Tensor) -> None:
    """Mark `result`, a tensor or several, as cut from `source`, unless they share their values."""
    if (first := _storage(source)) is None:
        return
    earlier = _origin(first)
    root = earlier.storage if earlier and earlier.storage() is not None else weakref.ref(first)
    origin = _Origin(root, running_node())
    for tensor in result if isinstance(result, (list, tuple)) else (result,):
        if (storage := _storage(tensor)) is not None and storage is not first:
            COPIES[storage] = origin


def require_writable(tensor: Any) -> None:
    if is_copy(tensor):
        raise RuntimeError(
            "the destination is a slice or a reshaped form of a sparse tensor, and a write to it "
            "would not reach that tensor; clone() it first, or use the call that is not in place"
        )

"""Calls that stock serves in part, and results that dense PyTorch would make views.

A slice of a sparse tensor has arrays of its own, so a write to it could not reach the tensor that
it was cut from. Its values are remembered here, and every write to a tensor on them is refused.
A dense one, such as a diagonal, is protected only from the calls that have a sparse operand.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import COO, SPARSE
from .._torch.arrays import coo_values
from .._torch.state import dispatches_in_python, is_symbolic, running_node, without_autograd
from .gate import DEVICE_ERRORS, Gate
from .record import Function

# enter(stock, arguments, options), as `Gate.enter`.
Enter = Callable[[Function, Sequence[Any], dict[str, Any]], Any]

# The values of slices. One that a derivative formula takes is a slice only until that formula
# returns it as a gradient, so each has the number of the autograd node that made it, if any.
COPIES: "weakref.WeakKeyDictionary[torch.UntypedStorage, int | None]" = weakref.WeakKeyDictionary()


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    if tensor.layout is COO:
        tensor = coo_values(tensor)
    elif tensor.layout in SPARSE:
        tensor = (tensor.detach() if tensor.requires_grad else tensor).values()
    return tensor.untyped_storage()


def _has_values(tensor: Any) -> bool:
    is_plain = isinstance(tensor, Tensor) and not (dispatches_in_python(tensor) or is_symbolic())
    return is_plain and (tensor.layout in SPARSE or tensor.layout is torch.strided)


def _is_copy(tensor: Any) -> bool:
    if not (COPIES and _has_values(tensor)):
        return False
    node = COPIES.get(_storage(tensor), -1)
    return node is None or (node >= 0 and node == running_node())


def remember(result: Any, source: Tensor) -> None:
    for tensor in result if isinstance(result, list | tuple) else (result,):
        if _has_values(tensor) and _has_values(source) and _storage(tensor) is not _storage(source):
            COPIES[_storage(tensor)] = running_node()


def require_writable(tensor: Any) -> None:
    if _is_copy(tensor):
        raise RuntimeError(
            "the destination is a slice or a reshaped form of a sparse tensor, and a write to it "
            "would not reach that tensor; clone() it first, or use the call that is not in place"
        )


def sharing_with_stock(gate: Gate) -> Enter:
    """`enter`, after the record's `stock_first`, and with its `view` results remembered."""
    stock_first, view, enter = gate.operator.stock_first, gate.operator.view, gate.enter

    def serve(stock: Function, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if (stock_first and stock_first(*args, **options)) or gate.stock_serves(args, options):
            try:
                result = stock(*args, **options)
            except DEVICE_ERRORS:
                raise
            except RuntimeError:  # what stock lacks, it refuses before any write
                pass
            else:
                if view and _is_copy(args[0]) and view(*args, **options):
                    remember(result, args[0])
                return result
        result = enter(stock, args, options)
        if view and view(*args, **options):
            remember(result, args[0])
        return result

    return serve


def outside_inference_mode(enter: Enter) -> Enter:
    """`enter`, for a view. PyTorch cannot tie an inference tensor to a base that is none."""

    def serve(stock: Function, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if not torch.is_inference_mode_enabled() or args[0].is_inference():
            return enter(stock, args, options)
        with torch.inference_mode(False), torch.no_grad(), without_autograd():
            return enter(stock, args, options)

    return serve

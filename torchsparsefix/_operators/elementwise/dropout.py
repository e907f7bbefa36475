"""Dropout, which draws once for each stored element.

On a GPU, PyTorch calls `native_dropout`. On the CPU it multiplies by
``empty_like(a).bernoulli_(1 - p)``, under a dispatch key that dense tensors share, so only those
two steps can be overridden. Its `empty_like` has no options, where Python's always has some. The
result of such a call is remembered, and `bernoulli_` draws on the pattern of `a` for it alone.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._dispatch.destinations import Destination
from ..._dispatch.overrides import OTHERS, Override
from ..._dispatch.promotion import Array
from ..._dispatch.record import SPARSE_KEYS, Function, operator
from ..._layouts.parts import COO, Parts
from ..._layouts.tensors import compressed_arrays, take_apart
from ..._primitives import calls
from ..._stock import formulas
from ..._torch.arrays import coo_values
from ..._torch.library import Stock
from ..._torch.state import hide_from_compiler
from .mul import mul
from .pointwise import summed, zeros_error

# The results of `empty_like`, by the storage of their values. COO results store no entries, so each
# has its operand. A compressed one has its operand's pattern already.
_blanks: "weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor | None]" = (
    weakref.WeakKeyDictionary()
)


def _scaled_where_kept(grad: Array, mask: Array, scale: float) -> Array:
    """Return the gradient of dropout, whose mask is sparse."""
    return mul(mul(grad, mask, dtype=grad.dtype), scale, dtype=grad.dtype)


@operator("dropout", mode=["dropout"], title="`F.dropout`")
def dropout(input: Parts, p: float = 0.5, training: bool = True, train: bool = True) -> Parts:
    """Zero each stored element with probability `p`. `torch.dropout` calls `training` `train`."""
    if p == 0 or (0 < p <= 1 and not (training and train)):
        return input
    parts = summed(input)
    return parts.with_values(F.dropout(parts.values, p))


@operator(
    "native_dropout",
    aten=["native_dropout"],
    gradient={"native_dropout_backward": _scaled_where_kept},
)
def native_dropout(input: Parts, p: float, train: bool | None) -> tuple[Parts, Parts]:
    """Return the result of dropout, and its mask."""
    parts = summed(input)
    values, mask = torch.native_dropout(parts.values, p, train)
    return parts.with_values(values), parts.with_entries(calls.copy(parts.pattern), mask)


def _values(a: Tensor) -> Tensor:
    return coo_values(a) if a.layout is COO else compressed_arrays(a)[2]


def _remembering(stock: Stock) -> Function:
    """Make an `empty_like` that notes the results which dropout will draw into."""

    @hide_from_compiler
    def empty_like(a: Tensor, **options: Any) -> Any:
        try:
            blank = stock.boxed(stock.keys, a, **options)
        except RuntimeError:
            if formulas.running():  # for ``1 - a``, as in the derivative of `atanh`
                raise zeros_error("PyTorch's derivative formula") from None
            raise
        if not options:
            _blanks[_values(blank).untyped_storage()] = a.detach() if a.layout is COO else None
        return blank

    return empty_like


def _drawing(stock: Stock) -> Function:
    """Make a `bernoulli_` that draws into those results, and leaves any other tensor to stock."""

    @hide_from_compiler
    def bernoulli_(mask: Tensor, *args: Any, **options: Any) -> Any:
        operand = _blanks.pop(_values(mask).untyped_storage(), False)
        if operand is False:
            return stock(mask, *args, **options)
        parts = summed(take_apart(mask if operand is None else operand))  # type: ignore[arg-type]
        if parts.source is mask:
            parts.values.bernoulli_(*args, **options)
        else:
            drawn = parts.values.new_empty(parts.values.shape).bernoulli_(*args, **options)
            result = parts.with_values(drawn)
            Destination(mask).store(result, [], is_elementwise=True, keeps_order=False)
        return mask

    return bernoulli_


for _key in SPARSE_KEYS:
    OTHERS.append(Override("aten::empty_like", _key, _remembering))
    OTHERS.append(Override("aten::bernoulli_.float", _key, _drawing))

"""Dropout, which draws once for each stored element.

On the CPU, PyTorch multiplies by ``empty_like(a).bernoulli_(1 - p)``, on a key that dense tensors
share. So within `F.dropout`, and only there, those two calls give a mask on the operand's pattern.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._autograd.tensors import wrap
from ..._dispatch.overrides import OTHERS, Override
from ..._dispatch.promotion import Array
from ..._dispatch.record import SPARSE_KEYS, Function, operator
from ..._layouts.parts import COO, Parts, is_sparse
from ..._layouts.tensors import compressed_arrays, take_apart
from ..._primitives import calls
from ..._torch.arrays import coo_values
from ..._torch.library import Stock
from ..._torch.state import hide_from_compiler, is_called_by
from .mul import mul
from .pointwise import summed

_DROPOUT = F.dropout


def _scaled_where_kept(grad: Array, mask: Array, scale: float) -> Array:
    return mul(mul(grad, mask, dtype=grad.dtype), scale, dtype=grad.dtype)


@operator("dropout", mode=["dropout"], title="`F.dropout`", refuses="bool, integers, complex")
def dropout(input: Parts, p: float = 0.5, training: bool = True, train: bool = True) -> Parts:
    """`torch.dropout` says `train` where `F.dropout` says `training`."""
    if p == 0 or (0 < p <= 1 and not (training and train)):
        return input
    parts = summed(input)
    return parts.with_values(_DROPOUT(parts.values, p))


@operator(
    "native_dropout",
    aten=["native_dropout"],
    gradient={"native_dropout_backward": _scaled_where_kept},
)
def native_dropout(input: Parts, p: float, train: bool | None) -> tuple[Parts, Parts]:
    """What `F.dropout` calls on a GPU: the result and its mask."""
    parts = summed(input)
    values, mask = torch.native_dropout(parts.values, p, train)
    return parts.with_values(values), parts.with_entries(calls.copy(parts.pattern), mask)


def _empty_mask(stock: Stock) -> Function:
    @hide_from_compiler
    def empty_like(a: Tensor, **options: Any) -> Any:
        if options or not (is_sparse(a) and is_called_by(_DROPOUT)):
            return stock(a, **options)
        parts = summed(take_apart(a))
        return wrap(parts.with_values(parts.values.new_empty(parts.values.shape)))

    return empty_like


def _drawn_mask(stock: Stock) -> Function:
    @hide_from_compiler
    def bernoulli_(mask: Tensor, *args: Any, **options: Any) -> Any:
        if not is_called_by(_DROPOUT):
            return stock(mask, *args, **options)
        values = coo_values(mask) if mask.layout is COO else compressed_arrays(mask)[2]
        values.bernoulli_(*args, **options)
        return mask

    return bernoulli_


for _key in SPARSE_KEYS:
    OTHERS.append(Override("aten::empty_like", _key, _empty_mask))
    OTHERS.append(Override("aten::bernoulli_.float", _key, _drawn_mask))

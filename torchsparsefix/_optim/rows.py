"""One optimizer step on some rows of a table: a native pass, and the same in dense torch calls."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._primitives import calls, fused
from .._primitives.pattern import Pattern
from .._primitives.schemas import LIBRARY
from .._torch.library import quickest

# The rules, in the order of `Rule` in csrc/cpu/training/row_update.cpp. Their moments are:
SGD = 0  # none, or the momentum
NESTEROV = 1  # the momentum
ADAGRAD = 2  # the sum of squares
ADAM = 3  # the mean, the mean square, and for AMSGrad the largest mean square


class Step(NamedTuple):
    """The numbers of one step. `reference` shows what each does."""

    rate: float
    scale: float = 1.0
    decay: float = 0.0
    shrink: float = 1.0
    first_kept: float = 0.0
    first_added: float = 0.0
    second_kept: float = 0.0
    second_added: float = 0.0
    epsilon: float = 0.0


LIBRARY.define(
    "_update_rows(Tensor(a!) weights, Tensor(b!)[] moments, Tensor indices, Tensor values, "
    "int rule, float[] step) -> ()"
)
_NATIVE = quickest("sparsefix::_update_rows")


def may_be_a_table(weights: Tensor) -> bool:
    """Return True for an ordinary dense matrix that the native pass could update."""
    is_dense = type(weights) is torch.nn.Parameter and weights.layout is torch.strided
    return is_dense and weights.dim() == 2 and weights.is_contiguous() and fused.serves(weights)


def new_moment(weights: Tensor, dtype: torch.dtype, initial: complex) -> Tensor:
    """Make a constant tensor like `weights`.

    Our kernels' results ask for huge pages, which makes a step on scattered rows a fifth faster.
    """
    if not may_be_a_table(weights):
        return torch.full_like(weights, initial, dtype=dtype)
    no_rows = Pattern(None, weights.new_empty(1, 0, dtype=torch.int64), weights.shape[:1])
    zeros = calls.to_dense(no_rows, weights.new_empty(0, weights.shape[1]))
    return zeros.fill_(initial) if initial else zeros


def update(
    weights: Tensor, moments: Sequence[Tensor], p: Pattern, values: Tensor, rule: int, step: Step
) -> None:
    """Update `weights` and `moments` in the rows where the gradient `p`, `values` has entries."""
    is_packed, dtype = True, values.dtype
    for x in (weights, *moments):
        is_packed = is_packed and x.is_contiguous() and x.dtype is dtype
    if is_packed and fused.serves(values, in_graph=False):
        _NATIVE(weights, moments, p.indices, values, rule, step)
    else:
        reference(weights, moments, p, values, rule, step)


def reference(
    weights: Tensor, moments: Sequence[Tensor], p: Pattern, values: Tensor, rule: int, s: Step
) -> None:
    """Do as `update` on any device. Half precision computes in float32, and rounds once."""
    wide = torch.promote_types(weights.dtype, torch.float32)
    p, g = calls.coalesce(p, values.to(wide))
    rows, tables = tuple(p.indices), (weights, *moments)
    if not rows:  # no sparse dimension, so each entry is the entire table
        rows, tables = (p.indices.new_zeros(p.count),), tuple(x[None] for x in tables)
    touched = [x[rows].to(wide) for x in tables]
    g, w, *m = (torch.view_as_real(x) if x.is_complex() else x for x in (g, *touched))

    g = g * s.scale
    if s.decay:
        g += s.decay * w
    if rule == ADAGRAD:
        g = g / (m[0].addcmul_(g, g).sqrt() + s.epsilon)
    elif m:
        first = m[0].mul_(s.first_kept).add_(g, alpha=s.first_added)
        if rule == ADAM:
            second = m[1].mul_(s.second_kept).addcmul_(g, g, value=s.second_added)
            if len(m) > 2:
                second = torch.maximum(m[2], second, out=m[2])
            g = first / (second.sqrt() + s.epsilon)
        else:
            g = g + s.first_kept * first if rule == NESTEROV else first
    w.mul_(s.shrink).sub_(g, alpha=s.rate)

    for table, new in zip(tables, touched, strict=True):
        table[rows] = new.to(table.dtype)

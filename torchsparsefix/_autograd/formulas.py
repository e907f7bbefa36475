"""Backward formulas of the primitives, written with primitives so that they nest to any order.

A formula gives the gradients of the arguments that it is declared for. Its parameters name what it
needs, and nothing else is saved for it: any argument, `pattern` or `a_pattern` for the three
arguments of a pattern, `result_pattern`, `values_shape` and the like, `grad`, and `wanted`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.indexing import coordinates, expand, ravel
from .._primitives.pattern import Pattern
from .products import Gradients, sddmm_gradients, spmm_gradients

F = TypeVar("F", bound=Callable[..., Any])


class Formula(NamedTuple):
    arguments: tuple[str, ...]
    function: Callable[..., Any]
    when: dict[str, bool]  # the constant arguments with which it applies


FORMULAS: dict[str, list[Formula]] = {}


def _formula(primitive: str, *arguments: str, **when: bool) -> Callable[[F], F]:
    def add(function: F) -> F:
        FORMULAS.setdefault(primitive, []).append(Formula(arguments, function, when))
        return function

    return add


def _sum_into(slots: Tensor, terms: Tensor, count: int) -> Tensor:
    """Add each term into its slot, which is the gradient of a gather. Slot -1 is dropped."""
    return calls.to_dense(Pattern(None, (slots.long() + 1)[None], (count + 1,)), terms)[1:]


@_formula("_gather", "values")
def _gathered(grad: Tensor, positions: Tensor, values_shape: torch.Size) -> Tensor:
    return _sum_into(positions, grad, values_shape[0])


@_formula("_segment_sum", "values")
def _summed(grad: Tensor, order: Tensor, offsets: Tensor, values_shape: torch.Size) -> Tensor:
    spread = calls.gather(grad, expand(offsets, order.shape[0]))
    return _sum_into(order, spread, values_shape[0])


@_formula("_coalesce", "values")
def _term(grad: Tensor, pattern: Pattern, result_pattern: Pattern) -> Tensor:
    return calls.sample(result_pattern, grad, query=pattern)


@_formula("_merge", "a_values", intersect=False)
def _left_term(grad: Tensor, a_pattern: Pattern, result_pattern: Pattern) -> Tensor:
    return _term(grad, a_pattern, result_pattern)


@_formula("_merge", "b_values", intersect=False)
def _right_term(grad: Tensor, b_pattern: Pattern, result_pattern: Pattern) -> Tensor:
    return _term(grad, b_pattern, result_pattern)


@_formula("_merge", "a_values", intersect=True)
def _left_factor(
    grad: Tensor, a_pattern: Pattern, b_pattern: Pattern, b_values: Tensor, result_pattern: Pattern
) -> Tensor:
    factor = calls.sample(*calls.canonical(b_pattern, b_values), query=a_pattern)
    return _term(grad, a_pattern, result_pattern) * factor.conj()


@_formula("_merge", "b_values", intersect=True)
def _right_factor(
    grad: Tensor, b_pattern: Pattern, a_pattern: Pattern, a_values: Tensor, result_pattern: Pattern
) -> Tensor:
    return _left_factor(grad, b_pattern, a_pattern, a_values, result_pattern)


@_formula("_to_dense", "values")
def _scattered(grad: Tensor, pattern: Pattern, values_shape: torch.Size) -> Tensor:
    coords = coordinates(pattern.pointers, pattern.indices)
    if pattern.shape and not (grad.is_contiguous() or grad.requires_grad):
        return grad[tuple(coords)]  # the gradient of a sum is one element, expanded
    flat = grad.reshape(math.prod(pattern.shape), *values_shape[1:])
    return calls.gather(flat, ravel(coords, pattern.shape))


@_formula("_spmm", "values", "dense")
def _factors(
    grad: Tensor, wanted: set[str], pattern: Pattern, values: Tensor, dense: Tensor, transpose: bool
) -> Gradients:
    needed = values if "dense" in wanted else None, dense if "values" in wanted else None
    return spmm_gradients(transpose, grad, pattern, *needed)


@_formula("_spmm_extreme", "values", "dense")
def _winners(
    grad: Tensor, wanted: set[str], pattern: Pattern, values: Tensor, dense: Tensor, minimum: bool
) -> Gradients:
    """Give all of the gradient to the first winning entry, as stock does."""
    if pattern.count == 0:
        return torch.zeros_like(values), torch.zeros_like(dense)
    operands = pattern, values.detach(), dense.detach()
    entry = calls.spmm_extreme(*operands, minimum=minimum, positions=True)
    empty_row, entry = entry < 0, entry.clamp_min(0)
    cols = pattern.indices.long()[entry]
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    to_values = to_dense = None
    if "values" in wanted:
        terms = (grad * dense.gather(0, cols)).masked_fill(empty_row, 0)
        total = terms.new_zeros(values.shape).index_add(0, entry.flatten(), terms.flatten())
        to_values = total.to(values.dtype)
    if "dense" in wanted:
        factor = values.index_select(0, entry.flatten()).view_as(entry)
        terms = (grad * factor).masked_fill(empty_row, 0)
        to_dense = terms.new_zeros(dense.shape).scatter_add(0, cols, terms).to(dense.dtype)
    return to_values, to_dense


@_formula("_sddmm", "x", "y")
def _sides(grad: Tensor, wanted: set[str], pattern: Pattern, x: Tensor, y: Tensor) -> Gradients:
    return sddmm_gradients(
        grad, pattern, x if "y" in wanted else None, y if "x" in wanted else None
    )


def _dot(pattern: Pattern, a: tuple[Pattern, Tensor], b: tuple[Pattern, Tensor]) -> Tensor:
    return calls.sparse_dot(pattern, *a, b[0], b[1].conj())


@_formula("_spgemm", "a_values")
def _left_matrix(
    grad: Tensor, a_pattern: Pattern, b_pattern: Pattern, b_values: Tensor, result_pattern: Pattern
) -> Tensor:
    return _dot(a_pattern, (result_pattern, grad), (b_pattern, b_values))


@_formula("_spgemm", "b_values")
def _right_matrix(
    grad: Tensor, b_pattern: Pattern, a_pattern: Pattern, a_values: Tensor, result_pattern: Pattern
) -> Tensor:
    left = calls.transpose(a_pattern, a_values.conj())
    return _dot(b_pattern, left, calls.transpose(result_pattern, grad.conj()))


@_formula("_sparse_dot", "a_values")
def _left_rows(
    grad: Tensor, pattern: Pattern, a_pattern: Pattern, b_pattern: Pattern, b_values: Tensor
) -> Tensor:
    return _dot(a_pattern, calls.canonical(pattern, grad), calls.transpose(b_pattern, b_values))


@_formula("_sparse_dot", "b_values")
def _right_rows(
    grad: Tensor, pattern: Pattern, b_pattern: Pattern, a_pattern: Pattern, a_values: Tensor
) -> Tensor:
    by_columns = calls.transpose(*calls.canonical(pattern, grad))
    return _dot(b_pattern, by_columns, calls.transpose(a_pattern, a_values))

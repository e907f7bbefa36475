"""`einsum` of one or two operands, as a sum, an elementwise product or a batched matrix product."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._dispatch.promotion import Array, is_inexact, shared
from ..._dispatch.record import OPERATORS, operator
from ..._layouts.dense import densify
from ..._layouts.parts import Parts
from ..indexing.entries import listed, permuted, relabelled, reshaped, result_of

_WAY_OUT = "write it with @, * and sum"


def _parse(equation: str, operands: Sequence[Array]) -> tuple[list[str], str, dict[str, int]]:
    """Return the letters of each operand and of the result, and the size of each letter."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, letters = left.split(","), left.replace(",", "")
    if len(operands) > 2 or "." in equation or any(len(set(x)) < len(x) for x in terms):
        raise NotImplementedError(
            "einsum() of a sparse tensor takes at most two operands, with no ellipsis and no "
            f"subscript repeated in one; {_WAY_OUT}"
        )
    result = result if arrow else "".join(sorted(x for x in letters if letters.count(x) == 1))
    is_well_formed = len(set(result) & set(letters)) == len(result) and all(
        map(str.isalpha, letters)
    )
    if not is_well_formed or list(map(len, terms)) != [x.dim() for x in operands]:
        shapes = [list(x.shape) for x in operands]
        raise RuntimeError(f"einsum(): '{equation}' does not fit operands of shapes {shapes}")
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        for letter, size in zip(term, operand.shape, strict=True):
            if sizes.setdefault(letter, size) != size:
                raise NotImplementedError(
                    f"einsum(): subscript {letter} has sizes {sizes[letter]} and {size}, and is "
                    f"not broadcast with a sparse operand; {_WAY_OUT}"
                )
    return terms, result, sizes


def _arranged(a: Array, letters: str, wanted: str) -> Array:
    """Put the dimensions `wanted` in that order, and sum over the others."""
    order = [letters.index(x) for x in wanted]
    summed = [dim for dim in range(a.dim()) if dim not in order]
    if not isinstance(a, Parts):
        a = a.permute((*order, *summed))
        return a.sum(tuple(range(len(order), a.dim())), dtype=a.dtype) if summed else a
    if not summed:
        return a if letters == wanted else permuted(a, order)
    a = listed(a, a.dim() - 1)
    coords = [a.pattern.indices[dim] for dim in order]
    return relabelled(a, coords, [a.shape[dim] for dim in order]).canonical()


def _reshaped(a: Array, shape: Sequence[int]) -> Array:
    if a.shape == tuple(shape):
        return a
    return reshaped(a, shape) if isinstance(a, Parts) else a.reshape(tuple(shape))


def _product(
    a: Array, b: Array, terms: list[str], result: str, sizes: dict[str, int]
) -> tuple[Array, str]:
    """Multiply two operands. Return the product and its letters."""

    def grouped(x: Array, term: str, *groups: str) -> Array:
        x = _arranged(x, term, "".join(groups))
        return _reshaped(x, [math.prod(sizes[letter] for letter in group) for group in groups])

    first, second = terms
    both = "".join(x for x in first if x in second)
    rows, cols = ("".join(x for x in term if x in result and x not in both) for term in terms)
    batch, inner = ("".join(x for x in both if (x in result) == kept) for kept in (True, False))
    if inner and rows and cols or inner and not batch and (rows or cols):
        name, letters = "matmul", batch + rows + cols
        a, b = grouped(a, first, *batch, rows, inner), grouped(b, second, *batch, inner, cols)
    else:
        name, letters = "mul", both + rows + cols
        a = grouped(a, first, *both, *rows, *[""] * len(cols))
        b = grouped(b, second, *both, *[""] * len(rows), *cols)
    function: Any = OPERATORS[name].function
    return _reshaped(function(a, b, dtype=shared(a, b)), [sizes[x] for x in letters]), letters


def _sums_integers(
    operands: Sequence[Array], terms: list[str], result: str, sizes: dict[str, int]
) -> bool:
    """Return True if dense `einsum` calls `sum` on integers or Booleans, which gives int64.

    It does so for a letter that only one operand has. With two operands it skips a size of 1.
    """
    letters = "".join(terms)
    lone = [x for x in letters if letters.count(x) == 1 and x not in result]
    is_summed = any(len(terms) == 1 or sizes[x] != 1 for x in lone)
    return is_summed and not any(is_inexact(x.dtype) for x in operands)


@operator("einsum", mode=["einsum"], title="`einsum`, in the mode")
def einsum(equation: str, *given: Any) -> Array:
    """Evaluate `equation`. The result is dense where a product's is, or if it is a vector."""
    operands: Any = given[0] if isinstance(given[0], Sequence) else given
    terms, result, sizes = _parse(equation, operands)
    if _sums_integers(operands, terms, result, sizes):
        operands = [x.to(torch.int64) for x in operands]
    a, letters = operands[0], terms[0]
    if len(operands) == 2:
        a, letters = _product(a, operands[1], terms, result, sizes)
    a = _arranged(a, letters, result)
    if not isinstance(a, Parts):
        return a.contiguous()
    like = next(x.format for x in operands if isinstance(x, Parts)) if len(result) == 2 else None
    return densify(a) if len(result) < 2 else result_of(a, operands, like)

"""The primitives as differentiable functions on `Pattern`s. ``reference.py`` defines each one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.library import overload, quickest
from .._torch.state import is_below_autograd, is_tracing, is_transforming
from .backends import KERNELS, is_gpu
from .facts import CANONICAL, DISORDERED, FLAGGED, UNIQUE, VALID
from .owned import OwnedPattern
from .pattern import COALESCED, Pattern, packed_copy

# For each differentiable primitive, record(kernel, *arguments). The `_autograd` package fills it.
RECORDERS: dict[str, Callable[..., Any]] = {}
# It fills these too: a primitive under `torch.func`, and the rule of a product.
TRANSFORMED: dict[str, Callable[..., Any]] = {}
PRODUCTS: dict[str, Callable[..., Tensor]] = {}

_OPERATORS = {name: overload(f"sparsefix::{name}") for name in KERNELS}
_SPMM_ADD = quickest("sparsefix::_spmm_add")


def _run(name: str, *args: Any) -> Any:
    """Run a primitive so that autograd, `torch.func` or a tracer can follow it."""
    if torch.compiler.is_dynamo_compiling():
        return _OPERATORS[name](*args)
    if is_transforming():
        return TRANSFORMED[name](*args)
    if is_below_autograd():
        return KERNELS[name](*args)
    return _OPERATORS[name](*args) if is_tracing() else RECORDERS[name](KERNELS[name], *args)


def _learn(p: Pattern, found: int) -> None:
    """Note what a check found. A compressed pattern counts as flagged once it is canonical."""
    if found & DISORDERED:
        p.facts &= ~FLAGGED
    elif found & UNIQUE and p.pointers is not None:
        found |= FLAGGED
    p.facts |= found


def inspect(p: Pattern) -> None:
    """Raise if `p` is invalid, and find out whether it is canonical. On a GPU this waits."""
    if p.facts & CANONICAL != CANONICAL and not p.facts & DISORDERED:
        _learn(p, KERNELS["_check"](p.pointers, p.indices, p.shape, True))


def validate(p: Pattern) -> None:
    """Check the bounds as `inspect` does, but on a GPU by an assertion, which does not wait."""
    if not p.facts & VALID:
        _learn(p, KERNELS["_check"](p.pointers, p.indices, p.shape, False))


def is_canonical(p: Pattern) -> bool:
    """Return True if `p` is sorted and unique. Rather than wait, a GPU trusts the flag."""
    has_a_flag = p.pointers is None or p.facts & FLAGGED
    if has_a_flag and p.facts & CANONICAL != CANONICAL and is_gpu(p.indices):
        validate(p)
        return bool(p.facts & FLAGGED)
    inspect(p)
    return p.facts & CANONICAL == CANONICAL


def copy(p: Pattern) -> Pattern:
    """Copy `p` into arrays that no tensor uses. The CPU checks it on the way."""
    if p.facts & VALID or is_gpu(p.indices):
        pointers = None if p.pointers is None else packed_copy(p.pointers)
        return Pattern(pointers, packed_copy(p.indices), p.shape, p.facts, True)
    pointers, indices, found = KERNELS["_copy"](p.pointers, p.indices, p.shape)
    _learn(p, found)
    return p.like(pointers, indices, p.facts)


def sort(p: Pattern) -> tuple[Pattern, Tensor, Tensor]:
    """Return the canonical pattern, the sorting order, and where each run of duplicates starts."""
    kernel = _OPERATORS["_sort"] if torch.compiler.is_dynamo_compiling() else KERNELS["_sort"]
    pointers, indices, order, offsets = kernel(p.pointers, p.indices, p.shape, p.facts)
    return p.like(pointers, indices), order, offsets


def coalesce(p: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    sums, pointers, indices = _run("_coalesce", p.pointers, p.indices, p.shape, values, p.facts)
    return p.like(pointers, indices), sums


def canonical(p: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    """Sort the entries and sum duplicates, or return the arguments if that changes nothing."""
    has_data = type(p.indices) is Tensor  # a traced pattern cannot be looked at
    return (p, values) if has_data and is_canonical(p) else coalesce(p, values)


def transpose(p: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    if isinstance(p, OwnedPattern):
        flipped, order = p.transposition()
        return flipped, gather(values, order)
    pointers, indices, order = KERNELS["_transpose"](p.pointers, p.indices, p.shape, p.facts)
    facts = COALESCED if p.facts & UNIQUE else VALID
    return Pattern(pointers, indices, p.shape[::-1], facts, True), gather(values, order)


def locate(p: Pattern, *, query: Pattern) -> Tensor:
    arrays = p.pointers, p.indices, p.shape, query.pointers, query.indices, query.shape
    return KERNELS["_locate"](*arrays, p.facts, query.facts)


def gather(values: Tensor, positions: Tensor) -> Tensor:
    return _run("_gather", values, positions)


def sample(p: Pattern, values: Tensor, *, query: Pattern) -> Tensor:
    """Read a canonical matrix at each entry of `query`, with zero where it stores nothing."""
    return gather(values, locate(p, query=query))


def segment_sum(values: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    return _run("_segment_sum", values, order, offsets)


def _pair(a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor) -> tuple[Any, ...]:
    return a.pointers, a.indices, a.shape, a_values, b.pointers, b.indices, b.shape, b_values


def merge(
    a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor, *, intersect: bool
) -> tuple[Pattern, Tensor]:
    if isinstance(a, OwnedPattern) and a.is_same(b) and a.facts & UNIQUE:
        return a, a_values * b_values if intersect else a_values + b_values
    operands = _pair(a, a_values, b, b_values)
    values, pointers, indices = _run("_merge", *operands, intersect, a.facts, b.facts)
    return a.like(pointers, indices), values


def to_dense(p: Pattern, values: Tensor) -> Tensor:
    return _run("_to_dense", p.pointers, p.indices, p.shape, values, p.facts)


def scatter_add(out: Tensor, p: Pattern, values: Tensor, *, alpha: Any) -> None:
    KERNELS["_scatter_add"](out, p.pointers, p.indices, p.shape, values, alpha, p.facts)


def _is_traced() -> bool:
    """Return True if a tracer or a transform must see a product as an operator on bare arrays."""
    return torch.compiler.is_dynamo_compiling() or is_transforming() or is_tracing()


def spmm(p: Pattern, values: Tensor, dense: Tensor, *, transpose: bool = False) -> Tensor:
    """Multiply the matrix, or its transpose, by a dense matrix."""
    if not _is_traced():
        return PRODUCTS["_spmm"](p, values, dense, transpose)
    if transpose and isinstance(p, OwnedPattern):
        flipped, order = p.transposition()
        return spmm(flipped, gather(values, order), dense)
    return _run("_spmm", p.pointers, p.indices, p.shape, values, dense, transpose, p.facts)


def spmm_add_step(
    out: Tensor, p: Pattern, values: Tensor, dense: Tensor, *, transpose: bool, alpha: Any
) -> "functools.partial[None]":
    """Return a call that adds the product to `out`. It runs no Python, so no signal splits it."""
    operands = p.pointers, p.indices, p.shape, values, dense
    return functools.partial(_SPMM_ADD, out, *operands, transpose, alpha, p.facts)


def spmm_extreme(
    p: Pattern, values: Tensor, dense: Tensor, *, minimum: bool, positions: bool = False
) -> Tensor:
    arrays = p.pointers, p.indices, p.shape
    return _run("_spmm_extreme", *arrays, values, dense, minimum, positions, p.facts)


def sddmm(p: Pattern, x: Tensor, y: Tensor) -> Tensor:
    """Return ``x @ y.T`` at the entries of `p`."""
    if not _is_traced():
        return PRODUCTS["_sddmm"](p, x, y)
    return _run("_sddmm", p.pointers, p.indices, p.shape, x, y, p.facts)


def spgemm(a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor) -> tuple[Pattern, Tensor]:
    operands = _pair(a, a_values, b, b_values)
    values, pointers, indices = _run("_spgemm", *operands, a.facts, b.facts)
    return Pattern(pointers, indices, (a.shape[0], b.shape[1]), COALESCED, True), values


def sparse_dot(p: Pattern, a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor) -> Tensor:
    operands = _pair(a, a_values, b, b_values)
    return _run("_sparse_dot", p.pointers, p.indices, p.shape, *operands, p.facts, a.facts, b.facts)

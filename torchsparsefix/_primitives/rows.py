"""CPU kernels that walk a matrix row by row: selections, joins, lookups and reductions.

They take a pattern of either form with two dimensions. The compositions in `_operators`, which
expand the rows to coordinates, are their references, and serve every other shape and device.
An *axis* is a dimension of the pattern, so axis 0 of a CSC matrix runs along its columns.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.library import Kernel, quickest
from .._torch.state import (
    is_below_autograd,
    is_in_forward_mode,
    is_symbolic,
    is_tracing,
    is_tracked,
)
from . import calls
from .backends import switches
from .facts import UNIQUE
from .indexing import concatenated
from .pattern import COALESCED, Pattern
from .schemas import LIBRARY

Entries = tuple[Pattern, Tensor]
# The rows or columns to keep: a rising range, an int64 vector or a Boolean mask.
Choice = range | Tensor

# The differentiable forms of `spread` and `total`. The `_autograd` package fills it.
RECORDED: dict[str, Callable[..., Any]] = {}


class Reduction(enum.IntEnum):
    """What `reduce` computes of each line, in the order of csrc/cpu/rows/rows.h."""

    SUM = 0
    MAGNITUDES = 1
    SQUARES = 2
    NONZEROS = 3
    ENTRIES = 4
    MAXIMUM = 5
    MINIMUM = 6


def _define(name: str, parameters: str, result: str) -> Kernel:
    LIBRARY.define(f"{name}({parameters}) -> {result}")
    return quickest(f"sparsefix::{name}")


_PATTERN = "Tensor? pointers, Tensor indices, int[] shape"
_SELECTION = f"{_PATTERN}, Tensor? values, Tensor? index, int[] range, int facts"
_FOUND = "(Tensor, Tensor, Tensor, int)"

_SELECT = [_define(f"_select_{lines}", _SELECTION, _FOUND) for lines in ("rows", "columns")]
_triangle = _define(
    "_triangle", f"{_PATTERN}, Tensor? values, int offset, bool upper, int facts", _FOUND
)
_join = _define(
    "_join",
    "Tensor[] pointers, Tensor[] indices, int[] shapes, Tensor[] values, bool down, bool across, "
    "int[] facts",
    _FOUND,
)
_align = _define(
    "_align",
    "Tensor? a_pointers, Tensor a_indices, Tensor? a_values, Tensor? b_pointers, Tensor b_indices, "
    "Tensor? b_values, int[] shape, int a_facts, int b_facts",
    "(Tensor, Tensor, Tensor, Tensor, bool)",
)
_find = _define("_find", f"{_PATTERN}, Tensor rows, Tensor columns, int facts", "Tensor")
_top = _define(
    "_top",
    "Tensor pointers, Tensor indices, int[] shape, Tensor values, int k, bool largest, int facts",
    "Tensor",
)
_may_repeat = _define("_may_repeat", f"{_PATTERN}, int facts", "bool")
_spread = _define("_spread", f"{_PATTERN}, Tensor vector, int axis, int facts", "Tensor")
_reduce = _define(
    "_reduce",
    f"{_PATTERN}, Tensor values, int axis, int reduction, bool details, int facts",
    "(Tensor, Tensor)",
)


def serves(p: Pattern) -> bool:
    """Return True if these kernels can run on `p` now. No tracer or transform can follow them."""
    return (
        len(p.shape) == 2
        and p.indices.is_cpu
        and switches.are_fast_paths_open
        and (
            is_below_autograd()
            or not (torch.compiler.is_dynamo_compiling() or is_in_forward_mode() or is_tracing())
        )
        and not is_symbolic()
        and type(p.indices) is Tensor
    )


def is_modest(size: int, p: Pattern) -> bool:
    """Return True if a table of `size` items costs little more than reading `p` does.

    The kernels keep such a table for rows or columns, which a huge shape has too many of.
    """
    return size <= 8 * p.count + (1 << 16) + (0 if p.pointers is None else p.shape[0])


def _payload(values: Tensor) -> Tensor | None:
    """Return the values if a kernel may move them. Otherwise it returns positions to gather by."""
    return (
        values if values.dim() == 1 and values.is_contiguous() and not is_tracked(values) else None
    )


def _for_kernel(values: Tensor) -> Tensor:
    """Detach real values, and widen them to a dtype that the reducing kernels take."""
    values = values.detach() if values.requires_grad else values
    if values.dtype in (torch.float32, torch.float64, torch.int64, torch.bool):
        return values
    return values.float() if values.dtype.is_floating_point else values.long()


def _entries(
    found: Sequence[Any], like: Pattern, shape: tuple[int, int], unmoved: Tensor | None
) -> Entries | None:
    values, pointers, indices, facts = found
    if not facts:  # the kernel declined
        return None
    facts = COALESCED if facts & UNIQUE else facts
    pattern = Pattern(None if like.pointers is None else pointers, indices, shape, facts, True)
    return pattern, values if unmoved is None else calls.gather(unmoved, values)


def select(p: Pattern, values: Tensor, axis: int, choice: Choice) -> Entries | None:
    """Keep the chosen rows (axis 0) or columns, in the choice's order.

    Return None if the choice is out of bounds, or if the pattern is not sorted enough: coordinates
    must be sorted by row, and for a choice of columns any pattern must be canonical.
    """
    if isinstance(choice, range):
        index, steps, size = None, (choice.start, choice.step, len(choice)), len(choice)
    else:
        size = int(choice.count_nonzero()) if choice.dtype is torch.bool else choice.shape[0]
        index, steps = choice, ()  # type: ignore[assignment]
    payload = _payload(values)
    found = _SELECT[axis](p.pointers, p.indices, p.shape, payload, index, steps, p.facts)
    shape = (p.shape[0], size) if axis else (size, p.shape[1])
    return _entries(found, p, shape, values if payload is None else None)


def triangle(p: Pattern, values: Tensor, offset: int, *, upper: bool) -> Entries:
    """Keep the entries of a canonical pattern with ``column - row >= offset``, or the others."""
    payload, (height, width) = _payload(values), p.shape
    offset = max(-height, min(offset, width))
    found = _triangle(p.pointers, p.indices, p.shape, payload, offset, upper, p.facts)
    return _entries(found, p, (height, width), values if payload is None else None)  # type: ignore[return-value]


def join(
    patterns: Sequence[Pattern], values: Sequence[Tensor], *, down: bool, across: bool
) -> Entries | None:
    """Place each matrix below the one before it, to its right, or both.

    They share one form, index dtype and dtype. Return None unless they are canonical, and that
    index dtype holds every column.
    """
    are_moved = all(_payload(x) is not None for x in values)
    shapes = [size for p in patterns for size in p.shape]
    found = _join(
        [p.pointers for p in patterns if p.pointers is not None],
        [p.indices for p in patterns],
        shapes,
        values if are_moved else (),
        down,
        across,
        [p.facts for p in patterns],
    )
    shape = sum(shapes[::2]) if down else shapes[0], sum(shapes[1::2]) if across else shapes[1]
    return _entries(found, patterns[0], shape, None if are_moved else concatenated(values))


def align(
    a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor
) -> tuple[Pattern, Tensor, Tensor] | None:
    """Return the union of two patterns, and each operand's values on it, with zeros elsewhere.

    They share one shape, form and index dtype. Return None unless both are canonical.
    """
    left, right = _payload(a_values), _payload(b_values)
    arrays = a.pointers, a.indices, left, b.pointers, b.indices, right
    x, y, pointers, indices, are_canonical = _align(*arrays, a.shape, a.facts, b.facts)
    if not are_canonical:
        return None
    x = calls.gather(a_values, x) if left is None else x
    y = calls.gather(b_values, y) if right is None else y
    return a.like(pointers, indices), x, y


def find(p: Pattern, rows: Tensor, columns: Tensor) -> Tensor:
    """Return where a canonical pattern stores each (row, column), or -1 where it does not."""
    return _find(p.pointers, p.indices, p.shape, rows, columns, p.facts)  # type: ignore[no-any-return]


def is_unique(p: Pattern) -> bool:
    """Return True if coordinates are shown to have no duplicates, for less than a sort costs."""
    return p.pointers is None and serves(p) and not _may_repeat(None, p.indices, p.shape, p.facts)


def top(p: Pattern, values: Tensor, k: int, *, largest: bool) -> Tensor:
    """Return the columns of each compressed row's `k` best elements, unstored zeros included."""
    return _top(p.pointers, p.indices, p.shape, _for_kernel(values), k, largest, p.facts)  # type: ignore[no-any-return]


def spread(p: Pattern, vector: Tensor, axis: int) -> Tensor:
    """Give each entry the element of `vector` at its row (axis 0) or its column, differentiably."""
    if is_tracked(vector):
        return RECORDED["spread"](vector, p, axis)  # type: ignore[no-any-return]
    return _spread(p.pointers, p.indices, p.shape, vector, axis, p.facts)  # type: ignore[no-any-return]


def total(p: Pattern, values: Tensor, axis: int) -> Tensor:
    """Sum each row (axis 0) or each column, differentiably. It is the adjoint of `spread`."""
    if is_tracked(values):
        return RECORDED["total"](values, p, axis)  # type: ignore[no-any-return]
    return reduce(p, values, axis, Reduction.SUM)[0].to(values.dtype)


def reduce(
    p: Pattern, values: Tensor, axis: int, reduction: Reduction, *, details: bool = False
) -> tuple[Tensor, Tensor]:
    """Reduce each row (axis 0) or each column, with no gradient. Extremes count unstored zeros.

    The first result is float32 or float64 for floating-point values, and otherwise int64, as
    counts are. With `details`, an extreme's second result is its first position in each line. A
    sum's lists the lines that have entries, and its first result then leaves out the others.
    """
    values = _for_kernel(values)
    return _reduce(p.pointers, p.indices, p.shape, values, axis, reduction, details, p.facts)  # type: ignore[no-any-return]

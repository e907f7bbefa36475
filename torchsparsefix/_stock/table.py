"""The table of the calls that keep stock's kernel, because stock gets them right.

A row's test must be exact: stock is right for those arguments and does not refuse them, unless we
would refuse them too. The gate never tries stock to find out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Test = Callable[..., bool]
T = TypeVar("T", bound=Test)


class Row(NamedTuple):
    """Some calls of some operators that stock serves."""

    operators: str  # the names of their records, or their `family`
    serves: Test  # takes the call's arguments, and `out`: its destination or None
    calls: str  # describes them, for the manual
    source: str = ""  # PyTorch's files under aten/src/ATen/native/sparse that show it
    # Until our kernels are measured to be faster there. A CPU without our library takes these rows
    # too, so a test asks `is_gpu` where stock's CPU kernel is wrong.
    gpu_only: bool = False
    in_mode: bool = False  # whether it holds in `sparse_mode()` too, and not in overrides alone
    only_moves: bool = False  # it does no arithmetic, so it holds where our route is forced too
    # On a GPU, runs in place of stock's kernel, and calls the one in which that would end. It takes
    # the same arguments as `serves`.
    through: Callable[..., Any] | None = None


ROWS: list[Row] = []
_BY_OPERATOR: dict[str, list[Row]] = {}


def serves(
    operators: str,
    calls: str,
    source: str = "",
    *,
    gpu_only: bool = False,
    in_mode: bool = False,
    only_moves: bool = False,
    through: Callable[..., Any] | None = None,
) -> Callable[[T], T]:
    """Add a row that has the decorated function as its test. The arguments are `Row`'s fields."""

    def add(test: T) -> T:
        ROWS.append(Row(operators, test, calls, source, gpu_only, in_mode, only_moves, through))
        for name in operators.split():
            _BY_OPERATOR.setdefault(name, []).append(ROWS[-1])
        return test

    return add


def rows_of(operator: str) -> list[Row]:
    """Return the rows for a record's name or family."""
    return _BY_OPERATOR.get(operator, [])

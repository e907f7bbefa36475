"""Choose between stock's route and ours for a call on a GPU, from the table in `_stock`."""

from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import COO
from .._layouts.tensors import take_apart
from .._primitives import calls
from .._primitives.backends import checks_first, is_gpu, may_use_stock
from .._stock.gpu.kernels import run_stock
from .._stock.table import Row, rows_of
from .._torch.state import is_in_forward_mode, is_symbolic
from .arguments import Arguments, Options
from .record import Function

DEVICE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError)
_ORDINARY = (Tensor, torch.nn.Parameter)


def routes_of(operator: str) -> list[Row]:
    """Return the operator's rows that hold on a GPU alone."""
    return [row for row in rows_of(operator) if row.gpu_only]


def needs_only_a_row(args: Arguments, is_above_autograd: bool) -> bool:
    """Return True for the common call on a GPU, which the table alone can send to stock.

    The gate looks more closely if it must check indices, or may meet a subclass or a transform.
    """
    first = args[0]
    if type(first) not in _ORDINARY or not is_gpu(first) or checks_first(first):
        return False
    if not is_above_autograd:
        return True
    for x in args:
        if type(x) not in _ORDINARY and isinstance(x, Tensor):
            return False
    return not (is_in_forward_mode() or is_symbolic())


def choose(rows: list[Row], args: Arguments, options: Options) -> Row | None:
    """Return the row by which stock serves the call, if the route switch allows one."""
    for row in rows if may_use_stock() else ():
        if row.serves(*args, **options):
            return row
    return None


def follow(row: Row, stock: Function, args: Arguments, options: Options, keywords: Options) -> Any:
    """Run a call on stock's kernels. `keywords` are the `options` with the destination."""
    return row.through(*args, **keywords) if row.through else run_stock(stock, *args, **options)


def is_as_stock_assumes(tensor: Tensor) -> bool:
    """Raise for a bad index. Return True if the tensor is sorted and unique wherever it says so."""
    pattern = take_apart(tensor, True).pattern
    calls.inspect(pattern)
    return calls.is_canonical(pattern) or (tensor.layout is COO and not tensor.is_coalesced())

"""Choose between stock's route and ours for a call on a GPU, from the table in `_stock`."""

import torch
from torch import Tensor

from .._layouts.parts import COO
from .._layouts.tensors import take_apart
from .._primitives import calls
from .._primitives.backends import may_use_stock
from .._stock.table import Row, rows_of
from .arguments import Arguments, Options

DEVICE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError)


def routes_of(operator: str) -> list[Row]:
    """Return the operator's rows that hold on a GPU alone."""
    return [row for row in rows_of(operator) if row.gpu_only]


def choose(rows: list[Row], args: Arguments, options: Options) -> Row | None:
    """Return the row by which stock serves the call, if the route switch allows one."""
    for row in rows if may_use_stock() else ():
        if row.serves(*args, **options):
            return row
    return None


def is_as_stock_assumes(tensor: Tensor) -> bool:
    """Raise for a bad index. Return True if the tensor is sorted and unique wherever it says so."""
    pattern = take_apart(tensor, True).pattern
    calls.inspect(pattern)
    return calls.is_canonical(pattern) or (tensor.layout is COO and not tensor.is_coalesced())

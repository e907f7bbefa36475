"""The overrides' short paths: ATen's arguments, handed to a native call if they are the usual ones.

Each returns the result, or None to send the call through the gate.
"""

from typing import Any

from torch import Tensor

from .._primitives import fast_paths

Result = Tensor | None


def sum_along(a: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Result:
    is_usual = dim and len(dim) == 1 and not keepdim and dtype is None
    return fast_paths.sum_along(a, dim[0]) if is_usual else None


def index(a: Tensor, indices: Any) -> Result:
    is_usual = indices and indices[-1] is not None and all(x is None for x in indices[:-1])
    return fast_paths.take(a, len(indices) - 1, indices[-1]) if is_usual else None

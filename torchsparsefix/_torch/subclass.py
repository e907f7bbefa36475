"""Tensors that have a shape and a dtype, and no memory of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .version import find

_make_wrapper = find("Tensor._make_wrapper_subclass")
map_instances = find("utils._pytree.tree_map_only")
without_torch_function = find("_C.DisableTorchFunctionSubclass")


class Wrapper(Tensor):
    """A subclass defines ``__torch_dispatch__``, which gets every ATen call on it."""

    __torch_function__ = find("_C._disabled_torch_function_impl")

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        return _make_wrapper(cls, shape, dtype=dtype, device=device)


class Operand(Wrapper):
    """A wrapper that takes the calls of `ops` itself, which ``__torch_function__`` does not see."""

    def _serve(self, operator: str, *args: Any, **options: Any) -> Any:
        raise NotImplementedError

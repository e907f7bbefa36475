"""Tensors that have a shape and a dtype, and no memory of their own."""

import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .version import find

_make_wrapper = find("Tensor._make_wrapper_subclass")
leaves_of = find("utils._pytree.tree_leaves")
map_instances = find("utils._pytree.tree_map_only")
without_torch_function = find("_C.DisableTorchFunctionSubclass")


class Wrapper(Tensor):
    """A tensor whose subclass defines ``__torch_dispatch__``, and so gets every ATen call."""

    __torch_function__ = find("_C._disabled_torch_function_impl")

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        return _make_wrapper(cls, shape, dtype=dtype, device=device)


class Operand(Wrapper):
    """A wrapper that the gate takes as a sparse operand."""

    def _serve(self, operator: str, *args: Any, **options: Any) -> Any:
        """Run a call of `ops`, which ``__torch_function__`` does not see."""
        raise NotImplementedError

    def _parts(self) -> Any:
        """Return its `Parts`, checked already and linked to autograd."""
        raise NotImplementedError

    def _finish(self, result: Any) -> Tensor:
        """Turn one sparse result of a call, `Parts` or a tensor, into the tensor to return."""
        raise NotImplementedError


class Traceable(Operand):
    """A wrapper that `torch.compile` takes apart into the tensors that it holds."""

    def _stable_hash_for_caching(self) -> str:
        """Describe this argument for the key under which a compiled graph is stored on disk.

        A graph reads an array that two arguments share from only one of them. PyTorch's key leaves
        that out, so this one numbers each array by where the compilation first met it.
        """
        names, context = self.__tensor_flatten__()  # type: ignore[attr-defined]
        described = [self.shape, self.requires_grad, context]
        for array in (getattr(self, name) for name in names):
            if (mode := getattr(array, "fake_mode", None)) is None:
                return uuid.uuid4().hex  # no compilation to count in, so match no stored graph
            numbers = vars(mode).setdefault("sparsefix_arrays", {})
            number, _ = numbers.setdefault(id(array), (len(numbers), array))
            layout = array.shape, array.stride(), array.storage_offset()
            flags = array.is_conj(), array.is_neg(), array.is_inference(), array.requires_grad
            described.append((number, array.dtype, array.device, layout, flags))
        return repr(described)

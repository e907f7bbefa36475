"""What PyTorch's modules and loaders use to copy, cast and batch a tensor."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from .library import parameters
from .version import find

COLLATE_FUNCTIONS = find("utils.data._utils.collate.default_collate_fn_map")
drop_cached_attributes = find("Tensor._clear_non_serializable_cached_data")

# Asked before ``a.data = b``, and by a module before it casts a parameter in that way.
SHALLOW_COPY_TEST = "aten::_has_compatible_shallow_copy_type"
parameters(SHALLOW_COPY_TEST)

# The method that casts or moves a module's tensors.
MODULE_CAST = "_apply"
find(f"nn.Module.{MODULE_CAST}")

_HOOKS = find("Tensor._backward_hooks"), find("Tensor._post_accumulate_grad_hooks")
_keys_of = find("_C._dispatch_keys")
_COMPRESSED, _PYTHON = find("_C.DispatchKey.SparseCsr"), find("_C.DispatchKey.Python")


def is_compressed(tensor: Tensor) -> bool:
    """Return True if it holds compressed arrays, without running any code of a subclass."""
    keys = _keys_of(tensor)
    return keys.has(_COMPRESSED) and not keys.has(_PYTHON)


def parameter_table(module: Module) -> Any:
    """Return the mapping that holds a module's parameters. A scripted module's is no dict."""
    return module._parameters


def reattach_hooks(tensor: Tensor) -> None:
    """Attach a tensor's hooks again after `swap_tensors`, which leaves them on its old contents."""
    for hooks in _HOOKS:
        if (found := hooks.__get__(tensor)) is not None:
            hooks.__set__(tensor, found)

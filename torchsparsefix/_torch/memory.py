"""Who else holds a tensor's memory, and whether anything has written to it."""

import contextlib
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from .version import find

_use_count, _handle = find("_C._storage_Use_Count"), find("UntypedStorage._cdata").__get__
_lazy_clone, _is_copy_on_write = find("_lazy_clone"), find("_C._is_cow_tensor")
_version = find("Tensor._version").__get__

# For each watched storage, an object that is replaced whenever watching begins again.
_TOKENS: "weakref.WeakKeyDictionary[torch.UntypedStorage, object]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def _users(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return int(_use_count(_handle(storage)))


_ALONE = _users(torch.empty(1, device="cpu"))


def has_other_users(tensor: Tensor) -> bool:
    """Return True if another tensor or a NumPy array is on the memory of `tensor`."""
    return _users(tensor) > _ALONE


def version_of(tensor: Tensor) -> int | None:
    """Return autograd's count of the writes to `tensor`, or None if it keeps no count."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):  # a loader writes to the shard
        tensor = tensor.to_local()
    return None if tensor.is_inference() else _version(tensor)


def watch(tensor: Tensor) -> None:
    """Let `stamp` notice the next write to a CPU tensor, even through ``.data`` or NumPy.

    A lazy clone marks the memory as copy-on-write. Once the clone is gone nothing is ever copied,
    but the mark stays until something asks for a pointer to write through. Memory that NumPy or
    another process can reach already cannot be watched.
    """
    with _LOCK:
        if not tensor.is_cpu or stamp(tensor) is not None or tensor.is_shared():
            return
        storage = tensor.untyped_storage()
        if storage.resizable() or not has_other_users(tensor):
            with contextlib.suppress(RuntimeError):  # memory that PyTorch did not allocate
                _TOKENS[storage] = object()
                _lazy_clone(tensor)


def stamp(tensor: Tensor) -> Any:
    """Return a value that stays equal while `tensor` is unchanged, or None if that is unknown.

    On a GPU it rests on autograd's count, which a write through ``.data`` passes by.
    """
    if tensor.is_cpu:
        token = _is_copy_on_write(tensor) and _TOKENS.get(tensor.untyped_storage())
        return (token, tensor.storage_offset(), tensor.shape, tensor.stride()) if token else None
    version = version_of(tensor)
    return None if version is None else (version, id(tensor), tensor.data_ptr(), tensor.shape)

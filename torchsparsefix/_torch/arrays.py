"""The raw arrays of sparse tensors, and tensors built on such arrays with no check or copy."""

from typing import Any

import torch
from torch import Tensor

from .library import quickest
from .version import MissingName, find

coo_indices, coo_values, entry_count, set_coalesced = (
    find(f"Tensor.{name}") for name in ("_indices", "_values", "_nnz", "_coalesced_")
)
base_of = find("Tensor._base").__get__
expand_pointers = find("_convert_indices_from_csr_to_coo")
compress_rows = find("_convert_indices_from_coo_to_csr")
assert_on_device = find("_assert_async")
unmarked_view = quickest("aten::_unsafe_view")  # for a tensor that nothing else holds
coalesce_unmasked = quickest("aten::_coalesce")  # its formula passes any gradient on as it is

_internal_overlap, _use_count = find("_debug_has_internal_overlap"), find("_C._storage_Use_Count")
_storage_handle = find("UntypedStorage._cdata").__get__
_coo = quickest("aten::_sparse_coo_tensor_unsafe")
_compressed = quickest("aten::_sparse_compressed_tensor_unsafe")


# The public constructors would switch the process's invariant checks while they run.
def new_coo(indices: Tensor, values: Tensor, shape: Any, is_coalesced: bool) -> Tensor:
    return _coo(indices, values, shape, is_coalesced=is_coalesced)  # type: ignore[no-any-return]


def new_compressed(
    pointers: Tensor, indices: Tensor, values: Tensor, shape: Any, layout: torch.layout
) -> Tensor:
    return _compressed(  # type: ignore[no-any-return]
        pointers, indices, values, shape, dtype=values.dtype, layout=layout, device=values.device
    )


def is_expanded(dense: Tensor) -> bool:
    """Return True if PyTorch can see that several elements share one address."""
    return not dense.is_contiguous() and _internal_overlap(dense) == 1


def _users(array: Tensor) -> int:
    storage = array.untyped_storage()
    return _use_count(_storage_handle(storage))  # type: ignore[no-any-return]


def _users_of_a_private_array() -> int:
    """Count who holds the values of a new sparse tensor, given one view of them.

    The count is an accident of PyTorch's. One too many, and `mul_` would overwrite values that the
    caller holds. So it is measured here, and checked against values that a dense tensor shares.
    """
    values = torch.ones(1, device="cpu")
    tensor = new_coo(torch.zeros(1, 1, dtype=torch.int64, device="cpu"), values, (1,), True)
    shared = _users(coo_values(tensor).detach())
    del values
    private = _users(coo_values(tensor).detach())
    if private != shared - 1:
        raise MissingName("a use count that shows who shares a storage")
    return private


with find("_C._DisableTorchDispatch")():  # the import may run under a fake mode
    _PRIVATE_USE_COUNT = _users_of_a_private_array()


def is_shared(array: Tensor) -> bool:
    """Return True if a dense tensor or NumPy uses a sparse tensor's array, given one view of it."""
    return _users(array) > _PRIVATE_USE_COUNT or not array.untyped_storage().resizable()

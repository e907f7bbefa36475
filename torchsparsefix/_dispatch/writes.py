"""Atomic writes to a sparse tensor's arrays, and the tests for overlap that come before them."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import Parts
from .._layouts.tensors import compressed_arrays, put_together, with_own_pattern
from .._primitives.pattern import packed_copy
from .._torch.arrays import coo_indices, coo_values, set_coalesced
from .._torch.library import Stock
from .._torch.state import without_autograd

step = functools.partial
Step = functools.partial[Any]

OVERLAP = (
    "unsupported operation: more than one element of the written-to tensor refers to a single "
    "memory location. Please clone() the tensor before performing the operation."
)

# Stock's sum of a compressed tensor with itself is the one call that gives `out` other arrays.
_ADD_OUT = {
    device: Stock("aten::add.out", f"SparseCsr{device.upper()}") for device in ("cpu", "cuda")
}
# Ours would run Python between the steps of a write.
_COPY = {device: Stock("aten::copy_", f"SparseCsr{device.upper()}") for device in ("cpu", "cuda")}


def uninterrupted(*steps: Step) -> None:
    """Run native calls with no bytecode between them, so Ctrl-C cannot stop a write halfway."""
    collections.deque(map(functools.partial.__call__, steps), maxlen=0)


def overlaps_itself(array: Tensor) -> bool:
    if array.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(array.stride(), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def extent(array: Tensor) -> tuple[int, int]:
    """Return the address of the first byte, and of the one after the last."""
    steps = sum(s * (size - 1) for s, size in zip(array.stride(), array.shape, strict=True))
    start = array.data_ptr()
    return start, start + ((steps + 1) * array.itemsize if array.numel() else 0)


def intersect(a: Tensor, b: Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = extent(a), extent(b)
    return max(a_start, b_start) < min(a_end, b_end)


def replace_coo(out: Tensor, parts: Parts) -> None:
    """Give a COO tensor the arrays of `parts`, in one step that allocates nothing."""
    if out.is_inference() == torch.is_inference_mode_enabled():
        out.data = put_together(with_own_pattern(parts))
        return
    with torch.inference_mode(out.is_inference()), torch.no_grad():
        parts.pattern.is_fresh = False
        out.data = put_together(with_own_pattern(parts.with_values(packed_copy(parts.values))))


def _can_set(*arrays: Tensor) -> bool:
    return all(x.is_inference() == torch.is_inference_mode_enabled() for x in arrays)


def own_indices(out: Tensor, parts: Parts) -> None:
    """Give a COO tensor a copy of its indices. Its `.data` and its `detach()` stay its aliases."""
    with without_autograd():
        if not _can_set(indices := coo_indices(out)):
            return replace_coo(out, parts)
        indices.set_(packed_copy(indices))


def fill_coo(out: Tensor, parts: Parts) -> None:
    """Fill an empty COO tensor so that, as in stock, its `.data` and `detach()` change too."""
    with without_autograd():
        indices, values = coo_indices(out), coo_values(out)
        if not _can_set(indices, values):
            return replace_coo(out, parts)
        new = put_together(with_own_pattern(parts))
        uninterrupted(
            step(indices.set_, coo_indices(new)),
            step(values.set_, coo_values(new)),
            step(set_coalesced, out, parts.is_flagged),
        )


def _require_writable(arrays: Sequence[Tensor], first: int) -> None:
    for position in range(first, len(arrays)):
        array = arrays[position]
        if overlaps_itself(array) or any(intersect(array, other) for other in arrays[:position]):
            raise RuntimeError(OVERLAP)


def values_steps(out: Tensor, values: Tensor) -> list[Step]:
    """Return the steps that overwrite a compressed tensor's values."""
    arrays = compressed_arrays(out)
    _require_writable(arrays, 2)
    return [step(arrays[2].copy_, values.reshape(arrays[2].shape))]


def _end(array: Tensor, count: int) -> int:
    return (int(array.storage_offset()) + count) * array.itemsize


def _require_room(old: Tensor, new: Tensor) -> None:
    storage = old.untyped_storage()
    is_fixed = not storage.resizable() or (old.is_cpu and storage.is_shared())
    if is_fixed and _end(old, new.numel()) > storage.nbytes():
        raise RuntimeError(
            f"the destination needs arrays of {new.numel()} elements, but its own have "
            f"{old.numel()} and cannot be resized; clone() it first"
        )


def _spreads(old: Tensor, new: Tensor) -> bool:
    """Return True if resizing `old` would make it cover other parts of its storage."""
    if old.shape == new.shape:
        return False
    reach = min(_end(old, new.numel()), old.untyped_storage().nbytes())
    return not old.is_contiguous() or _end(old, old.numel()) < reach


def _resized(old: Tensor, new: Tensor) -> Tensor:
    """Return what `old` will be once it is resized. Growing a storage keeps its contents."""
    if old.shape == new.shape:
        return old
    storage = old.untyped_storage()
    if _end(old, new.numel()) > storage.nbytes():
        storage.resize_(_end(old, new.numel()))
    return old.as_strided((new.numel(),), (1,)).view(new.shape)


def pattern_steps(
    out: Tensor, result: Tensor, is_shared: Sequence[bool], is_unsorted: bool
) -> list[Step]:
    """Allocate, and return the steps that give a compressed tensor another pattern and values.

    The tensor keeps its arrays, unless they are empty, or that would overwrite a neighbour's memory
    or reorder columns that another tensor uses. `is_shared` says which arrays another tensor uses.
    """
    old, new = compressed_arrays(out), compressed_arrays(result)
    is_empty = old[1].numel() == 0  # one empty array often stands in several tensors
    if not is_empty:
        _require_writable(old, 0)
        for before, after in zip(old, new, strict=True):
            _require_room(before, after)
    spread = map(_spreads, old, new)
    if is_empty or (is_unsorted and is_shared[1]) or any(map(bool.__and__, spread, is_shared)):
        stock, copy = _ADD_OUT[out.device.type], _COPY[out.device.type]
        own = result.clone()
        return [
            step(stock.boxed, stock.keys, own, own, alpha=0, out=out),
            step(copy.boxed, copy.keys, out, result),
        ]
    targets = list(map(_resized, old, new))
    copies = [step(target.copy_, array) for target, array in zip(targets, new, strict=True)]
    return [step(out.resize_as_sparse_, result), *copies]

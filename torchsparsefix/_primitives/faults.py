"""Says what is wrong with an invalid pattern: the array, the position, the value and the bound."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _first(name: str, array: Tensor, wrong: Tensor) -> tuple[str, list[int]]:
    position = wrong.nonzero()[0].tolist()
    return f"{name}{position} is {int(array[tuple(position)])}", position


def coordinate_fault(indices: Tensor, shape: Sequence[int]) -> str | None:
    if indices.dim() != 2 or indices.shape[0] != len(shape) or indices.dtype != torch.int64:
        return (
            f"indices must be int64 of shape ({len(shape)}, entries), "
            f"not {indices.dtype} of shape {tuple(indices.shape)}"
        )
    wrong = (indices < 0) | (indices >= indices.new_tensor(shape)[:, None])
    if not wrong.any():
        return None
    found, (dim, _) = _first("indices", indices, wrong)
    return f"{found}, out of bounds for dimension {dim} of size {shape[dim]}"


def compressed_fault(
    pointers: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    names: tuple[str, str] = ("pointers", "indices"),
) -> str | None:
    """`pointers` and `indices` may have leading batch dimensions."""
    if not {pointers.dtype, indices.dtype} <= {torch.int32, torch.int64}:
        return (
            f"{names[0]} and {names[1]} must be int32 or int64, "
            f"not {pointers.dtype} and {indices.dtype}"
        )
    expected = (*indices.shape[:-1], shape[0] + 1)
    if indices.dim() == 0 or pointers.shape != expected:
        return f"{names[0]} has shape {tuple(pointers.shape)}, but must have shape {expected}"
    count = indices.shape[-1]
    slot = torch.arange(shape[0] + 1, device=pointers.device)
    for wrong, reason in (
        ((slot == 0) & (pointers != 0), "but must be 0"),
        ((pointers < 0) | (pointers > count), f"out of bounds for {count} entries"),
        ((slot == shape[0]) & (pointers != count), f"but must be {count}, the number of entries"),
    ):
        if wrong.any():
            return f"{_first(names[0], pointers, wrong)[0]}, {reason}"
    wrong = (slot > 0) & (pointers < pointers.roll(1, -1))
    if wrong.any():
        found, (*batch, last) = _first(names[0], pointers, wrong)
        return f"{found}, less than the {int(pointers[(*batch, last - 1)])} before it"
    wrong = (indices < 0) | (indices.long() >= shape[1])
    if wrong.any():
        return f"{_first(names[1], indices, wrong)[0]}, out of bounds for size {shape[1]}"
    return None


def pattern_fault(pointers: Tensor | None, indices: Tensor, shape: Sequence[int]) -> str | None:
    if pointers is None:
        return coordinate_fault(indices, shape)
    if pointers.dtype != indices.dtype:
        return "pointers and indices must be both int32 or both int64"
    return compressed_fault(pointers, indices, shape)

"""Invalid arguments for the primitives, made from valid ones."""

import torch


def replaced(arguments, slot, item):
    return (*arguments[:slot], item, *arguments[slot + 1 :])


def with_element(tensor, position, value):
    changed = tensor.clone()
    changed[position] = value
    return changed


def broken(pointers, indices, shape):
    """Yields (offset among the three arguments, an invalid replacement)."""
    count, limits = indices.shape[-1], torch.iinfo(indices.dtype)
    for number, entry in enumerate({0, count // 2, count - 1} if indices.numel() else ()):
        for dim in {0, len(shape) - 1} if pointers is None else (1,):
            position = (dim, entry) if pointers is None else entry
            for value in (-1, shape[dim], (limits.min, limits.max)[number % 2]):
                if value < 0 or shape[dim] <= value <= limits.max:
                    yield 1, with_element(indices, position, value)
    if pointers is None:
        yield 1, indices.int()
        yield 1, indices.new_zeros(len(shape) + 1, count)
        return
    middle = shape[0] // 2
    faults = [(0, 1), (-1, count + 1), (-1, count - 1), (middle, -1), (middle, limits.max)]
    if middle > 0 and pointers[middle + 1] < count:
        faults.append((middle, count))
    for position, value in faults:
        yield 0, with_element(pointers, position, value)
    yield 0, pointers[:-1]
    yield 0, pointers.short()

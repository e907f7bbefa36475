"""Runs a program's lines, and reads its live tensors with no sparse operator.

Arrays are read as lists. `numpy()` would make their storage unresizable, which programs notice.
"""

import functools
from typing import NamedTuple

import torch

from . import vocabulary

_TOLERANCE = 2e-5


class Line(NamedTuple):
    code: str
    twin: str  # for dense tensors
    step: str = "an input"


class Reading(NamedTuple):
    """A tensor's shape, dtype and need of a gradient; its elements; and how it is stored."""

    facts: tuple
    elements: list
    form: tuple


def _flat(tensor):
    numbers = tensor.tolist()
    for _ in range(tensor.dim() - 1):
        numbers = [number for row in numbers for number in row]
    return numbers if tensor.dim() else [numbers]


def _coo_positions(tensor):
    values, starts = tensor._values(), [0] * tensor._nnz()
    indices = tensor._indices().tolist()
    for size, row in zip(tensor.shape, indices, strict=False):
        if row and not 0 <= min(row) <= max(row) < size:
            raise ValueError(f"indices {indices} are out of bounds")
        starts = [start * size + index for start, index in zip(starts, row, strict=True)]
    if tensor.is_coalesced() and starts != sorted(set(starts)):
        raise ValueError(f"indices {indices} are flagged as coalesced")
    width = values.shape[1:].numel()
    return [start * width + offset for start in starts for offset in range(width)], values


def _compressed_positions(tensor):
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    pointers = (tensor.crow_indices() if by_rows else tensor.ccol_indices()).tolist()
    minors = (tensor.col_indices() if by_rows else tensor.row_indices()).tolist()
    values, (rows, columns) = tensor.values(), tensor.shape
    if tensor.dense_dim() or len(values) != len(minors):
        raise ValueError(f"values of shape {tuple(values.shape)} go with {len(minors)} indices")
    height, width = values.shape[1:] or (1, 1)
    majors = [i for i in range(len(pointers) - 1) for _ in range(pointers[i], pointers[i + 1])]
    pairs = list(zip(*((majors, minors) if by_rows else (minors, majors)), strict=True))
    if not all(0 <= i * height < rows and 0 <= j * width < columns for i, j in pairs):
        raise ValueError(f"pointers {pointers} or indices {minors} are out of bounds")
    block = [i * columns + j for i in range(height) for j in range(width)]
    return [i * height * columns + j * width + k for i, j in pairs for k in block], values


def read(tensor):
    """Raises ValueError if a sparse tensor's arrays are not valid."""
    facts, layout = (tuple(tensor.shape), tensor.dtype, tensor.requires_grad), tensor.layout
    if layout is torch.strided:
        return Reading(facts, _flat(tensor.resolve_conj()), ("torch.strided",))
    tensor = tensor.detach()
    positions, values = (_coo_positions if tensor.is_sparse else _compressed_positions)(tensor)
    elements = [0] * tensor.numel()
    for position, number in zip(positions, _flat(values.resolve_conj()), strict=True):
        elements[position] += number
    return Reading(facts, elements, (str(layout), tensor.sparse_dim(), tensor.dense_dim()))


def _close(got, want):
    bound = _TOLERANCE * max(1, *map(abs, want))
    return all(abs(a - b) <= bound for a, b in zip(got, want, strict=True))


def difference(got, want):
    """The first variable in which two states differ, and how. None if they agree."""
    for name in {**want, **got}:
        a, b = got.get(name), want.get(name)
        if a is None or b is None:
            return name, "is None" if a is None else "should be None"
        if a.facts != b.facts:
            return name, f"has shape, dtype and requires_grad {a.facts}, not {b.facts}"
        if a.elements != b.elements and not _close(a.elements, b.elements):
            return name, f"has other elements: {a.elements}, not {b.elements}"
    return None


@functools.lru_cache(maxsize=4096)
def _compiled(code):
    return compile(code, "<program>", "exec")


class World:
    """The variables of one run. Names that start with an underscore live on, but are not read."""

    def __init__(self, dense, lines=()):
        self.dense, self.variables = dense, {}
        self._globals = dict(vars(vocabulary))
        for line in lines:
            self.run(line)

    def run(self, line):
        exec(_compiled(line.twin if self.dense else line.code), self._globals, self.variables)

    def state(self):
        found = {}
        for name, value in self.variables.items():
            if isinstance(value, torch.Tensor) and name[0] != "_":
                found[name] = read(value)
                if (value.is_leaf or value.retains_grad) and value.grad is not None:
                    found[f"{name}.grad"] = read(value.grad)
        return found

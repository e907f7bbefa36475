"""Runs a program's lines, and reads its live tensors with no sparse operator."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from . import features, vocabulary

_TOLERANCE = 2e-5


class Line(NamedTuple):
    code: str
    twin: str  # for dense tensors
    step: str = "an input"


class Reading(NamedTuple):
    """A tensor's shape, dtype and need of a gradient; its elements; and how it is stored."""

    facts: tuple
    elements: np.ndarray  # flat
    form: tuple


def _array(tensor):
    """Copy first: `numpy()` makes a storage unresizable, which programs notice."""
    return tensor.detach().resolve_conj().resolve_neg().clone().numpy()


def _is_within(indices, bound):
    return not indices.size or (indices.min() >= 0 and indices.max() < bound)


def _coo_positions(tensor):
    values, indices = tensor._values(), _array(tensor._indices())
    starts = np.zeros(tensor._nnz(), np.int64)
    for size, row in zip(tensor.shape, indices, strict=False):
        if not _is_within(row, size):
            raise ValueError(f"indices {indices} are out of bounds")
        starts = starts * size + row
    if tensor.is_coalesced() and (starts[1:] <= starts[:-1]).any():
        raise ValueError(f"indices {indices} are flagged as coalesced")
    width = values.shape[1:].numel()
    return starts[:, None] * width + np.arange(width), values


def _compressed_positions(tensor):
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    pointers = _array(tensor.crow_indices() if by_rows else tensor.ccol_indices())
    minors = _array(tensor.col_indices() if by_rows else tensor.row_indices())
    values, (rows, columns) = tensor.values(), tensor.shape
    if tensor.dense_dim() or len(values) != len(minors):
        raise ValueError(f"values of shape {tuple(values.shape)} go with {len(minors)} indices")
    height, width = values.shape[1:] or (1, 1)
    if pointers[0] or pointers[-1] != len(minors):
        raise ValueError(f"pointers {pointers} go with {len(minors)} indices")
    majors = np.arange(len(pointers) - 1).repeat(pointers[1:] - pointers[:-1])
    i, j = (majors, minors) if by_rows else (minors, majors)
    if not (_is_within(i, rows // height) and _is_within(j, columns // width)):
        raise ValueError(f"pointers {pointers} or indices {minors} are out of bounds")
    block = [row * columns + column for row in range(height) for column in range(width)]
    return (i * height * columns + j * width)[:, None] + block, values


def read(tensor):
    """Return a tensor's reading. Raise ValueError if a sparse tensor's arrays are not valid."""
    facts, layout = (tuple(tensor.shape), tensor.dtype, tensor.requires_grad), tensor.layout
    elements = np.zeros(tensor.numel(), complex if tensor.is_complex() else float)
    if layout is torch.strided:
        return Reading(facts, elements + _array(tensor).ravel(), ("torch.strided",))
    tensor = tensor.detach()
    positions, values = (_coo_positions if tensor.is_sparse else _compressed_positions)(tensor)
    np.add.at(elements, positions.ravel(), _array(values).ravel())
    return Reading(facts, elements, (str(layout), tensor.sparse_dim(), tensor.dense_dim()))


def _close(got, want):
    return (got == want).all() or abs(got - want).max() <= _TOLERANCE * max(1, abs(want).max())


def _text(reading):
    return np.array2string(reading.elements, max_line_width=1000, separator=", ", threshold=40)


def difference(got, want):
    """The first variable in which two states differ, and how. None if they agree."""
    for name in {**want, **got}:
        a, b = got.get(name), want.get(name)
        if a is None or b is None:
            return name, "is None" if a is None else "should be None"
        if a.facts != b.facts:
            return name, f"has shape, dtype and requires_grad {a.facts}, not {b.facts}"
        if not _close(a.elements, b.elements):
            return name, f"has other elements: {_text(a)}, not {_text(b)}"
    return None


@functools.lru_cache(maxsize=4096)
def _compiled(code):
    return compile(code, "<program>", "exec")


class World:
    """The variables of one run. Names that start with an underscore live on, but are not read."""

    def __init__(self, dense, lines=()):
        self.dense, self.variables = dense, {}
        self._globals = vars(vocabulary) | vars(features)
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
            elif isinstance(value, torch.nn.Module):  # which is read by what it does
                with torch.no_grad():
                    found[f"matrix_of({name})"] = read(features.matrix_of(value))
        return found

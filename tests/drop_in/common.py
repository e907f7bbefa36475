"""Small matrices in every layout, and the arrays that they are made of."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchsparsefix

from ..support.samples import BSC, BSR, COO, CSC, CSR

COMPRESSED = [CSR, CSC, BSR, BSC]
LAYOUTS = [COO, *COMPRESSED]
SIDE = 6

_ELEMENTS = [
    [7, 0, 0, -2, 0, 1],
    [0, 0, 3, 0, 0, 0],
    [0, 0, 0, 0, 0, 0],
    [-4, 6, 0, 0, 0, 0],
    [0, 5, 0, 0, -1, 8],
    [2, 0, 0, 0, 0, 0],
]


def over(name, choices):
    """Parametrizes a test over layouts or dtypes, or over a dictionary's values by their keys."""
    names = [c if isinstance(c, str) else re.sub("torch.(sparse_)?", "", str(c)) for c in choices]
    values = list(choices.values()) if isinstance(choices, dict) else choices
    return pytest.mark.parametrize(name, values, ids=names)


def in_mode(call):
    return torchsparsefix.sparse_mode()(call)


def dense(dtype=torch.float32, device="cpu"):
    """Not symmetric, with an empty row, an empty block, and negative elements."""
    matrix = torch.tensor(_ELEMENTS, device=device).to(dtype)
    return matrix * (2 - 1j) if dtype.is_complex else matrix


def features(dtype=torch.float32, device="cpu", width=3):
    return (torch.arange(SIDE * width, device=device).view(SIDE, width) % 5 - 1).to(dtype)


def to_layout(matrix, layout):
    return matrix.to_sparse(layout=layout, blocksize=(2, 2) if layout in (BSR, BSC) else None)


def sparse(layout, dtype=torch.float32, device="cpu"):
    return to_layout(dense(dtype, device), layout)


def indices_of(a):
    if a.layout is COO:
        return [a._indices()]
    if a.layout in (CSR, BSR):
        return [a.crow_indices(), a.col_indices()]
    return [a.ccol_indices(), a.row_indices()]


def values_of(a):
    return a._values() if a.layout is COO else a.values()


def build(layout, indices, values, **flags):
    """A matrix on these very arrays."""
    shape = SIDE, SIDE
    if layout is COO:
        return torch.sparse_coo_tensor(*indices, values, shape, device=values.device, **flags)
    return torch.sparse_compressed_tensor(
        *indices, values, shape, layout=layout, device=values.device
    )


def unsorted_arrays(layout, dtype=torch.float32, device="cpu"):
    """The arrays of `dense()`, with the entries of each row (or column, or all) back to front."""
    a = sparse(layout, dtype, device)
    if layout is COO:
        return [a._indices().flip(1)], a._values().flip(0)
    pointers, minors = indices_of(a)
    order = torch.cat(
        [part.flip(0) for part in torch.arange(a._nnz()).split(pointers.diff().tolist())]
    )
    return [pointers.clone(), minors[order]], a.values()[order]


def assert_stands_for(got, want):
    torch.testing.assert_close(got.detach().to_dense(), want.detach())


def run_python(source):
    """What a fresh interpreter prints. It must end well, and print no error."""
    command = [sys.executable, "-W", "ignore", "-c", source]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), f"status {done.returncode}\n{done.stderr}"
    return done.stdout


def run_apart(function):
    """Calls a module's function in a fresh interpreter, where a crash fails one test."""
    run_python(f"import {function.__module__} as module; module.{function.__name__}()")

"""Any case of the grid on a larger shape, with the same few entries in its corner.

The grid's matrices have sides of 4 and 6, and its vectors 5. Those sizes are multiplied by a
scale; batches and widths of 2 or 3 stay. Which of the other arguments must grow with them depends
on the operator, so each has a few ways to grow, and a small scale shows which ways fit together.
"""

import functools
import itertools

import torch

from ..support.samples import BSC, COO, CSC, arrays
from .grid import is_sparse

SIDES = (4, 5, 6)


def _growing_dims(shape):
    return [dim for dim in range(len(shape))[-2:] if shape[dim] in SIDES]


def _grown_shape(shape, dims, scale):
    return [size * scale if dim in dims else size for dim, size in enumerate(shape)]


def _with_empty_lines(pointers, scale):
    added = (pointers.shape[-1] - 1) * (scale - 1)
    return torch.cat([pointers, pointers[..., -1:].expand(*pointers.shape[:-1], added)], -1)


def _tiled(dense, dims, scale):
    return dense.repeat([scale if dim in dims else 1 for dim in range(dense.dim())])


def _sparse(tensor, scale):
    *indices, values = arrays(tensor)
    sparse_shape = tensor.shape[: tensor.dim() - tensor.dense_dim()]
    dims = _growing_dims(sparse_shape)
    shape = _grown_shape(tensor.shape, dims, scale)
    if tensor.layout is COO:
        return torch.sparse_coo_tensor(*indices, values, shape, is_coalesced=tensor.is_coalesced())
    if len(sparse_shape) - (1 if tensor.layout in (CSC, BSC) else 2) in dims:
        indices[0] = _with_empty_lines(indices[0], scale)
    return torch.sparse_compressed_tensor(*indices, values, shape, layout=tensor.layout)


def _ways(value):
    """List functions from a scale to a larger `value`. A dense matrix grows along one side."""
    unchanged = [lambda scale: value]
    if is_sparse(value):
        return [functools.partial(_sparse, value)]
    if isinstance(value, torch.Tensor):
        ways = [functools.partial(_tiled, value, [dim]) for dim in _growing_dims(value.shape)]
        may_be_pointers = (
            value.dtype in (torch.int32, torch.int64) and value.dim() and value.numel()
        )
        return (
            ways + unchanged + [functools.partial(_with_empty_lines, value)] * bool(may_be_pointers)
        )
    if isinstance(value, list | tuple) and value and all(type(x) is int for x in value):
        sides = [lambda scale: [x * scale if x in SIDES else x for x in value]]
        return sides + unchanged + [lambda scale: [x * scale for x in value]]
    if isinstance(value, list | tuple):
        return [
            lambda scale, ways=ways: type(value)(way(scale) for way in ways)
            for ways in itertools.product(*map(_ways, value))
        ]
    return unchanged


def enlargements(arguments):
    """List functions from a scale to larger arguments, the likeliest to fit together first."""
    return _ways(list(arguments))

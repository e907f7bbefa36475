"""Takes sparse tensors apart into `Parts` and puts them together again, outside autograd."""

import math

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.backends import is_gpu, switches
from .._primitives.facts import FLAGGED, VALID
from .._primitives.fast_paths import assemble
from .._primitives.pattern import Pattern
from .._torch.arrays import assert_on_device, coo_indices, coo_values, new_compressed, new_coo
from .._torch.state import is_below_autograd, without_autograd
from .parts import BLOCKED, BY_COLUMNS, COO, CSC, CSR, DTYPES, INT32_MAX, Parts, Shape, Unsupported

_INDEX_DTYPES = {torch.int32, torch.int64}
_NATIVE_LAYOUTS = {COO: 0, CSR: 1, CSC: 2}  # as in csrc/cpu/fast_paths/sparse_tensors.cpp


def compressed_arrays(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of a compressed tensor's pointers, indices and values."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    try:
        if tensor.layout in BY_COLUMNS:
            return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    except RuntimeError:  # autograd cannot tie an array from inference mode to an ordinary tensor
        if is_below_autograd():
            raise
        with without_autograd():
            return compressed_arrays(tensor)


def compressed_grid(layout: torch.layout, shape: Shape, indices: Tensor, values: Tensor) -> Shape:
    """Return one batch's shape in blocks, compressed dimension first. Raise if `values` misfits."""
    batch_dim = indices.dim() - 1
    if batch_dim < 0 or len(shape) < batch_dim + 2 or indices.shape[:-1] != shape[:batch_dim]:
        raise RuntimeError(
            f"indices of shape {tuple(indices.shape)} do not fit a tensor of shape {tuple(shape)}"
        )
    rows, cols, *dense = shape[batch_dim:]
    block: Shape = ()
    if layout in BLOCKED:
        block = tuple(values.shape[batch_dim + 1 : batch_dim + 3])
        if len(block) < 2 or 0 in block or rows % block[0] or cols % block[1]:
            raise RuntimeError(f"values has blocks of {block}, which do not tile {rows} x {cols}")
        rows, cols = rows // block[0], cols // block[1]
    expected = (*indices.shape, *block, *dense)
    if values.shape != expected:
        raise RuntimeError(
            f"values has shape {tuple(values.shape)}, but must have shape {expected} "
            f"to go with {indices.shape[-1]} indices"
        )
    return (cols, rows) if layout in BY_COLUMNS else (rows, cols)


def take_apart(tensor: Tensor, may_wait: bool = False) -> Parts:
    """Return the tensor's arrays, uncopied. Their lengths are checked, but not their contents.

    With `may_wait`, a GPU raises for a bad batch instead of asserting. PyTorch's accessors are
    used from Python, since one native call that returns the three arrays takes twice as long.
    """
    layout, shape = tensor.layout, (*tensor.shape,)
    if tensor.dtype not in DTYPES:
        raise Unsupported(f"sparse tensors of {tensor.dtype} are not supported")
    if layout is COO:
        indices, facts = coo_indices(tensor), FLAGGED if tensor.is_coalesced() else 0
        pattern = Pattern(None, indices, shape[: indices.size(0)], facts)
        return Parts(COO, shape, pattern, coo_values(tensor), tensor)
    pointers, indices, values = compressed_arrays(tensor)
    if pointers.dtype is not indices.dtype and {pointers.dtype, indices.dtype} == _INDEX_DTYPES:
        pointers, indices = pointers.long(), indices.long()
    if len(shape) == 2 and values.dim() == 1 and values.shape == indices.shape:
        grid: Shape = shape if layout is CSR else shape[::-1]  # the commonest case by far
        if layout not in BLOCKED:
            return Parts(layout, shape, Pattern(pointers, indices, grid), values, tensor)
    grid = compressed_grid(layout, shape, indices, values)
    if indices.dim() == 1:
        return Parts(layout, shape, Pattern(pointers, indices, grid), values, tensor)
    pattern = _stack_batches(pointers, indices, grid, may_wait)
    return Parts(layout, shape, pattern, values.flatten(0, indices.dim() - 1), tensor)


def _stack_batches(pointers: Tensor, indices: Tensor, grid: Shape, may_wait: bool) -> Pattern:
    *batch, count = indices.shape
    fault = "the pointers of a batch do not span its entries"
    if pointers.shape != (*batch, grid[0] + 1) or pointers.dtype != indices.dtype:
        raise RuntimeError(fault)
    spans = ((pointers[..., 0] == 0) & (pointers[..., -1] == count)).all()
    if is_gpu(pointers) and not may_wait:
        assert_on_device(spans, fault)
    elif not spans:
        raise RuntimeError(fault)
    batches = math.prod(batch)
    if batches * count > INT32_MAX:
        pointers, indices = pointers.long(), indices.long()
    starts = torch.arange(batches + 1, dtype=pointers.dtype, device=pointers.device) * count
    inner = pointers.reshape(batches, grid[0] + 1)[:, :-1] + starts[:-1, None]
    stacked = torch.cat([inner.flatten(), starts[-1:]])
    return Pattern(stacked, indices.flatten(), (batches * grid[0], grid[1]))


def with_own_pattern(parts: Parts) -> Parts:
    """Return `parts` on index arrays that no other tensor uses, checked if they are on the CPU."""
    pattern = parts.pattern
    if not pattern.is_fresh:
        return parts.with_entries(calls.copy(pattern), parts.values)
    if not (pattern.facts & VALID or is_gpu(parts.values)):
        calls.validate(pattern)
    return parts


def new_tensor(parts: Parts) -> Tensor:
    """Build a tensor that takes over the values, on index arrays that no other tensor uses."""
    pattern, values, layout = parts.pattern, parts.values, _NATIVE_LAYOUTS.get(parts.layout)
    is_simple = layout == 0 or (layout and values.dim() == 1 and len(parts.shape) == 2)
    is_native = switches.are_fast_paths_open and type(values) is Tensor and values.is_cpu
    if not (is_simple and is_native and is_below_autograd()):
        return put_together(with_own_pattern(parts))
    arrays = pattern.pointers, pattern.indices, values
    return assemble(layout, *arrays, parts.shape, pattern.facts, pattern.is_fresh)  # type: ignore[no-any-return]


def put_together(parts: Parts) -> Tensor:
    """Build a tensor that shares the arrays of `parts`. Its batches must have equal counts."""
    layout, shape, pattern, values = parts.layout, parts.shape, parts.pattern, parts.values
    pointers, indices = pattern.pointers, pattern.indices
    if pointers is None:
        return new_coo(indices, values, shape, bool(pattern.facts & FLAGGED))
    if len(shape) > 2 and (batch := parts.batch):
        batches = math.prod(batch)
        count = indices.shape[0] // max(batches, 1)
        side = layout in BY_COLUMNS
        rows = shape[len(batch) + side] // (parts.block or (1, 1))[side]
        windows = pointers.contiguous().as_strided((batches, rows + 1), (rows, 1))
        pointers = (windows - windows[:, :1]).reshape(*batch, rows + 1)
        indices = indices.reshape(*batch, count)
        values = values.reshape(*batch, count, *values.shape[1:])
    return new_compressed(pointers, indices, values, shape, layout)

"""What another tensor holds at the positions that some parts store."""

import math

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.indexing import ravel
from .._primitives.recording import is_tracked
from .convert import convert
from .elements import elements, with_dims
from .parts import CSR, Parts

# Up to this many elements, an expanded tensor may as well have a gradient of its own.
_SMALL = 1 << 22


def _unexpanded(dense: Tensor) -> Tensor:
    """An expanded view, taken again from its base with size 1 where it repeats.

    Its gradient then has the base's size. The gradient of `sum` is such a view.
    """
    base, node = dense._base, dense.grad_fn
    if base is None or node is None or node.name() != "ExpandBackward0" or dense.retains_grad:
        return dense
    bits = [(x.dtype, x.is_conj(), x.is_neg(), x.requires_grad) for x in (base, dense)]
    if bits[0] != bits[1]:
        return dense
    sizes = [size if step else 1 for size, step in zip(dense.shape, dense.stride(), strict=True)]
    return base.as_strided(sizes, dense.stride(), dense.storage_offset())


def sample_dense(dense: Tensor, parts: Parts) -> Tensor:
    """A tensor that broadcasts with `parts.values`. `dense` broadcasts to the parts' shape."""
    if dense.numel() > _SMALL and is_tracked(dense):
        dense = _unexpanded(dense)
    dense = dense[(None,) * (len(parts.shape) - dense.dim())]
    sparse_dim = dense.dim() - parts.dense_dim
    varying = [dim for dim in range(sparse_dim) if dense.shape[dim] != 1]
    tail = dense.shape[sparse_dim:]
    if not varying:
        return dense.reshape(with_dims(tail, parts.values.dim()))
    if parts.layout is CSR and varying == [sparse_dim - 1]:
        coords = parts.validated().pattern.indices.long()[None]
    else:
        coords = elements(parts).pattern.indices
        coords = coords if len(varying) == sparse_dim else coords[varying]
    sizes = [dense.shape[dim] for dim in varying]
    dense = dense.view(*sizes, *tail)
    if dense.is_contiguous() or is_tracked(dense):
        found = calls.gather(dense.reshape(math.prod(sizes), *tail), ravel(coords, sizes))
    else:
        found = dense[tuple(coords)]  # an expanded tensor may be far too large to copy
    return found.reshape(parts.values.shape[0], *parts.block, *tail)


def sample_sparse(source: Parts, parts: Parts) -> Tensor:
    """A new tensor shaped like `parts.values`, from parts of the same shape in any format."""
    source = convert(source, parts.format)
    same = source.pattern.indices.shape == parts.pattern.indices.shape and all(
        ours is None or theirs is None or torch.equal(ours, theirs)
        for ours, theirs in zip(parts.pattern[:2], source.pattern[:2], strict=True)
    )
    source = source.validated()
    if same and source.is_canonical:
        return source.values.clone()
    source = source.canonical()
    return calls.sample(source.pattern, source.values, parts.pattern)

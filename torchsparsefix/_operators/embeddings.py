"""The sparse gradients of `nn.Embedding` and `nn.EmbeddingBag`.

Only tables with ``sparse=True`` reach these operators, so dense code pays nothing for them.
"""

import functools

import torch
from torch import Tensor

from .._autograd.tensors import wrap
from .._dispatch.overrides import OTHERS, Override
from .._dispatch.record import AUTOGRAD_KEYS, operator
from .._layouts.parts import HALVES, Unsupported, from_coordinates
from .._layouts.tensors import put_together
from .._primitives import fast_paths
from .._primitives.backends import is_gpu, switches
from .._primitives.pattern import packed_copy
from .._primitives.schemas import LIBRARY
from .._torch.arrays import coo_indices, coo_values, new_coo
from .._torch.library import Stock, quickest
from .._torch.state import hide_from_compiler, is_tracked
from .._torch.subclass import without_torch_function

LIBRARY.define(
    "_bag_gradient(Tensor grad, Tensor ids, Tensor bags, Tensor? weights, int rows, int padding, "
    "bool by_frequency) -> (Tensor, Tensor)"
)
_BAG_GRADIENT = quickest("sparsefix::_bag_gradient")
_BAG_BACKWARD = "aten::_embedding_bag_sparse_backward"
_MEAN = 1  # ATen's number for ``mode="mean"``
_DTYPES = torch.float32, torch.float64, *HALVES


def _divided_by_frequency(values: Tensor, ids: Tensor) -> Tensor:
    """Divide the row of each lookup by the number of lookups with its id."""
    _, slots, counts = ids.reshape(-1).unique(return_inverse=True, return_counts=True)
    wide = torch.promote_types(values.dtype, torch.float32)  # which holds large counts
    return (values / counts[slots, None].to(wide)).to(values.dtype)


def _fast_path(grad: Tensor, ids: Tensor, rows: int, padding: int, scaled: bool) -> Tensor | None:
    return None if padding != -1 or scaled else fast_paths.embedding_gradient(grad, ids, rows)


@operator(
    "embedding_gradient",
    aten=["embedding_sparse_backward"],
    fast={"embedding_sparse_backward": _fast_path},
    keys=AUTOGRAD_KEYS,
    creates=True,
    title="The gradient of a sparse embedding",
)
def embedding_gradient(
    grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    """Make a gradient with an entry for each lookup, in arrays that nothing else uses.

    Stock's values are a view of `grad`, which two tables whose outputs are added both get.
    `GradScaler` and clipping write into the values, and would change those shared ones twice.
    Stock copies them itself where there is padding, and refuses `by_frequency`.
    """
    if not isinstance(grad, Tensor) or not (by_frequency or (padding == -1 and grad.numel())):
        raise Unsupported
    values, ids = grad.reshape(ids.numel(), grad.size(-1)), ids.reshape(-1)
    if padding != -1:
        values, ids = values[ids != padding], ids[ids != padding]
    values = _divided_by_frequency(values, ids) if by_frequency else packed_copy(values)
    parts = from_coordinates(ids[None].to(torch.int64, copy=True), values, (rows,))
    return wrap(parts) if is_tracked(values) else put_together(parts)


@hide_from_compiler
def _bag_gradient(
    stock: Stock,
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    bags: Tensor,
    bag_sizes: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    """Multiply the transposed matrix of lookups by `grad`, which gives each row once.

    Stock writes a row for each lookup, and leaves their sum to the optimizer. That is the reference
    here, and serves a GPU.
    """
    with without_torch_function():
        is_native = switches.are_fast_paths_open and not is_gpu(grad) and grad.dtype in _DTYPES
        if not (is_native and grad.numel() and ids.numel()):
            out: Tensor = stock(
                grad, ids, offsets, bags, bag_sizes, rows, False, mode, weights, padding
            )
            if not by_frequency:
                return out
            found = coo_indices(out)
            return new_coo(found, _divided_by_frequency(coo_values(out), found), out.shape, False)
        dtype = grad.dtype
        if dtype in HALVES:
            grad, weights = grad.float(), None if weights is None else weights.float()
        if mode == _MEAN:
            grad = grad / bag_sizes[: len(grad), None].clamp_min(1)
        lookups = ids[None].long(), bags.long(), weights
        try:
            found, sums = _BAG_GRADIENT(grad, *lookups, rows, padding, by_frequency)
        except RuntimeError:
            if bags.numel() and bags.max() >= len(grad):  # stock raises this type too
                raise IndexError("the last offset of the bags must be the count of ids") from None
            raise
        return new_coo(found, sums.to(dtype), (rows, grad.shape[1]), True)


for _key in ("CPU", "CUDA"):
    OTHERS.append(
        Override(_BAG_BACKWARD, _key, lambda stock: functools.partial(_bag_gradient, stock))
    )
    # Autograd differentiates stock's kernel only while no device has one of its own.
    OTHERS.append(Override(_BAG_BACKWARD, f"Autograd{_key}", lambda stock: stock.boxed))

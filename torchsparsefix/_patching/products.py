"""ATen's matrix products. PyTorch's own derivative formulas run above these kernels."""

import threading
import warnings

import torch
from torch import Tensor

from .._layouts.parts import is_sparse
from ..ops._matmul import addmm, matmul, require_dims
from ..ops._operands import Number, common_dtype
from .destination import require_fit, store
from .table import override

_LARGE_GRADIENT_BYTES = 1 << 30
_warned = threading.Event()


def _warn_of_dense_gradient(a: Tensor, b: Tensor) -> None:
    if not (a.requires_grad or b.requires_grad) or _warned.is_set() or not torch.is_grad_enabled():
        return
    for operand, other in ((a, b), (b, a)):
        size = operand.numel() * operand.itemsize
        dense_gradient = operand.requires_grad and is_sparse(operand) and not is_sparse(other)
        if dense_gradient and size > _LARGE_GRADIENT_BYTES:
            _warned.set()
            warnings.warn(
                f"The gradient of this product's sparse {tuple(operand.shape)} operand will be a "
                f"dense tensor of {size / 2**30:.1f} GiB. For a gradient at the stored entries "
                "only, use torch.sparse.mm, torchsparsefix.ops.spmm or "
                "`with torchsparsefix.sparse_mode():`.",
                stacklevel=4,
            )


def _register(name: str, added: str | None, dims: tuple[int, int]) -> None:
    """The overrides of a product, and of the operator that adds a tensor to it."""

    def product(a: Tensor, b: Tensor) -> Tensor:
        require_dims(name, a, b, dims)
        _warn_of_dense_gradient(a, b)
        return matmul(a, b, common_dtype(a, b))

    def product_out(a: Tensor, b: Tensor, *, out: Tensor) -> Tensor:
        common_dtype(a, out)
        return _store(out, product(a, b), ())

    def total(c: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
        require_dims(name, a, b, dims)
        _warn_of_dense_gradient(a, b)
        return addmm(c, a, b, common_dtype(c, a, b), beta, alpha)

    def total_out(c: Tensor, a: Tensor, b: Tensor, *, out: Tensor, **scalars: Number) -> Tensor:
        common_dtype(a, out)
        return _store(out, total(c, a, b, **scalars), (c,))

    def total_(c: Tensor, a: Tensor, b: Tensor, **scalars: Number) -> Tensor:
        return total_out(c, a, b, out=c, **scalars)

    override(name)(product)
    override(f"{name}.out")(product_out)
    if added:
        override(added)(total)
        override(f"{added}.out")(total_out)
        override(f"{added}_")(total_)


def _store(out: Tensor, result: Tensor, operands: tuple[Tensor, ...]) -> Tensor:
    require_fit(out, operands, result.shape, result.dtype, is_sparse(result))
    return store(out, result)


_register("mm", "addmm", (2, 2))
_register("mv", "addmv", (2, 1))
_register("bmm", None, (3, 3))


@override("_sparse_sparse_matmul")
def sparse_sparse_matmul(a: Tensor, b: Tensor) -> Tensor:
    require_dims("mm", a, b, (2, 2))
    return matmul(a, b, common_dtype(a, b))

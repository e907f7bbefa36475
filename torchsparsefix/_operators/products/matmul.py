"""The product by `matmul`'s shape rules, with either side or both sparse, and `addmm`."""

import math

import torch
from torch import Tensor

from ..._autograd.tensors import with_separate_repeats
from ..._dispatch.promotion import Array, Number
from ..._dispatch.writes import intersect, overlaps_itself, step, uninterrupted
from ..._layouts.convert import convert
from ..._layouts.dense import densify
from ..._layouts.elements import broadcast_shapes, regroup, transposed
from ..._layouts.merge import union, widest_index_dtype
from ..._layouts.parts import COO, CSC, CSR, HALVES, Format, Parts, Shape
from ..._primitives import calls
from ..._primitives.backends import is_gpu
from ..._torch.state import is_tracked
from .sparse_dense import dense_sparse, is_few, matrix_times, sparse_dense, widened
from .sparse_sparse import sparse_sparse

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "amax", "amin": "amin"}
_REDUCTIONS |= {"max": "amax", "min": "amin"}  # stock PyTorch takes these too


def matmul(a: Array, b: Array, reduce: str = "sum", *, keep_csc: bool = False) -> Array:
    """Multiply operands of one dtype. A product of CSC matrices is CSR, unless `keep_csc`."""
    if reduce != "sum":
        if reduce not in _REDUCTIONS:
            raise RuntimeError(f"reduce must be 'sum', 'mean', 'amax' or 'amin', not {reduce!r}")
        reduce = _REDUCTIONS[reduce]
        a, b = _for_reduction(a, reduce), _for_reduction(b, reduce)
    result = _product(a, b, reduce)
    if not isinstance(result, Parts):
        return result
    assert isinstance(a, Parts) and isinstance(b, Parts)
    return convert(result, _format(a, b, result.shape, keep_csc)).canonical()


def _for_reduction(operand: Array, reduce: str) -> Array:
    """Sum the repeats of COO. Those of a compressed layout count separately, as in stock."""
    if not isinstance(operand, Parts):
        return operand
    if operand.layout is COO:
        return operand.canonical()
    return operand if reduce == "mean" else with_separate_repeats(operand)


def require_multipliable(a: Shape, b: Shape) -> None:
    """Raise as dense `matmul` does, unless operands of these shapes have a product."""
    if not (a and b):
        raise RuntimeError(
            f"both arguments to matmul need to be at least 1D, but they are {len(a)}D and {len(b)}D"
        )
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        shapes = " and ".join("x".join(map(str, shape)) for shape in (a, b))
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")


def _product(a: Array, b: Array, reduce: str) -> Array:
    """Multiply by `matmul`'s shape rules. A sparse result has new arrays, and no blocks."""
    if reduce == "sum" and type(a) is Parts and type(b) is not Parts and a.is_matrix:
        shape = b.shape
        if 0 < len(shape) <= 2 and shape[0] == a.shape[1]:
            return matrix_times(a, b)  # type: ignore[arg-type]
    require_multipliable(a.shape, b.shape)
    a_is_vector, b_is_vector = len(a.shape) == 1, len(b.shape) == 1
    left, right = a, b
    if a_is_vector:
        left = regroup(a, [[], [0]]) if isinstance(a, Parts) else a.unsqueeze(0)
    if b_is_vector:
        right = regroup(b, [[0], []]) if isinstance(b, Parts) else b.unsqueeze(1)
    if isinstance(left, Parts) and not isinstance(right, Parts):
        out = sparse_dense(left, right, reduce)
    elif isinstance(right, Parts) and not isinstance(left, Parts):
        out = dense_sparse(left, right, reduce)
    elif reduce != "sum":
        raise NotImplementedError(f"reduce='{reduce}' needs one sparse and one dense operand")
    elif isinstance(left, Parts) and isinstance(right, Parts):
        product = sparse_sparse(left, right)
        if a_is_vector or b_is_vector:
            dims = len(product.shape)
            dropped = {dims - 2 if a_is_vector else None, dims - 1 if b_is_vector else None}
            product = regroup(product, [[dim] for dim in range(dims) if dim not in dropped])
        return product
    else:
        out = torch.matmul(left, right)  # type: ignore[arg-type]
    if a_is_vector:
        out = out.squeeze(-2)
    return out.squeeze(-1) if b_is_vector else out


def _format(a: Parts, b: Parts, shape: Shape, keep_csc: bool) -> Format:
    """Choose the format of a sparse product: stock's where it has one, or else that of `a`."""
    if a.layout is COO or len(shape) < 2:
        return Format(COO)
    index_dtype = widest_index_dtype(a, b)
    if a.block:
        height, width = a.block[0], (b.block or a.block)[1]
        block = math.gcd(height, shape[-2]), math.gcd(width, shape[-1])
        return Format(a.layout, block, 0, index_dtype)
    as_stock = len(shape) == 2 and (b.layout is CSR or (b.layout is CSC and not keep_csc))
    return Format(CSR if as_stock else a.layout, (), 0, index_dtype)


def _coefficient(name: str, value: Number, dtype: torch.dtype) -> Number:
    """Convert `alpha` or `beta` as dense `addmm` does."""
    if dtype is torch.bool:
        return bool(value)
    if dtype.is_complex:
        return complex(value)
    if isinstance(value, complex):
        if value.imag:
            raise RuntimeError(f"{name} is complex, but the operands are {dtype}")
        value = value.real
    if dtype.is_floating_point:
        return float(value)
    torch.scalar_tensor(value, dtype=dtype, device="cpu")  # refuses one that overflows
    return int(value)


def addmm(c: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
    """Return ``beta * c + alpha * a @ b``, where ``beta=0`` ignores NaN in `c`.

    The result is sparse, in the format of `c`, if all three operands are.
    """
    dtype = c.dtype
    beta, alpha = _coefficient("beta", beta, dtype), _coefficient("alpha", alpha, dtype)
    if isinstance(c, Tensor) and (shape := _shape_if_few(c, a, b, beta, alpha)):
        out = c.new_empty(shape)
        _accumulate(out, c, a, b, beta, alpha)
        return out
    if dtype in HALVES and (beta, alpha) != (0, 1):  # round once
        c, a, b = c.to(torch.float32), *_widened(a, b)
    product = _product(a, b, "sum")
    if broadcast_shapes(c.shape, product.shape) != product.shape:
        raise RuntimeError(
            f"cannot add a tensor of shape {tuple(c.shape)} "
            f"to a product of shape {tuple(product.shape)}"
        )
    if isinstance(c, Parts) and isinstance(product, Parts):
        target = c.format._replace(index_dtype=widest_index_dtype(c, a, b))
        return scaled_sum(c, product, beta, alpha, target).to(dtype)
    out = _times(densify(product) if isinstance(product, Parts) else product, alpha)
    if beta or is_tracked(c.values if isinstance(c, Parts) else c):
        addend = densify(c) if isinstance(c, Parts) else c
        out = out.add_(addend, alpha=beta) if beta else out.add_(_times(addend, 0))
    elif isinstance(c, Parts):
        c.validated()
    return out.to(dtype)


def scaled_sum(c: Parts, product: Parts, beta: Number, alpha: Number, target: Format) -> Parts:
    """Return ``beta * c + alpha * product`` in the format `target`."""
    beta, alpha = _coefficient("beta", beta, c.dtype), _coefficient("alpha", alpha, c.dtype)
    product = convert(product.with_values(_times(product.values, alpha)), target)
    return union(c.with_values(_times(c.values, beta)), product)


def _widened(a: Array, b: Array) -> tuple[Array, Array]:
    """Cast half-precision factors to float32, without casting dense rows that no entry meets."""
    require_multipliable(a.shape, b.shape)
    if isinstance(a, Parts) and isinstance(b, Tensor):
        return widened(a, b)
    if isinstance(b, Parts) and isinstance(a, Tensor) and a.dim() == b.dim() == 2:
        right, left = widened(transposed(b), a.mT)
        return left.mT, transposed(right)
    return a.to(torch.float32), b.to(torch.float32)


def _times(tensor: Tensor, factor: Number) -> Tensor:
    """Scale a tensor. A factor of 0 annihilates NaN too, and keeps it in the autograd graph."""
    if factor == 0:
        return tensor.masked_fill(tensor.new_ones((), dtype=torch.bool), 0)
    return tensor if factor == 1 else tensor * factor


def _shape_if_few(
    c: Tensor | None, a: Array, b: Array, beta: Number, alpha: Number
) -> Shape | None:
    """Return the result's shape if it is best formed by adding to the few rows with entries."""
    sparse, dense, side = (a, b, 0) if isinstance(a, Parts) else (b, a, 1)
    if not (isinstance(sparse, Parts) and isinstance(dense, Tensor) and sparse.is_matrix):
        return None
    if dense.dim() != 2 or a.shape[1] != b.shape[0] or is_gpu(dense) or alpha == 0:
        return None
    shape, is_half = (a.shape[0], b.shape[1]), dense.dtype in HALVES
    rows = max(sparse.shape) if is_half else sparse.shape[side]  # which saves the casts too
    if not is_few(sparse, rows, shape[1 - side]) or (is_half and beta not in (0, 1)):
        return None
    if any(x is not None and is_tracked(x) for x in (c, sparse.values, dense)):
        return None
    return shape if c is None or broadcast_shapes(c.shape, shape) == shape else None


def _accumulate(
    out: Tensor, c: Tensor | None, a: Array, b: Array, beta: Number, alpha: Number
) -> None:
    """Set ``out = beta * c + alpha * a @ b``, for operands that `_shape_if_few` accepts."""
    sparse: Array
    if isinstance(a, Parts):
        target, sparse, dense, transpose = out, a, b, a.layout is CSC
    else:
        target, sparse, dense, transpose = out.mT, b, a.mT, b.layout is not CSC
    assert isinstance(sparse, Parts) and isinstance(dense, Tensor)
    values = sparse.values
    if not out.is_floating_point():
        values, alpha = _times(values, alpha), 1
    if c is out and beta == 1:
        start = []
    elif c is None or beta == 0:
        start = [step(out.zero_)]
    else:
        start = [
            step(out.copy_, c) if beta == 1 else step(torch.mul, c.expand_as(out), beta, out=out)
        ]
    if start:
        sparse.validated()
    pattern = sparse.pattern
    uninterrupted(
        *start,
        calls.spmm_add_step(target, pattern, values, dense, transpose=transpose, alpha=alpha),
    )


def addmm_into(
    out: Tensor, c: Array | None, a: Array, b: Array, beta: Number, alpha: Number
) -> bool:
    """Write a product of few entries straight into a dense `out`. Return True if it did."""
    if out.layout is not torch.strided or isinstance(c, Parts) or out.is_conj() or out.is_neg():
        return False
    beta, alpha = _coefficient("beta", beta, out.dtype), _coefficient("alpha", alpha, out.dtype)
    if out.shape != _shape_if_few(c, a, b, beta, alpha) or overlaps_itself(out):
        return False
    if c is not out or beta != 1:  # `out` is written before the operands are read
        arrays = [x.values if isinstance(x, Parts) else x for x in (a, b, c) if x is not None]
        if sum(intersect(out, x) for x in arrays) > (c is out):
            return False
    _accumulate(out, c, a, b, beta, alpha)
    return True

"""The products, masks and softmaxes that stock serves.

On the CPU stock's kernels for these trust the indices, so it keeps only its derivative formulas,
which run on our kernels, and the calls that follow no index.
"""

from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import COO, CSR, is_sparse
from .._primitives.backends import is_gpu
from .._primitives.vendor import BLAS_DTYPES
from .._torch.state import is_tracked
from .table import serves


@serves("softmax log_softmax", "Softmax of a constant COO tensor", "cuda/SoftMax.cu", gpu_only=True)
def _softmax(a: Tensor, dim: int, to_float: bool, *, out: None) -> bool:
    """Stock's gradient is wrong for a negative `dim`, and refuses a dense one."""
    is_real = a.dtype in (torch.float32, torch.float64) and not to_float
    return a.layout is COO and is_real and not is_tracked(a) and is_gpu(a)


def _has_sampling_kernel(a: Tensor, x: Tensor, y: Tensor) -> bool:
    is_csr = a.layout is CSR and a.dense_dim() == 0 and a.dtype in BLAS_DTYPES
    return is_csr and x.layout is y.layout is torch.strided


@serves("sampled_addmm", "The derivative formula of sampled_addmm for a learnable CSR matrix")
def _learnable_samples(a: Tensor, x: Tensor, y: Tensor, **options: Any) -> bool:
    """Stock hands `a` a dense gradient unmasked, which a program may use. It has no batches."""
    return is_tracked(a) and x.dim() == 2 and _has_sampling_kernel(a, x, y)


@serves("sampled_addmm", "sampled_addmm with CSR", "cuda/SparseBlas.cpp", gpu_only=True)
def _samples(a: Tensor, x: Tensor, y: Tensor, **options: Any) -> bool:
    if not _has_sampling_kernel(a, x, y):
        return False
    if is_tracked(x) or is_tracked(y):
        return x.dim() == 2
    return x.shape[:-2] == y.shape[:-2] and a.shape[:-2] in ((), x.shape[:-2])


@serves("sparse_mask", "The derivative formula of sparse_mask with a COO mask", "SparseTensor.cpp")
def _coo_mask(a: Tensor, mask: Tensor, *, out: None) -> bool:
    """From a mask of any other layout, the formula would make a dense one."""
    if a is mask or not is_sparse(mask):
        return True
    return mask.layout is COO and (a.layout is COO or not is_sparse(a))


@serves("coo_mask", "sparse_mask of a dense tensor, which is a product", "SparseTensor.cpp")
def _dense_under_a_mask(a: Tensor, mask: Tensor, *, out: None) -> bool:
    return a is mask or not (is_sparse(a) and is_sparse(mask))


@serves("sparse_mask", "sparse_mask of constant CSR", "SparseCsrTensorMath.cpp", gpu_only=True)
def _csr_mask(a: Tensor, mask: Tensor, *, out: None) -> bool:
    return a.layout is CSR and mask.layout is CSR and not is_tracked(a)

"""MKL's inspector-executor interface, from the `mkl` package, for float32 CSR matrices."""

import ctypes
import importlib.metadata
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_float, c_int, c_void_p

import torch
from torch import Tensor

# From mkl_service.h and mkl_spblas.h.
_LP64, _GNU_THREADS = 0, 3
_ZERO_BASED, _NOT_TRANSPOSED, _ROW_MAJOR = 0, 10, 101
_EXPECTED_CALLS = 100_000


class _Description(ctypes.Structure):
    _fields_ = [("type", c_int), ("mode", c_int), ("diagonal", c_int)]


_GENERAL = _Description(20, 42, 50)
_PRODUCT = c_int, c_float, c_void_p, _Description
_SIGNATURES = {
    "mkl_sparse_s_create_csr": (POINTER(c_void_p), *[c_int] * 3, *[c_void_p] * 4),
    "mkl_sparse_set_mv_hint": (c_void_p, c_int, _Description, c_int),
    "mkl_sparse_set_mm_hint": (c_void_p, c_int, _Description, c_int, c_int, c_int),
    "mkl_sparse_optimize": (c_void_p,),
    "mkl_sparse_s_mv": (*_PRODUCT, c_void_p, c_float, c_void_p),
    "mkl_sparse_s_mm": (*_PRODUCT, c_int, c_void_p, c_int, c_int, c_float, c_void_p, c_int),
    "mkl_sparse_destroy": (c_void_p,),
}


def load() -> ctypes.CDLL:
    """The library, on PyTorch's OpenMP threads.

    Its default is Intel's runtime, whose idle threads would spin beside PyTorch's for 200 ms.
    """
    files = importlib.metadata.files("mkl") or []
    path = next((file for file in files if file.name.startswith("libmkl_rt.so")), None)
    if path is None:
        raise ImportError("the mkl package has no libmkl_rt.so")
    library = ctypes.CDLL(str(path.locate()))
    library.MKL_Set_Interface_Layer(_LP64)
    if library.MKL_Set_Threading_Layer(_GNU_THREADS) != _GNU_THREADS:
        raise ImportError("MKL is in use already, with other threads than PyTorch's")
    for name, signature in _SIGNATURES.items():
        getattr(library, name).argtypes = signature
    return library


def _require(status: int) -> None:
    if status:
        raise RuntimeError(f"MKL returns status {status}")


class Handle:
    """A matrix optimised for dense operands of these widths, where 1 stands for a vector."""

    def __init__(self, library: ctypes.CDLL, csr: Tensor, widths: Sequence[int]) -> None:
        self._library, self._handle, self._rows = library, c_void_p(), csr.shape[0]
        # MKL goes on reading these.
        self._arrays = csr.crow_indices().int(), csr.col_indices().int(), csr.values()
        starts, columns, values = (array.data_ptr() for array in self._arrays)
        ends = starts + torch.int32.itemsize
        _require(
            library.mkl_sparse_s_create_csr(
                ctypes.byref(self._handle), _ZERO_BASED, *csr.shape, starts, ends, columns, values
            )
        )
        weakref.finalize(self, library.mkl_sparse_destroy, self._handle)
        matrix = self._handle, _NOT_TRANSPOSED, _GENERAL
        for width in widths:
            if width == 1:
                _require(library.mkl_sparse_set_mv_hint(*matrix, _EXPECTED_CALLS))
            else:
                _require(
                    library.mkl_sparse_set_mm_hint(*matrix, _ROW_MAJOR, width, _EXPECTED_CALLS)
                )
        _require(library.mkl_sparse_optimize(self._handle))

    def __matmul__(self, x: Tensor) -> Tensor:
        x, matrix = x.contiguous(), (_NOT_TRANSPOSED, 1, self._handle, _GENERAL)
        if x.dim() == 1:
            out = torch.empty(self._rows)
            _require(self._library.mkl_sparse_s_mv(*matrix, x.data_ptr(), 0, out.data_ptr()))
            return out
        width = x.shape[1]
        out = torch.empty(self._rows, width)
        operands = x.data_ptr(), width, width, 0, out.data_ptr(), width
        _require(self._library.mkl_sparse_s_mm(*matrix, _ROW_MAJOR, *operands))
        return out

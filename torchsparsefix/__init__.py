"""Correct and fast sparse add, mul, spmm, to_dense and coalesce for PyTorch."""

from . import _primitives  # noqa: F401

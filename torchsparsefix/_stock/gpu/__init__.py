"""The calls that a GPU leaves to stock: those that it gets right, until ours is measured faster.

A row's test runs before every such call, so it reads only shapes, strides and flags. Like stock, it
trusts the indices. The sources are PyTorch's files under aten/src/ATen/native/sparse.
"""

from . import conversion, elementwise, products  # noqa: F401

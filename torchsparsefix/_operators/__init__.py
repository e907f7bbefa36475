"""What each operator means, by family. Importing a module here declares its operators."""

from .._dispatch import direct, mode
from . import add, conversion, mul, products, reductions, sddmm, unary  # noqa: F401

# isort: split
from . import copying, einsum, indexing, joining, shape, slicing  # noqa: F401

direct.register()
mode.register()

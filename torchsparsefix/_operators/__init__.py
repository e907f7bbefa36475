"""What each operator means, by family. Importing a module here declares its operators."""

from .._dispatch import direct, mode
from . import (  # noqa: F401
    add,
    attention,
    binary,
    casts,
    comparisons,
    conversion,
    dropout,
    extremes,
    masked_attention,
    mul,
    products,
    reductions,
    sddmm,
    unary,
)

# isort: split
from . import copying, einsum, indexing, joining, shape, slicing  # noqa: F401

direct.register()
mode.register()

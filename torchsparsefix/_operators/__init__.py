"""What each operator means, by family. Importing a module here declares its operators."""

from .._dispatch import direct, mode
from . import add, attention, conversion, mul, products, reductions, sddmm, unary  # noqa: F401

direct.register()
mode.register()

"""What we know of stock (unpatched) PyTorch's own behaviour.

table       the table of the calls that stock serves, filled by the modules imported here
formulas    which of PyTorch's derivative formulas is running
"""

from . import conversion, elementwise, gpu, indexing, products, reductions, solves  # noqa: F401

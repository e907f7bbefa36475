"""What each operator means, by family. Importing a module here declares its operators."""

from .._dispatch import direct, mode
from . import embeddings  # noqa: F401
from .conversion import casts, copying, diagonals, layouts  # noqa: F401
from .elementwise import add, binary, comparisons, dropout, mul, unary  # noqa: F401
from .indexing import along, assignment, joining, keys, shape, slicing  # noqa: F401
from .products import attention, einsum, masked_attention, sddmm, spellings  # noqa: F401
from .reductions import extremes, moments, sums  # noqa: F401
from .solves import spellings as solves  # noqa: F401

direct.register()
mode.register()

"""Matrix products, sampled products and attention."""

from . import checked, sparse_rows  # noqa: F401

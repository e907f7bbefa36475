"""Matrix products, sampled products and attention."""

from . import checked  # noqa: F401

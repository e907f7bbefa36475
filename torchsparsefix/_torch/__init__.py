"""The only package that names anything private in PyTorch, or calls a stock kernel.

Every such name is looked up as this package is imported, so that a PyTorch which lacks one is
found out before anything is patched.
"""

from . import version  # noqa: F401

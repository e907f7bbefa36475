"""Correct and fast sparse add, mul, spmm, to_dense and coalesce for PyTorch.

Importing the package replaces PyTorch's sparse kernels, unless ``TORCHSPARSEFIX_AUTOPATCH=0``.

>>> edges = torch.tensor([[False, True], [False, False]]).to_sparse_csr()
>>> edges @ torch.tensor([False, True])
tensor([ True, False])
"""

import importlib as _importlib
import os as _os
from types import ModuleType as _ModuleType

from . import _requirements  # noqa: F401

# isort: split
from . import compat, ops
from ._mode import sparse_mode
from ._patching import is_patched, patch, unpatch, unpatched
from ._version import __version__

__all__ = [
    "__version__",
    "compat",
    "is_patched",
    "ops",
    "patch",
    "sparse_mode",
    "unpatch",
    "unpatched",
]


def __getattr__(name: str) -> _ModuleType:
    if name == "distributed":  # loaded on first use, since torch.distributed is optional
        return _importlib.import_module(".distributed", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if _os.environ.get("TORCHSPARSEFIX_AUTOPATCH", "1").lower() not in ("0", "false", "no", "off"):
    patch()

"""Correct and fast sparse add, mul, spmm, to_dense and coalesce for PyTorch.

Importing the package replaces PyTorch's sparse kernels, unless ``TORCHSPARSEFIX_AUTOPATCH=0``.

>>> edges = torch.tensor([[False, True], [False, False]]).to_sparse_csr()
>>> edges @ torch.tensor([False, True])
tensor([ True, False])
"""

import importlib as _importlib
import os as _os
import warnings as _warnings
from typing import Any as _Any

from ._torch.version import MissingName as _MissingName
from ._version import __version__

__all__ = [
    "Prepared",
    "__version__",
    "compat",
    "geometric",
    "is_patched",
    "nn",
    "ops",
    "optim",
    "patch",
    "prepare",
    "sparse_mode",
    "unpatch",
    "unpatched",
]

_fault: str | None = None

try:
    # isort: split
    from . import (
        _operators,  # noqa: F401
        compat,
        geometric,
        nn,
        ops,
        optim,
    )
    from ._dispatch import overrides as _overrides
    from ._dispatch.mode import sparse_mode
    from ._dispatch.overrides import is_patched, patch, unpatch, unpatched
    from ._distributed import all_reduce as _all_reduce  # noqa: F401
    from ._prepared import Prepared, prepare

    _overrides.table()
except _MissingName as _error:
    from ._absent import is_patched, unpatch, unpatched  # type: ignore[assignment]

    _fault = str(_error)
    _warnings.warn(_fault, stacklevel=2)
    for _name in {*__all__} - {"__version__", "is_patched", "unpatch", "unpatched"}:
        globals().pop(_name, None)
else:
    if _os.environ.get("TORCHSPARSEFIX_AUTOPATCH", "1").lower() not in ("0", "false", "no", "off"):
        patch()


def __getattr__(name: str) -> _Any:
    if _fault and name in (*__all__, "distributed"):
        raise ImportError(_fault)
    if name == "distributed":  # loaded on first use, since torch.distributed is optional
        return _importlib.import_module(".distributed", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Switches torchsparsefix on when a program under ``run`` first imports what it concerns.

Python runs this file as it starts. Waiting for the import lets a program set its environment
first, and costs nothing in a process that never uses PyTorch.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_STAND_INS = "torch_sparse", "torch_scatter"


class _FirstImport:
    """A finder and loader that takes the first import of each of some packages, and repeats it."""

    def __init__(self) -> None:
        self.awaited = {"torch", "torchsparsefix", "torch_geometric", *_STAND_INS}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.awaited:
            return None
        others = (x.find_spec(name, path) for x in sys.meta_path if not isinstance(x, _FirstImport))
        spec = importlib.machinery.ModuleSpec(name, None) if name in _STAND_INS else None
        if spec := spec or next(filter(None, others), None):
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """Put the real module in `sys.modules`, which is where the importer takes it from."""
        name = placeholder.__name__
        self.awaited.discard(name)
        sys.modules.pop(name, None)
        if name == "torchsparsefix" or "torchsparsefix" in self.awaited:
            self.awaited &= {"torch_geometric"}
            if importlib.util.find_spec("torchsparsefix") is None:  # it ran from its source folder
                sys.path.append(os.path.normpath(os.path.join(_FOLDER, *[os.pardir] * 3)))
            importlib.import_module("torchsparsefix.compat").install()
        importlib.import_module(name)
        if name == "torch_geometric":
            importlib.import_module("torchsparsefix.geometric").accelerate()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [x for x in sys.path if os.path.abspath(x) != _FOLDER]
    if importlib.machinery.PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    if os.environ.get("TORCHSPARSEFIX_RUN") == sys.prefix:  # another environment is left alone
        sys.meta_path.insert(0, _FirstImport())
    _run_the_hidden_sitecustomize()
